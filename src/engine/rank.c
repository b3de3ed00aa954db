#include "engine/rank.h"

#include "base/size.h"
#include "cluster/fingerprint.h"
#include "plan/cluster/share.h"
#include "quant/half.h"

#include <stdio.h>

rank_terms rank_terms_of(const snug_plan *planned, const snug_plan_options *options) {
    rank_terms terms = {.context = options->context,
                        .batch = options->batch,
                        .sequences = options->sequences,
                        .prompt_tokens = options->prompt_tokens,
                        .new_tokens = options->new_tokens,
                        .draft_tokens = planned->draft_tokens,
                        .cache_tokens = options->cache_tokens,
                        .all_logits = options->all_logits,
                        .shared_cache = options->shared_cache,
                        .snapshots = options->snapshots};
    (void)snprintf(terms.cache_type_k, sizeof terms.cache_type_k, "%s", planned->info.cache_type_k);
    (void)snprintf(terms.cache_type_v, sizeof terms.cache_type_v, "%s", planned->info.cache_type_v);
    return terms;
}

void rank_terms_apply(const rank_terms *terms, snug_plan_options *options) {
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

void rank_survey(const snug_plan *planned, bool reads_all, rank_answer *answer) {
    const plan_request *request = &planned->asked;
    *answer = (rank_answer){.room_bytes = size_sub(request->budget_bytes, request->held_bytes),
                            .token_bytes = request->token_bytes,
                            .threads = request->threads};
    if (planned->draft_model != NULL) {
        answer->room_bytes = size_sub(answer->room_bytes, planned->draft_model->info.file_bytes);
    }
    for (uint32_t i = 0; planned->devices != NULL && i < planned->devices->count; i++) {
        const chosen_device *device = &planned->devices->devices[i];
        if (device->facts.kind == DEVICE_DISCRETE) {
            answer->room_bytes = size_add(answer->room_bytes, device->budget_bytes);
        }
    }
    (void)fingerprint_take(planned->model->source, reads_all, &answer->checkpoint,
                           &answer->problem);
    /* Ranks that treated the predictors differently would run different models. */
    const prediction_choice *prediction = &planned->model->prediction;
    answer->checkpoint.settings += (uint64_t)float_to_bits(prediction->threshold) << 2 |
                                   (uint64_t)prediction->has_threshold << 1 | prediction->off;
}

static snug_status take_share(snug_plan *planned, rank_share share, snug_error *error) {
    const graph *whole = planned->model->ops;
    arena *memory = &planned->share_memory;
    plan_free(planned->chosen);
    planned->chosen = NULL;
    arena_release(memory);
    memory->book = planned->model->book;
    layer_cuts cuts;
    graph *own = arena_alloc(memory, sizeof *own);
    if (own == NULL || !layer_cuts_find(memory, whole, &cuts) ||
        !share_make(memory, &cuts, share.first_layer, share.end_layer, own)) {
        return FAIL_MEMORY(memory->book, "the plan", error);
    }
    plan_request *request = &planned->asked;
    request->model = own;
    request->whole = whole;
    if (share.context != 0) {
        request->context = share.context;
        request->batch = share.batch;
    }
    request->shared_tokens =
        share.shared_tokens != 0 ? share.shared_tokens : request->shared_tokens;
    return plan_settle(planned, error);
}

void rank_plan(snug_plan *planned, rank_share share, rank_answer *answer) {
    *answer = (rank_answer){0};
    if (take_share(planned, share, &answer->problem) != SNUG_OK) {
        return;
    }
    const snug_plan_info *info = &planned->info;
    const bool shares_pages = planned->asked.shared_tokens != 0;
    *answer = (rank_answer){.fits = info->fits,
                            .fits_this_machine = info->fits_this_machine,
                            .share = {share.first_layer, share.end_layer, info->context,
                                      info->batch, shares_pages ? info->cache_tokens : 0},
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
        answer->device_layers += planned->device_plans[i].layers;
    }
    if (!info->fits || !info->fits_this_machine) {
        (void)plan_check_runnable(planned, &answer->problem);
        answer->problem.status = SNUG_OK;
    }
}
