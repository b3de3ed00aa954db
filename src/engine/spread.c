#include "engine/spread.h"

#include "base/size.h"
#include "cluster/fingerprint.h"
#include "engine/cluster.h"
#include "engine/rank.h"
#include "engine/session.h"
#include "plan/cluster/division.h"

#include <math.h>

/* Each rank's own choice; then the least context and batch of those; then the least cache. */
#define PLANNING_ROUNDS 3

typedef struct negotiation {
    spread *parts;
    snug_plan *plans[CLUSTER_MAX_RANKS]; /* of the ranks that are planned in this process */
    snug_error *error;
} negotiation;

static const char *host_of(const spread *parts, uint32_t rank) {
    return parts->cluster != NULL ? parts->cluster->group.members[rank].host.name : NULL;
}

static snug_status blame(const spread *parts, uint32_t rank, snug_status status, const char *cause,
                         snug_error *error) {
    const char *host = host_of(parts, rank);
    return FAIL(error, status, "rank %u%s%s: %s", rank, host != NULL ? " on " : "",
                host != NULL ? host : "", cause);
}

static snug_status check_answers(const spread *parts, snug_error *error) {
    for (uint32_t rank = 0; rank < parts->count; rank++) {
        const snug_error *problem = &parts->answers[rank].problem;
        if (problem->status != SNUG_OK) {
            return blame(parts, rank, problem->status, problem->message, error);
        }
    }
    return SNUG_OK;
}

static snug_status ask(negotiation *talks, order_kind kind) {
    spread *parts = talks->parts;
    const order given = {.kind = kind,
                         .terms = parts->terms,
                         .reads_all =
                             parts->cluster != NULL && parts->cluster->owes_full_comparison};
    if (parts->cluster != NULL) {
        TRY(cluster_order(parts->cluster, given, parts->shares, talks->error));
    }
    for (uint32_t rank = 0; rank < parts->count && talks->plans[rank] != NULL; rank++) {
        if (kind == ORDER_SURVEY) {
            rank_survey(talks->plans[rank], given.reads_all != 0, &parts->answers[rank]);
        } else {
            rank_plan(talks->plans[rank], parts->shares[rank], &parts->answers[rank]);
        }
    }
    if (parts->cluster != NULL) {
        TRY(cluster_collect(parts->cluster, parts->answers, talks->error));
    }
    return check_answers(parts, talks->error);
}

static snug_status check_checkpoints(const spread *parts, snug_error *error) {
    for (uint32_t rank = 1; rank < parts->count; rank++) {
        const char *difference =
            fingerprint_difference(&parts->answers->checkpoint, &parts->answers[rank].checkpoint);
        if (difference != NULL) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "rank %u on %s has another checkpoint than rank 0 on %s: %s. Copy the same "
                        "files to every host",
                        rank, host_of(parts, rank), host_of(parts, 0), difference);
        }
    }
    return SNUG_OK;
}

static snug_status divide_layers(negotiation *talks, const float *split) {
    const spread *parts = talks->parts;
    const snug_plan *own = talks->plans[0];
    stage_offer offers[CLUSTER_MAX_RANKS];
    for (uint32_t rank = 0; rank < parts->count; rank++) {
        const rank_answer *answer = &parts->answers[rank];
        offers[rank_before(rank, parts->count)] =
            (stage_offer){answer->room_bytes, answer->token_bytes,
                          split != NULL ? (double)split[rank] : (double)answer->threads};
    }
    arena memory = {.book = own->model->book};
    layer_cuts cuts;
    uint32_t first_layers[CLUSTER_MAX_RANKS + 1];
    const snug_status status = layer_cuts_find(&memory, own->model->ops, &cuts)
                                   ? division_choose(memory.book, &cuts, &own->asked, offers,
                                                     parts->count, first_layers, talks->error)
                                   : FAIL_MEMORY(memory.book, "the plan", talks->error);
    arena_release(&memory);
    for (uint32_t rank = 0; status == SNUG_OK && rank < parts->count; rank++) {
        const uint32_t *bounds = &first_layers[rank_before(rank, parts->count)];
        parts->shares[rank] = (rank_share){.first_layer = bounds[0], .end_layer = bounds[1]};
    }
    return status;
}

/* Sets every share to the least that a rank has planned. Returns false if that asks nothing new. */
static bool level_shares(spread *parts, bool with_cache) {
    rank_share least = parts->answers->share;
    bool fits = true;
    for (const rank_answer *at = parts->answers; at < parts->answers + parts->count; at++) {
        least.context = (uint32_t)size_min(least.context, at->share.context);
        least.batch = (uint32_t)size_min(least.batch, at->share.batch);
        least.shared_tokens = (uint32_t)size_min(least.shared_tokens, at->share.shared_tokens);
        fits &= at->fits;
    }
    bool differ = false;
    for (uint32_t rank = 0; rank < parts->count; rank++) {
        const rank_share *planned = &parts->answers[rank].share;
        differ |= planned->context != least.context || planned->batch != least.batch ||
                  planned->shared_tokens != least.shared_tokens;
    }
    for (rank_share *share = parts->shares; share < parts->shares + parts->count; share++) {
        share->context = least.context;
        share->batch = least.batch;
        share->shared_tokens = with_cache || !differ ? least.shared_tokens : 0;
    }
    return fits && differ;
}

static void note_first_answers(spread *parts) {
    for (uint32_t rank = 0; rank < parts->count; rank++) {
        parts->ranks[rank].minimum_bytes = parts->answers[rank].minimum_bytes;
        parts->ranks[rank].resident_bytes = parts->answers[rank].resident_bytes;
    }
}

/* Not fitting comes first, and then the greater need: ranks often get the same flags, so the advice
 * has to be enough for all. */
static bool is_in_more_trouble(const rank_answer *rank, const rank_answer *other) {
    if (rank->fits != other->fits) {
        return !rank->fits;
    }
    return rank->fits ? other->fits_this_machine && !rank->fits_this_machine
                      : rank->minimum_bytes > other->minimum_bytes;
}

static void note_trouble(spread *parts) {
    uint32_t worst = 0;
    for (uint32_t rank = 1; rank < parts->count; rank++) {
        worst = is_in_more_trouble(&parts->answers[rank], &parts->answers[worst]) ? rank : worst;
    }
    const rank_answer *answer = &parts->answers[worst];
    if (!answer->fits || !answer->fits_this_machine) {
        const uint32_t layers = parts->ranks[worst].layers;
        snug_error cause;
        error_set(&cause, answer->fits ? SNUG_FAILED : SNUG_NO_FIT, "for its %u layer%s, %s",
                  layers, layers == 1 ? "" : "s", answer->problem.message);
        (void)blame(parts, worst, cause.status, cause.message, &parts->trouble);
    }
}

static void note_last_answers(spread *parts) {
    for (uint32_t rank = 0; rank < parts->count; rank++) {
        const rank_answer *answer = &parts->answers[rank];
        snug_rank_plan *shown = &parts->ranks[rank];
        shown->host = host_of(parts, rank);
        shown->fits = answer->fits;
        shown->first_layer = answer->share.first_layer;
        shown->layers = answer->share.end_layer - answer->share.first_layer;
        shown->device_layers = answer->device_layers;
        shown->threads = answer->threads;
        shown->budget_bound_by = answer->budget_bound_by;
        shown->kernels = answer->kernels;
        shown->budget_bytes = answer->budget_bytes;
        shown->peak_bytes = answer->peak_bytes;
        shown->weight_bytes = answer->weight_bytes;
        shown->cache_bytes = answer->cache_bytes;
        shown->streamed_bytes_per_token = answer->streamed_bytes_per_token;
    }
}

static snug_status negotiate(negotiation *talks, const snug_plan_options *options) {
    spread *parts = talks->parts;
    for (uint32_t rank = 1; parts->cluster == NULL && rank < parts->count; rank++) {
        snug_plan_options theirs = *options;
        rank_terms_apply(&parts->terms, &theirs);
        theirs.rank_budgets += rank;
        TRY(plan_prepare(talks->plans[0]->model, &theirs, &talks->plans[rank], talks->error));
    }
    TRY(ask(talks, ORDER_SURVEY));
    TRY(check_checkpoints(parts, talks->error));
    if (parts->cluster != NULL) {
        parts->cluster->owes_full_comparison = false;
    }
    TRY(divide_layers(talks, options->rank_split));
    TRY(ask(talks, ORDER_PLAN));
    note_first_answers(parts);
    for (uint32_t round = 1; round < PLANNING_ROUNDS && level_shares(parts, round > 1); round++) {
        TRY(ask(talks, ORDER_PLAN));
    }
    if (level_shares(parts, true)) {
        return FAIL(talks->error, SNUG_FAILED,
                    "the ranks do not agree on a context. Give -c and -b");
    }
    note_last_answers(parts);
    note_trouble(parts);
    return SNUG_OK;
}

static snug_status check_options(const snug_plan_options *options, uint32_t count,
                                 snug_error *error) {
    if (options->cluster != NULL && (options->cluster->has_session ||
                                     options->cluster->info.rank != 0 || options->rank_count > 0)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a cluster is planned for by its rank 0, while it has no session, and without "
                    "sizes for another");
    }
    if (count > CLUSTER_MAX_RANKS) {
        return FAIL(error, SNUG_BAD_USAGE, "there are %u ranks; the limit is %d", count,
                    CLUSTER_MAX_RANKS);
    }
    bool usable = options->rank_split == NULL || options->rank_split_count == count;
    for (uint32_t i = 0; usable && options->rank_split != NULL && i < count; i++) {
        usable = isfinite(options->rank_split[i]) && options->rank_split[i] > 0;
    }
    return usable ? SNUG_OK
                  : FAIL(error, SNUG_BAD_USAGE,
                         "--rank-split needs a number above 0 for each of the %u ranks", count);
}

snug_status spread_settle(snug_plan *planned, const snug_plan_options *options, snug_error *error) {
    const uint32_t count = planned->ranks;
    TRY(check_options(options, count, error));
    spread *parts = planned->parts = ledger_alloc(planned->model->book, sizeof *parts);
    if (parts == NULL) {
        return FAIL_MEMORY(planned->model->book, "the plan", error);
    }
    *parts = (spread){.cluster = options->cluster,
                      .count = count,
                      .terms = rank_terms_of(planned, options),
                      .memory = {.book = planned->model->book}};
    parts->shares = arena_alloc(&parts->memory, count * sizeof *parts->shares);
    parts->answers = arena_alloc(&parts->memory, count * sizeof *parts->answers);
    parts->ranks = arena_alloc(&parts->memory, count * sizeof *parts->ranks);
    if (parts->shares == NULL || parts->answers == NULL || parts->ranks == NULL) {
        return FAIL_MEMORY(planned->model->book, "the plan", error);
    }
    negotiation talks = {parts, {planned}, error};
    const snug_status status = negotiate(&talks, options);
    for (uint32_t rank = 1; rank < count; rank++) {
        snug_plan_free(talks.plans[rank]);
    }
    if (status == SNUG_OK) {
        spread_describe(planned);
    }
    return status;
}

void spread_describe(snug_plan *planned) {
    const spread *parts = planned->parts;
    snug_plan_info *info = &planned->info;
    info->rank_count = parts->count;
    info->minimum_bytes = info->resident_bytes = info->streamed_bytes_per_token = 0;
    for (uint32_t rank = 0; rank < parts->count; rank++) {
        const rank_answer *answer = &parts->answers[rank];
        info->fits &= answer->fits;
        info->fits_this_machine &= answer->fits_this_machine;
        info->streamed_bytes_per_token += answer->streamed_bytes_per_token;
        info->minimum_bytes = size_max(info->minimum_bytes, parts->ranks[rank].minimum_bytes);
        info->resident_bytes = size_max(info->resident_bytes, parts->ranks[rank].resident_bytes);
        info->largest_context = (uint32_t)size_min(info->largest_context, answer->largest_context);
        info->largest_resident_context =
            (uint32_t)size_min(info->largest_resident_context, answer->largest_resident_context);
    }
    if (parts->trouble.status == SNUG_NO_FIT) {
        info->refusal = parts->trouble.message;
    }
}

void spread_free(spread *parts) {
    if (parts != NULL) {
        arena_release(&parts->memory);
        ledger_free(parts);
    }
}

const snug_rank_plan *snug_plan_rank(const snug_plan *planned, uint32_t rank) {
    return rank < planned->info.rank_count ? &planned->parts->ranks[rank] : NULL;
}

snug_status spread_begin_loading(const spread *parts, snug_error *error) {
    if (parts->cluster->has_session) {
        return FAIL(error, SNUG_BAD_USAGE, "a cluster runs one session at a time");
    }
    parts->cluster->has_session = true;
    return cluster_order(parts->cluster, (order){.kind = ORDER_LOAD, .terms = parts->terms},
                         parts->shares, error);
}

snug_status spread_end_loading(const spread *parts, snug_status status, bool *can_copy,
                               snug_error *error) {
    for (uint32_t rank = 1; rank < parts->count; rank++) {
        rank_answer answer;
        TRY(peers_receive(&parts->cluster->group, &answer, sizeof answer, rank, TAG_ANSWER, error));
        *can_copy &= answer.can_copy;
        if (status == SNUG_OK && answer.problem.status != SNUG_OK) {
            status = blame(parts, rank, answer.problem.status, answer.problem.message, error);
        }
    }
    return status;
}

void spread_unload(const spread *parts) {
    (void)cluster_order(parts->cluster, (order){.kind = ORDER_UNLOAD}, NULL, NULL);
    parts->cluster->has_session = false;
}

uint64_t snug_session_rank_peak_bytes(snug_session *session, uint32_t rank) {
    if (rank == 0) {
        return snug_session_peak_bytes(session);
    }
    peers *group = session->passes.group;
    const order given = {.kind = ORDER_USE};
    rank_answer answer;
    const bool answered =
        rank < session->passes.depth && session->passes.count == 0 &&
        peers_send(group, &given, sizeof given, rank, TAG_ORDER, NULL) == SNUG_OK &&
        peers_receive(group, &answer, sizeof answer, rank, TAG_ANSWER, NULL) == SNUG_OK;
    return answered ? answer.measured_peak_bytes : 0;
}
