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

typedef struct Negotiation {
    ClusterPlan *cluster_plan;
    snug_plan *plans[CLUSTER_MAX_RANKS]; /* of the ranks that are planned in this process */
    snug_error *error;
} Negotiation;

static const char *host_of(const ClusterPlan *cluster_plan, uint32_t rank) {
    return cluster_plan->cluster != NULL ? cluster_plan->cluster->peers.members[rank].host.name
                                         : NULL;
}

static snug_status blame(const ClusterPlan *cluster_plan, uint32_t rank, snug_status status,
                         const char *cause, snug_error *error) {
    const char *host = host_of(cluster_plan, rank);
    return FAIL(error, status, "rank %u%s%s: %s", rank, host != NULL ? " on " : "",
                host != NULL ? host : "", cause);
}

static snug_status check_answers(const ClusterPlan *cluster_plan, snug_error *error) {
    for (uint32_t rank = 0; rank < cluster_plan->count; rank++) {
        const snug_error *problem = &cluster_plan->answers[rank].problem;
        if (problem->status != SNUG_OK) {
            return blame(cluster_plan, rank, problem->status, problem->message, error);
        }
    }
    return SNUG_OK;
}

static snug_status ask(Negotiation *talks, OrderKind kind) {
    ClusterPlan *cluster_plan = talks->cluster_plan;
    const Order order = {.kind = kind,
                         .terms = cluster_plan->terms,
                         .reads_all = cluster_plan->cluster != NULL &&
                                      cluster_plan->cluster->owes_full_comparison};
    if (cluster_plan->cluster != NULL) {
        TRY(cluster_order(cluster_plan->cluster, order, cluster_plan->shares, talks->error));
    }
    for (uint32_t rank = 0; rank < cluster_plan->count && talks->plans[rank] != NULL; rank++) {
        if (kind == ORDER_SURVEY) {
            rank_survey(talks->plans[rank], order.reads_all != 0, &cluster_plan->answers[rank]);
        } else {
            rank_plan(talks->plans[rank], cluster_plan->shares[rank], &cluster_plan->answers[rank]);
        }
    }
    if (cluster_plan->cluster != NULL) {
        TRY(cluster_collect(cluster_plan->cluster, cluster_plan->answers, talks->error));
    }
    return check_answers(cluster_plan, talks->error);
}

static snug_status check_checkpoints(const ClusterPlan *cluster_plan, snug_error *error) {
    for (uint32_t rank = 1; rank < cluster_plan->count; rank++) {
        const char *difference = fingerprint_difference(&cluster_plan->answers->checkpoint,
                                                        &cluster_plan->answers[rank].checkpoint);
        if (difference != NULL) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "rank %u on %s has another checkpoint than rank 0 on %s: %s. Copy the same "
                        "files to every host",
                        rank, host_of(cluster_plan, rank), host_of(cluster_plan, 0), difference);
        }
    }
    return SNUG_OK;
}

static snug_status divide_layers(Negotiation *talks, const float *split) {
    const ClusterPlan *cluster_plan = talks->cluster_plan;
    const snug_plan *own = talks->plans[0];
    StageOffer offers[CLUSTER_MAX_RANKS];
    for (uint32_t rank = 0; rank < cluster_plan->count; rank++) {
        const RankAnswer *answer = &cluster_plan->answers[rank];
        offers[rank_before(rank, cluster_plan->count)] =
            (StageOffer){answer->room_bytes, answer->token_bytes,
                         split != NULL ? (double)split[rank] : (double)answer->threads};
    }
    Arena arena = {.ledger = own->model->ledger};
    LayerCuts cuts;
    uint32_t first_layers[CLUSTER_MAX_RANKS + 1];
    const snug_status status =
        layer_cuts_find(&arena, own->model->ops, &cuts)
            ? division_choose(arena.ledger, &cuts, &own->asked, offers, cluster_plan->count,
                              first_layers, talks->error)
            : FAIL_MEMORY(arena.ledger, "the plan", talks->error);
    arena_release(&arena);
    for (uint32_t rank = 0; status == SNUG_OK && rank < cluster_plan->count; rank++) {
        const uint32_t *bounds = &first_layers[rank_before(rank, cluster_plan->count)];
        cluster_plan->shares[rank] = (RankShare){.first_layer = bounds[0], .end_layer = bounds[1]};
    }
    return status;
}

/* Sets every share to the least that a rank has planned. Returns false if that asks nothing new. */
static bool level_shares(ClusterPlan *cluster_plan, bool with_cache) {
    RankShare least = cluster_plan->answers->share;
    bool fits = true;
    for (const RankAnswer *at = cluster_plan->answers;
         at < cluster_plan->answers + cluster_plan->count; at++) {
        least.context = (uint32_t)size_min(least.context, at->share.context);
        least.batch = (uint32_t)size_min(least.batch, at->share.batch);
        least.shared_tokens = (uint32_t)size_min(least.shared_tokens, at->share.shared_tokens);
        fits &= at->fits;
    }
    bool differ = false;
    for (uint32_t rank = 0; rank < cluster_plan->count; rank++) {
        const RankShare *planned = &cluster_plan->answers[rank].share;
        differ |= planned->context != least.context || planned->batch != least.batch ||
                  planned->shared_tokens != least.shared_tokens;
    }
    for (RankShare *share = cluster_plan->shares;
         share < cluster_plan->shares + cluster_plan->count; share++) {
        share->context = least.context;
        share->batch = least.batch;
        share->shared_tokens = with_cache || !differ ? least.shared_tokens : 0;
    }
    return fits && differ;
}

static void note_first_answers(ClusterPlan *cluster_plan) {
    for (uint32_t rank = 0; rank < cluster_plan->count; rank++) {
        cluster_plan->ranks[rank].minimum_bytes = cluster_plan->answers[rank].minimum_bytes;
        cluster_plan->ranks[rank].resident_bytes = cluster_plan->answers[rank].resident_bytes;
    }
}

/* Not fitting comes first, and then the greater need: ranks often get the same flags, so the advice
 * has to be enough for all. */
static bool is_in_more_trouble(const RankAnswer *rank, const RankAnswer *other) {
    if (rank->fits != other->fits) {
        return !rank->fits;
    }
    return rank->fits ? other->fits_this_machine && !rank->fits_this_machine
                      : rank->minimum_bytes > other->minimum_bytes;
}

static void note_trouble(ClusterPlan *cluster_plan) {
    uint32_t worst = 0;
    for (uint32_t rank = 1; rank < cluster_plan->count; rank++) {
        worst = is_in_more_trouble(&cluster_plan->answers[rank], &cluster_plan->answers[worst])
                    ? rank
                    : worst;
    }
    const RankAnswer *answer = &cluster_plan->answers[worst];
    if (!answer->fits || !answer->fits_this_machine) {
        const uint32_t layers = cluster_plan->ranks[worst].layers;
        snug_error cause;
        error_set(&cause, answer->fits ? SNUG_FAILED : SNUG_NO_FIT, "for its %u layer%s, %s",
                  layers, layers == 1 ? "" : "s", answer->problem.message);
        (void)blame(cluster_plan, worst, cause.status, cause.message, &cluster_plan->trouble);
    }
}

static void note_last_answers(ClusterPlan *cluster_plan) {
    for (uint32_t rank = 0; rank < cluster_plan->count; rank++) {
        const RankAnswer *answer = &cluster_plan->answers[rank];
        snug_rank_plan *shown = &cluster_plan->ranks[rank];
        shown->host = host_of(cluster_plan, rank);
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

static snug_status negotiate(Negotiation *talks, const snug_plan_options *options) {
    ClusterPlan *cluster_plan = talks->cluster_plan;
    for (uint32_t rank = 1; cluster_plan->cluster == NULL && rank < cluster_plan->count; rank++) {
        snug_plan_options theirs = *options;
        rank_terms_apply(&cluster_plan->terms, &theirs);
        theirs.rank_budgets += rank;
        TRY(plan_prepare(talks->plans[0]->model, &theirs, &talks->plans[rank], talks->error));
    }
    TRY(ask(talks, ORDER_SURVEY));
    TRY(check_checkpoints(cluster_plan, talks->error));
    if (cluster_plan->cluster != NULL) {
        cluster_plan->cluster->owes_full_comparison = false;
    }
    TRY(divide_layers(talks, options->rank_split));
    TRY(ask(talks, ORDER_PLAN));
    note_first_answers(cluster_plan);
    for (uint32_t round = 1; round < PLANNING_ROUNDS && level_shares(cluster_plan, round > 1);
         round++) {
        TRY(ask(talks, ORDER_PLAN));
    }
    if (level_shares(cluster_plan, true)) {
        return FAIL(talks->error, SNUG_FAILED,
                    "the ranks do not agree on a context. Give -c and -b");
    }
    note_last_answers(cluster_plan);
    note_trouble(cluster_plan);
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

snug_status spread_settle(snug_plan *plan, const snug_plan_options *options, snug_error *error) {
    const uint32_t count = plan->ranks;
    TRY(check_options(options, count, error));
    ClusterPlan *cluster_plan = plan->cluster_plan =
        ledger_alloc(plan->model->ledger, sizeof *cluster_plan);
    if (cluster_plan == NULL) {
        return FAIL_MEMORY(plan->model->ledger, "the plan", error);
    }
    *cluster_plan = (ClusterPlan){.cluster = options->cluster,
                                  .count = count,
                                  .terms = rank_terms_of(plan, options),
                                  .arena = {.ledger = plan->model->ledger}};
    cluster_plan->shares = arena_alloc(&cluster_plan->arena, count * sizeof *cluster_plan->shares);
    cluster_plan->answers =
        arena_alloc(&cluster_plan->arena, count * sizeof *cluster_plan->answers);
    cluster_plan->ranks = arena_alloc(&cluster_plan->arena, count * sizeof *cluster_plan->ranks);
    if (cluster_plan->shares == NULL || cluster_plan->answers == NULL ||
        cluster_plan->ranks == NULL) {
        return FAIL_MEMORY(plan->model->ledger, "the plan", error);
    }
    Negotiation talks = {cluster_plan, {plan}, error};
    const snug_status status = negotiate(&talks, options);
    for (uint32_t rank = 1; rank < count; rank++) {
        snug_plan_free(talks.plans[rank]);
    }
    if (status == SNUG_OK) {
        spread_describe(plan);
    }
    return status;
}

void spread_describe(snug_plan *plan) {
    const ClusterPlan *cluster_plan = plan->cluster_plan;
    snug_plan_info *info = &plan->info;
    info->rank_count = cluster_plan->count;
    info->minimum_bytes = info->resident_bytes = info->streamed_bytes_per_token = 0;
    for (uint32_t rank = 0; rank < cluster_plan->count; rank++) {
        const RankAnswer *answer = &cluster_plan->answers[rank];
        info->fits &= answer->fits;
        info->fits_this_machine &= answer->fits_this_machine;
        info->streamed_bytes_per_token += answer->streamed_bytes_per_token;
        info->minimum_bytes =
            size_max(info->minimum_bytes, cluster_plan->ranks[rank].minimum_bytes);
        info->resident_bytes =
            size_max(info->resident_bytes, cluster_plan->ranks[rank].resident_bytes);
        info->largest_context = (uint32_t)size_min(info->largest_context, answer->largest_context);
        info->largest_resident_context =
            (uint32_t)size_min(info->largest_resident_context, answer->largest_resident_context);
    }
    if (cluster_plan->trouble.status == SNUG_NO_FIT) {
        info->refusal = cluster_plan->trouble.message;
    }
}

void spread_free(ClusterPlan *cluster_plan) {
    if (cluster_plan != NULL) {
        arena_release(&cluster_plan->arena);
        ledger_free(cluster_plan);
    }
}

const snug_rank_plan *snug_plan_rank(const snug_plan *plan, uint32_t rank) {
    return rank < plan->info.rank_count ? &plan->cluster_plan->ranks[rank] : NULL;
}

snug_status spread_begin_loading(const ClusterPlan *cluster_plan, snug_error *error) {
    if (cluster_plan->cluster->has_session) {
        return FAIL(error, SNUG_BAD_USAGE, "a cluster runs one session at a time");
    }
    cluster_plan->cluster->has_session = true;
    return cluster_order(cluster_plan->cluster,
                         (Order){.kind = ORDER_LOAD, .terms = cluster_plan->terms},
                         cluster_plan->shares, error);
}

snug_status spread_end_loading(const ClusterPlan *cluster_plan, snug_status status, bool *can_copy,
                               snug_error *error) {
    for (uint32_t rank = 1; rank < cluster_plan->count; rank++) {
        RankAnswer answer;
        TRY(peers_receive(&cluster_plan->cluster->peers, &answer, sizeof answer, rank, TAG_ANSWER,
                          error));
        *can_copy &= answer.can_copy;
        if (status == SNUG_OK && answer.problem.status != SNUG_OK) {
            status =
                blame(cluster_plan, rank, answer.problem.status, answer.problem.message, error);
        }
    }
    return status;
}

void spread_unload(const ClusterPlan *cluster_plan) {
    (void)cluster_order(cluster_plan->cluster, (Order){.kind = ORDER_UNLOAD}, NULL, NULL);
    cluster_plan->cluster->has_session = false;
}

uint64_t snug_session_rank_peak_bytes(snug_session *session, uint32_t rank) {
    if (rank == 0) {
        return snug_session_peak_bytes(session);
    }
    Peers *peers = session->relay.peers;
    const Order order = {.kind = ORDER_USE};
    RankAnswer answer;
    const bool answered =
        rank < session->relay.depth && session->relay.count == 0 &&
        peers_send(peers, &order, sizeof order, rank, TAG_ORDER, NULL) == SNUG_OK &&
        peers_receive(peers, &answer, sizeof answer, rank, TAG_ANSWER, NULL) == SNUG_OK;
    return answered ? answer.measured_peak_bytes : 0;
}
