#include "cluster/leader.h"

#include "cluster/membership.h"
#include "cluster/rank_plan.h"
#include "cluster/relay.h"
#include "plan/cluster/division.h"

#include <math.h>

/* In round 1 each rank plans alone. In round 2 all take the smallest context and batch that any
 * rank chose, and in round 3 also the smallest KV cache. */
#define PLANNING_ROUNDS 3

typedef struct ClusterPlan {
    snug_cluster *members; /* NULL if the cluster is only described */
    uint32_t count;
    SharedOptions shared;
    RankShare shares[CLUSTER_MAX_RANKS];
    /* What snug_plan_rank returns. Each rank's memory needs are from the first planning round. */
    snug_rank_plan ranks[CLUSTER_MAX_RANKS];
    snug_error refusal;   /* why some rank's share does not fit its budget or its host's memory */
    RankAnswer answers[]; /* each rank's latest */
} ClusterPlan;

static const char *host_of(const ClusterPlan *cluster, uint32_t rank) {
    return cluster->members != NULL ? cluster->members->peers.members[rank].host.name : NULL;
}

static snug_status fail_for_rank(const ClusterPlan *cluster, uint32_t rank, snug_status status,
                                 const char *cause, snug_error *error) {
    const char *host = host_of(cluster, rank);
    return FAIL(error, status, "rank %u%s%s: %s", rank, host != NULL ? " on " : "",
                host != NULL ? host : "", cause);
}

/* Gives every rank an order and collects the answers. A rank with an entry in `plans` is answered
 * in this process: rank 0, or every rank of a cluster that is only described. */
static snug_status ask_ranks(ClusterPlan *cluster, snug_plan *const *plans, OrderKind kind,
                             snug_error *error) {
    Order order = {.kind = kind, .shared = cluster->shared};
    if (cluster->members != NULL) {
        order.reads_all = cluster->members->owes_full_comparison;
        TRY(cluster_order(cluster->members, order, cluster->shares, error));
    }
    for (uint32_t rank = 0; rank < cluster->count; rank++) {
        order.share = cluster->shares[rank];
        if (plans[rank] != NULL) {
            rank_answer_order(plans[rank], &order, &cluster->answers[rank]);
        } else {
            TRY(cluster_receive(cluster->members, rank, &cluster->answers[rank], error));
        }
    }
    for (uint32_t rank = 0; rank < cluster->count; rank++) {
        const snug_error *problem = &cluster->answers[rank].problem;
        if (problem->status != SNUG_OK) {
            return fail_for_rank(cluster, rank, problem->status, problem->message, error);
        }
    }
    return SNUG_OK;
}

static snug_status check_checkpoints(const ClusterPlan *cluster, snug_error *error) {
    for (uint32_t rank = 1; rank < cluster->count; rank++) {
        const char *difference = fingerprint_difference(&cluster->answers->checkpoint,
                                                        &cluster->answers[rank].checkpoint);
        if (difference != NULL) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "rank %u on %s has another checkpoint than rank 0 on %s: %s. Copy the same "
                        "files to every host",
                        rank, host_of(cluster, rank), host_of(cluster, 0), difference);
        }
    }
    return SNUG_OK;
}

static snug_status divide_layers(ClusterPlan *cluster, const snug_plan *own, const float *split,
                                 snug_error *error) {
    RankCapacity offers[CLUSTER_MAX_RANKS];
    for (uint32_t rank = 0; rank < cluster->count; rank++) {
        const RankAnswer *answer = &cluster->answers[rank];
        offers[rank_before(rank, cluster->count)] = (RankCapacity){
            answer->room_bytes, answer->token_bytes,
            split != NULL ? (double)split[rank] : (double)answer->plan.threads, answer->spills};
    }
    Arena arena = {.ledger = own->model->ledger};
    LayerCuts cuts;
    uint32_t first_layers[CLUSTER_MAX_RANKS + 1];
    const snug_status status = layer_cuts_find(&arena, own->model->graph, &cuts)
                                   ? division_choose(arena.ledger, &cuts, &own->inputs.request,
                                                     offers, cluster->count, first_layers, error)
                                   : FAIL_MEMORY(arena.ledger, "the plan", error);
    arena_release(&arena);
    for (uint32_t rank = 0; status == SNUG_OK && rank < cluster->count; rank++) {
        const uint32_t *bounds = &first_layers[rank_before(rank, cluster->count)];
        cluster->shares[rank] = (RankShare){.first_layer = bounds[0], .end_layer = bounds[1]};
    }
    return status;
}

/* Sets every share to the smallest context and batch that any rank has planned. With `with_cache`
 * the KV cache's size is levelled too. Returns whether the ranks have to plan again. */
static bool level_shares(ClusterPlan *cluster, bool with_cache) {
    RankShare least = cluster->answers->share;
    bool fits = true, differ = false;
    for (const RankAnswer *at = cluster->answers; at < cluster->answers + cluster->count; at++) {
        differ |= at->share.context != least.context || at->share.batch != least.batch ||
                  at->share.shared_tokens != least.shared_tokens;
        least.context = (uint32_t)size_min(least.context, at->share.context);
        least.batch = (uint32_t)size_min(least.batch, at->share.batch);
        least.shared_tokens = (uint32_t)size_min(least.shared_tokens, at->share.shared_tokens);
        fits &= at->plan.fits;
    }
    for (RankShare *share = cluster->shares; share < cluster->shares + cluster->count; share++) {
        share->context = least.context;
        share->batch = least.batch;
        share->shared_tokens = with_cache || !differ ? least.shared_tokens : 0;
    }
    return fits && differ;
}

/* Whether to show `rank`'s refusal rather than `other`'s. Of two ranks that do not fit, the one
 * that needs more memory wins: ranks often get the same flags, so the advice must cover all. */
static bool fits_worse(const RankAnswer *rank, const RankAnswer *other) {
    const bool fits = rank->plan.fits;
    if (fits != other->plan.fits) {
        return !fits;
    }
    return fits ? other->fits_this_machine && !rank->fits_this_machine
                : rank->plan.minimum_bytes > other->plan.minimum_bytes;
}

static void note_refusal(ClusterPlan *cluster) {
    uint32_t worst = 0;
    for (uint32_t rank = 1; rank < cluster->count; rank++) {
        worst = fits_worse(&cluster->answers[rank], &cluster->answers[worst]) ? rank : worst;
    }
    const RankAnswer *answer = &cluster->answers[worst];
    if (!answer->plan.fits || !answer->fits_this_machine) {
        const uint32_t layers = answer->plan.layers;
        snug_error cause;
        error_set(&cause, answer->plan.fits ? SNUG_FAILED : SNUG_NO_FIT, "for its %u layer%s, %s",
                  layers, layers == 1 ? "" : "s", answer->problem.message);
        (void)fail_for_rank(cluster, worst, cause.status, cause.message, &cluster->refusal);
    }
}

static snug_status negotiate(ClusterPlan *cluster, snug_plan **plans,
                             const snug_plan_options *options, snug_error *error) {
    for (uint32_t rank = 1; cluster->members == NULL && rank < cluster->count; rank++) {
        snug_plan_options theirs = *options;
        shared_options_apply(&cluster->shared, &theirs);
        theirs.rank_budgets += rank;
        TRY(rank_plan_prepare(plans[0]->model, &theirs, &plans[rank], error));
    }
    TRY(ask_ranks(cluster, plans, ORDER_SURVEY, error));
    TRY(check_checkpoints(cluster, error));
    if (cluster->members != NULL) {
        cluster->members->owes_full_comparison = false;
    }
    TRY(divide_layers(cluster, plans[0], options->rank_split, error));
    TRY(ask_ranks(cluster, plans, ORDER_PLAN, error));
    for (uint32_t rank = 0; rank < cluster->count; rank++) {
        cluster->ranks[rank] = cluster->answers[rank].plan;
    }
    for (uint32_t round = 1; round < PLANNING_ROUNDS && level_shares(cluster, round > 1); round++) {
        TRY(ask_ranks(cluster, plans, ORDER_PLAN, error));
    }
    if (level_shares(cluster, true)) {
        return FAIL(error, SNUG_FAILED, "the ranks do not agree on a context. Give -c and -b");
    }
    for (uint32_t rank = 0; rank < cluster->count; rank++) {
        const RankAnswer *answer = &cluster->answers[rank];
        snug_rank_plan shown = answer->plan;
        shown.host = host_of(cluster, rank);
        shown.budget_bound_by = answer->budget_bound_by;
        shown.kernels = answer->kernels;
        shown.minimum_bytes = cluster->ranks[rank].minimum_bytes;
        shown.resident_bytes = cluster->ranks[rank].resident_bytes;
        cluster->ranks[rank] = shown;
    }
    note_refusal(cluster);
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

/* Updates `plan->info`, which describes only rank 0, with totals and extremes over all ranks. */
static void describe_ranks(snug_plan *plan) {
    const ClusterPlan *cluster = plan->cluster_plan;
    snug_plan_info *info = &plan->info;
    info->rank_count = cluster->count;
    info->minimum_bytes = info->resident_bytes = info->streamed_bytes_per_token = 0;
    for (uint32_t rank = 0; rank < cluster->count; rank++) {
        const RankAnswer *answer = &cluster->answers[rank];
        info->fits &= answer->plan.fits;
        info->fits_this_machine &= answer->fits_this_machine;
        info->streamed_bytes_per_token += answer->plan.streamed_bytes_per_token;
        plan->ranks_use_devices |= answer->plan.device_layers > 0;
        info->minimum_bytes = size_max(info->minimum_bytes, cluster->ranks[rank].minimum_bytes);
        info->resident_bytes = size_max(info->resident_bytes, cluster->ranks[rank].resident_bytes);
        info->largest_context = (uint32_t)size_min(info->largest_context, answer->largest_context);
        info->largest_resident_context =
            (uint32_t)size_min(info->largest_resident_context, answer->largest_resident_context);
    }
    if (cluster->refusal.status == SNUG_NO_FIT) {
        info->refusal = cluster->refusal.message;
    }
}

snug_status leader_plan(snug_plan *plan, const snug_plan_options *options, snug_error *error) {
    const uint32_t count = plan->ranks;
    TRY(check_options(options, count, error));
    ClusterPlan *cluster = plan->cluster_plan =
        ledger_alloc(plan->model->ledger, sizeof *cluster + count * sizeof(RankAnswer));
    if (cluster == NULL) {
        return FAIL_MEMORY(plan->model->ledger, "the plan", error);
    }
    cluster->members = options->cluster;
    cluster->count = count;
    cluster->shared = shared_options_of(plan, options);
    snug_plan *plans[CLUSTER_MAX_RANKS] = {plan};
    const snug_status status = negotiate(cluster, plans, options, error);
    for (uint32_t rank = 1; rank < count; rank++) {
        planning_free(plans[rank]);
    }
    if (status == SNUG_OK) {
        describe_ranks(plan);
    }
    return status;
}

const snug_rank_plan *snug_plan_rank(const snug_plan *plan, uint32_t rank) {
    return rank < plan->info.rank_count ? &plan->cluster_plan->ranks[rank] : NULL;
}

/* Waits for the other ranks to load. Returns `status`, or else the first of their failures. */
static snug_status await_loading(const ClusterPlan *cluster, snug_status status, bool *can_copy,
                                 snug_error *error) {
    for (uint32_t rank = 1; rank < cluster->count; rank++) {
        RankAnswer answer;
        TRY(cluster_receive(cluster->members, rank, &answer, error));
        *can_copy &= answer.can_copy;
        if (status == SNUG_OK && answer.problem.status != SNUG_OK) {
            status =
                fail_for_rank(cluster, rank, answer.problem.status, answer.problem.message, error);
        }
    }
    return status;
}

static void unload_ranks(const ClusterPlan *cluster) {
    (void)cluster_order(cluster->members, (Order){.kind = ORDER_UNLOAD}, NULL, NULL);
    cluster->members->has_session = false;
}

snug_status leader_create_session(const snug_plan *plan, const snug_progress *progress,
                                  snug_session **session, snug_error *error) {
    const ClusterPlan *cluster = plan->cluster_plan;
    if (plan->info.fits && !plan->is_replayed && cluster->refusal.status != SNUG_OK) {
        return FAIL(error, SNUG_NO_FIT, "%s", cluster->refusal.message);
    }
    TRY(planning_check_runnable(plan, error));
    if (cluster->members->has_session) {
        return FAIL(error, SNUG_BAD_USAGE, "a cluster runs one session at a time");
    }
    cluster->members->has_session = true;
    TRY(cluster_order(cluster->members, (Order){.kind = ORDER_LOAD, .shared = cluster->shared},
                      cluster->shares, error));
    bool can_copy = true;
    snug_status status =
        await_loading(cluster, session_create(plan, progress, session, error), &can_copy, error);
    if (status == SNUG_OK) {
        Runtime *runtime = session_runtime(*session);
        runtime->cache.can_copy &= can_copy;
        status = relay_attach(runtime, plan->model->ledger, &cluster->members->peers, error);
    }
    if (status != SNUG_OK) {
        unload_ranks(cluster);
        session_free(*session);
        *session = NULL;
    } else if ((*session)->second_plan != NULL) {
        describe_ranks((*session)->second_plan);
    }
    return status;
}

void leader_free_session(snug_session *session) {
    relay_detach(session_runtime(session));
    unload_ranks(session->plan->cluster_plan);
    session_free(session);
}

uint64_t snug_session_rank_peak_bytes(snug_session *session, uint32_t rank) {
    if (rank == 0) {
        return snug_session_peak_bytes(session);
    }
    if (rank >= session->plan->ranks || session_runtime(session)->in_flight > 0) {
        return 0;
    }
    snug_cluster *members = session->plan->cluster_plan->members;
    const Order order = {.kind = ORDER_USE};
    RankAnswer answer;
    const bool answered =
        peers_send(&members->peers, &order, sizeof order, rank, TAG_ORDER, NULL) == SNUG_OK &&
        cluster_receive(members, rank, &answer, NULL) == SNUG_OK;
    return answered ? answer.measured_peak_bytes : 0;
}
