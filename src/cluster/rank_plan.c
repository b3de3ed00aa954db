#include "cluster/rank_plan.h"

#include "cluster/membership.h"
#include "cluster/relay.h"
#include "engine/machine.h"
#include "plan/cluster/division.h"

#include <stdio.h>

/* The memory that starting MPI takes. It is added only when planning for an imagined cluster. */
#define MPI_START_BYTES (16 * MIB)

snug_status rank_plan_prepare(const snug_model *model, const snug_plan_options *options,
                              snug_plan **plan, snug_error *error) {
    const snug_cluster *cluster = options->cluster;
    RankSetting rank = {.ranks = cluster != NULL ? cluster->info.rank_count : options->rank_count,
                        .machine = cluster != NULL ? cluster->machine : machine_read(0),
                        .held_bytes = CLUSTER_GROWTH_BYTES};
    if (cluster == NULL) {
        /* Nothing is known of described hosts but their budgets. */
        rank.machine.available_bytes = rank.machine.budget_bytes = SIZE_HUGE / 2;
        rank.held_bytes += MPI_START_BYTES;
    }
    const Graph *graph = model->graph;
    if (graph != NULL) {
        /* A rank holds the graph of its share, and as much again in tables while it builds that. */
        rank.held_bytes +=
            2 * (graph->op_count * sizeof(Op) + graph->matrix_count * sizeof(Weight) +
                 graph->vector_count * sizeof(GraphVector));
    }
    rank.held_bytes +=
        ledger_cost(relay_bytes(rank.ranks, (uint32_t)size_max(options->sequences, 1),
                                size_max(options->batch, MOST_CHOSEN_BATCH)));
    return planning_prepare(model, options, &rank, plan, error);
}

SharedOptions shared_options_of(const snug_plan *plan, const snug_plan_options *options) {
    SharedOptions shared = {.context = options->context,
                            .batch = options->batch,
                            .sequences = options->sequences,
                            .prompt_tokens = options->prompt_tokens,
                            .new_tokens = options->new_tokens,
                            .draft_tokens = plan->speculation.most_guesses,
                            .cache_tokens = options->cache_tokens,
                            .all_logits = options->all_logits,
                            .shared_cache = options->shared_cache,
                            .snapshots = options->snapshots};
    (void)snprintf(shared.cache_type_k, sizeof shared.cache_type_k, "%s", plan->info.cache_type_k);
    (void)snprintf(shared.cache_type_v, sizeof shared.cache_type_v, "%s", plan->info.cache_type_v);
    return shared;
}

void shared_options_apply(const SharedOptions *shared, snug_plan_options *options) {
    options->context = shared->context;
    options->batch = shared->batch;
    options->sequences = shared->sequences;
    options->prompt_tokens = shared->prompt_tokens;
    options->new_tokens = shared->new_tokens;
    options->draft_tokens = shared->draft_tokens;
    options->least_draft_tokens = 0;
    options->drafter = shared->draft_tokens > 0 ? "suffix" : "none";
    options->cache_tokens = shared->cache_tokens;
    options->all_logits = shared->all_logits != 0;
    options->shared_cache = shared->shared_cache != 0;
    options->snapshots = shared->snapshots != 0;
    options->cache_type_k = shared->cache_type_k;
    options->cache_type_v = shared->cache_type_v;
    /* Only rank 0 holds a draft model and the caller's buffers. */
    options->draft_model = NULL;
    options->host_bytes = 0;
    options->host_token_bytes = 0;
    options->least_loan_bytes = options->most_loan_bytes = 0;
}

static void survey(const snug_plan *plan, bool reads_all, RankAnswer *answer) {
    const PlanRequest *request = &plan->inputs.request;
    *answer = (RankAnswer){.room_bytes = size_sub(request->budget_bytes, request->held_bytes),
                           .token_bytes = request->token_bytes,
                           .plan.threads = request->threads,
                           .spills = request->spill_folder != NULL};
    if (plan->cotenant != NULL) {
        answer->room_bytes = size_sub(answer->room_bytes, plan->cotenant->model->info.file_bytes);
    }
    for (uint32_t i = 0; plan->inputs.devices != NULL && i < plan->inputs.devices->count; i++) {
        const ChosenDevice *device = &plan->inputs.devices->devices[i];
        if (device->facts.kind == DEVICE_DISCRETE) {
            answer->room_bytes = size_add(answer->room_bytes, device->budget_bytes);
            answer->spills = false;
        }
    }
    (void)fingerprint_take(plan->model->checkpoint, reads_all, &answer->checkpoint,
                           &answer->problem);
    /* Ranks that treated the predictors differently would run different models. */
    answer->checkpoint.settings += prediction_choice_bits(plan->model->prediction);
}

static snug_status take_share(snug_plan *plan, RankShare share, snug_error *error) {
    const Graph *whole = plan->model->graph;
    Arena *arena = &plan->share_arena;
    plan_free(plan->plan);
    plan->plan = NULL;
    arena_release(arena);
    arena->ledger = plan->model->ledger;
    LayerCuts cuts;
    Graph *own = arena_alloc(arena, sizeof *own);
    if (own == NULL || !layer_cuts_find(arena, whole, &cuts) ||
        !share_make(arena, &cuts, share.first_layer, share.end_layer, own)) {
        return FAIL_MEMORY(arena->ledger, "the plan", error);
    }
    PlanRequest *request = &plan->inputs.request;
    request->graph = own;
    request->whole = whole;
    if (share.context != 0) {
        request->context = share.context;
        request->batch = share.batch;
    }
    request->shared_tokens =
        share.shared_tokens != 0 ? share.shared_tokens : request->shared_tokens;
    return planning_decide(plan, error);
}

static void describe_share(const snug_plan *plan, RankShare share, RankAnswer *answer) {
    const snug_plan_info *info = &plan->info;
    const bool shares_pages = plan->inputs.request.shared_tokens != 0;
    *answer = (RankAnswer){.share = {share.first_layer, share.end_layer, info->context, info->batch,
                                     shares_pages ? info->cache_tokens : 0},
                           .plan = {.fits = info->fits,
                                    .first_layer = share.first_layer,
                                    .layers = share.end_layer - share.first_layer,
                                    .threads = info->threads,
                                    .budget_bytes = info->budget_bytes,
                                    .peak_bytes = info->peak_bytes,
                                    .minimum_bytes = info->minimum_bytes,
                                    .resident_bytes = info->resident_bytes,
                                    .weight_bytes = info->weight_bytes,
                                    .cache_bytes = info->cache_bytes,
                                    .streamed_bytes_per_token = info->streamed_bytes_per_token},
                           .fits_this_machine = info->fits_this_machine,
                           .largest_context = info->largest_context,
                           .largest_resident_context = info->largest_resident_context};
    (void)snprintf(answer->budget_bound_by, sizeof answer->budget_bound_by, "%s",
                   info->budget_bound_by);
    (void)snprintf(answer->kernels, sizeof answer->kernels, "%s", info->kernels);
    for (uint32_t i = 0; i < info->device_count; i++) {
        answer->plan.device_layers += plan->device_plans[i].layers;
    }
    if (!info->fits || !info->fits_this_machine) {
        (void)planning_check_runnable(plan, &answer->problem);
        answer->problem.status = SNUG_OK;
    }
}

void rank_answer_order(snug_plan *plan, const Order *order, RankAnswer *answer) {
    *answer = (RankAnswer){0};
    if (order->kind == ORDER_SURVEY) {
        survey(plan, order->reads_all != 0, answer);
    } else if (take_share(plan, order->share, &answer->problem) == SNUG_OK) {
        describe_share(plan, order->share, answer);
    }
}
