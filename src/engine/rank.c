#include "engine/rank.h"

#include "base/size.h"
#include "cluster/fingerprint.h"
#include "plan/cluster/share.h"
#include "quant/half.h"

#include <stdio.h>

RankTerms rank_terms_of(const snug_plan *plan, const snug_plan_options *options) {
    RankTerms terms = {.context = options->context,
                       .batch = options->batch,
                       .sequences = options->sequences,
                       .prompt_tokens = options->prompt_tokens,
                       .new_tokens = options->new_tokens,
                       .draft_tokens = plan->draft_tokens,
                       .cache_tokens = options->cache_tokens,
                       .all_logits = options->all_logits,
                       .shared_cache = options->shared_cache,
                       .snapshots = options->snapshots};
    (void)snprintf(terms.cache_type_k, sizeof terms.cache_type_k, "%s", plan->info.cache_type_k);
    (void)snprintf(terms.cache_type_v, sizeof terms.cache_type_v, "%s", plan->info.cache_type_v);
    return terms;
}

void rank_terms_apply(const RankTerms *terms, snug_plan_options *options) {
    options->context = terms->context;
    options->batch = terms->batch;
    options->sequences = terms->sequences;
    options->prompt_tokens = terms->prompt_tokens;
    options->new_tokens = terms->new_tokens;
    options->draft_tokens = terms->draft_tokens;
    options->cache_tokens = terms->cache_tokens;
    options->all_logits = terms->all_logits != 0;
    options->shared_cache = terms->shared_cache != 0;
    options->snapshots = terms->snapshots != 0;
    options->cache_type_k = terms->cache_type_k;
    options->cache_type_v = terms->cache_type_v;
    /* What only rank 0 holds. */
    options->draft_model = NULL;
    options->host_bytes = 0;
    options->host_token_bytes = 0;
}

void rank_survey(const snug_plan *plan, bool reads_all, RankAnswer *answer) {
    const PlanRequest *request = &plan->asked;
    *answer = (RankAnswer){.room_bytes = size_sub(request->budget_bytes, request->held_bytes),
                           .token_bytes = request->token_bytes,
                           .threads = request->threads};
    if (plan->draft_model != NULL) {
        answer->room_bytes = size_sub(answer->room_bytes, plan->draft_model->info.file_bytes);
    }
    for (uint32_t i = 0; plan->devices != NULL && i < plan->devices->count; i++) {
        const ChosenDevice *device = &plan->devices->devices[i];
        if (device->facts.kind == DEVICE_DISCRETE) {
            answer->room_bytes = size_add(answer->room_bytes, device->budget_bytes);
        }
    }
    (void)fingerprint_take(plan->model->checkpoint, reads_all, &answer->checkpoint,
                           &answer->problem);
    /* Ranks that treated the predictors differently would run different models. */
    const PredictionChoice *prediction = &plan->model->prediction;
    answer->checkpoint.settings += (uint64_t)float_to_bits(prediction->threshold) << 2 |
                                   (uint64_t)prediction->has_threshold << 1 | prediction->off;
}

static snug_status take_share(snug_plan *plan, RankShare share, snug_error *error) {
    const Graph *whole = plan->model->ops;
    Arena *arena = &plan->share_memory;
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
    PlanRequest *request = &plan->asked;
    request->graph = own;
    request->whole = whole;
    if (share.context != 0) {
        request->context = share.context;
        request->batch = share.batch;
    }
    request->shared_tokens =
        share.shared_tokens != 0 ? share.shared_tokens : request->shared_tokens;
    return plan_settle(plan, error);
}

void rank_plan(snug_plan *plan, RankShare share, RankAnswer *answer) {
    *answer = (RankAnswer){0};
    if (take_share(plan, share, &answer->problem) != SNUG_OK) {
        return;
    }
    const snug_plan_info *info = &plan->info;
    const bool shares_pages = plan->asked.shared_tokens != 0;
    *answer = (RankAnswer){.fits = info->fits,
                           .fits_this_machine = info->fits_this_machine,
                           .share = {share.first_layer, share.end_layer, info->context, info->batch,
                                     shares_pages ? info->cache_tokens : 0},
                           .threads = info->threads,
                           .largest_context = info->largest_context,
                           .largest_resident_context = info->largest_resident_context,
                           .budget_bytes = info->budget_bytes,
                           .peak_bytes = info->peak_bytes,
                           .minimum_bytes = info->minimum_bytes,
                           .resident_bytes = info->resident_bytes,
                           .weight_bytes = info->weight_bytes,
                           .cache_bytes = info->cache_bytes,
                           .streamed_bytes_per_token = info->streamed_bytes_per_token};
    (void)snprintf(answer->budget_bound_by, sizeof answer->budget_bound_by, "%s",
                   info->budget_bound_by);
    (void)snprintf(answer->kernels, sizeof answer->kernels, "%s", info->kernels);
    for (uint32_t i = 0; i < info->device_count; i++) {
        answer->device_layers += plan->device_plans[i].layers;
    }
    if (!info->fits || !info->fits_this_machine) {
        (void)plan_check_runnable(plan, &answer->problem);
        answer->problem.status = SNUG_OK;
    }
}
