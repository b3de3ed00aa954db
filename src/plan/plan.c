#include "plan/plan.h"

#include "plan/host/refusal.h"
#include "plan/host/search.h"

/* When streaming, a larger ring may take at most 1/3 of the memory that is left for weights. Beyond
 * AMPLE_RING_BYTES, it may add at most 1/4 to what each token reads. */
#define RING_SHARE_DIVISOR 3
#define RING_READS_DIVISOR 4
/* Before the ring is sized, the read buffers of experts and neurons may take 1/3 and 1/8. */
#define TRANSIT_SHARE_DIVISOR 3
#define NEURON_READS_SHARE_DIVISOR 8
/* This covers rounding a region up to whole pages. */
#define ROUNDING_BYTES (2 * ledger_cost(LEDGER_PAGED_BYTES))

static snug_status check_model(const PlanRequest *request, const Graph *graph, snug_error *error) {
    if (graph->context_is_hard_limit && request->context > graph->trained_context) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a context of %u is too long: this %s model has only %u positions. Use -c %u",
                    request->context, graph->architecture, graph->trained_context,
                    graph->trained_context);
    }
    if (!cache_type_works(graph, request->cache.key) ||
        !cache_type_works(graph, request->cache.value)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a quantised cache needs a head size that divides by 32, but this model's is "
                    "%u. Use -ctk f16 -ctv f16",
                    graph->head_size);
    }
    return SNUG_OK;
}

static snug_status check_limit(const char *what, uint32_t value, uint32_t limit,
                               snug_error *error) {
    return value <= limit
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "the %s is %u; the limit is %u", what, value, limit);
}

static snug_status check_request(const PlanRequest *request, snug_error *error) {
    TRY(check_limit("context", request->context, PLAN_MAX_CONTEXT, error));
    TRY(check_limit("batch", request->batch, PLAN_MAX_BATCH, error));
    TRY(check_limit("number of threads", request->threads, POOL_MAX_THREADS, error));
    TRY(check_limit("number of sequences", request->sequences, PLAN_MAX_SEQUENCES, error));
    for (const PlanRequest *tenant = request; tenant != NULL; tenant = tenant->cotenant) {
        TRY(check_model(request, tenant->graph, error));
    }
    return SNUG_OK;
}

/* The process's earlier peak is over, so it must not hide room that weights can use. */
static PlanRequest request_for_room(const Plan *plan) {
    PlanRequest request = plan->request;
    request.earlier_peak = 0;
    return request;
}

static uint64_t spare_bytes(const Sizer *sizer, PlanShape shape, const Plan *plan,
                            StreamingSizes sizes) {
    const PlanRequest request = request_for_room(plan);
    return size_sub(request.budget_bytes,
                    footprint_streamed(sizer, &request, shape, sizes).peak_bytes);
}

/* Small reads are slow, so the hottest neurons get their memory before the matrices do. */
static void keep_hot_neurons(const Sizer *sizer, PlanShape shape, Plan *plan,
                             StreamingSizes *sizes) {
    const NeuronSizes *neurons = &sizer->neurons;
    const uint64_t share = spare_bytes(sizer, shape, plan, *sizes) / NEURON_READS_SHARE_DIVISOR;
    sizes->neuron_read_bytes =
        size_min(neurons->best_read_bytes, neurons->least_read_bytes + share);
    const uint64_t spare = size_sub(spare_bytes(sizer, shape, plan, *sizes), 2 * ROUNDING_BYTES);
    const uint64_t for_ring = size_min(spare / RING_SHARE_DIVISOR, AMPLE_RING_BYTES);
    const uint64_t unwanted = size_sub(spare, size_add(sizer->mapped_bytes, sizer->owned_bytes));
    sizes->neuron_bytes = neurons_keep_hottest(
        plan, size_min(size_max(neurons->hot_bytes, unwanted), spare - for_ring));
}

/* Every token reads every dense matrix but only a few experts, so no expert gets a slot here. */
static Footprint place_streamed(const Sizer *sizer, PlanShape shape, Plan *plan) {
    StreamingSizes sizes = streaming_sizes_minimal(sizer);
    sizes.transit = transit_choose(
        &sizer->experts, size_add(sizer->experts.transit_bytes,
                                  spare_bytes(sizer, shape, plan, sizes) / TRANSIT_SHARE_DIVISOR));
    (void)experts_keep_share(plan, &sizer->experts, 0);
    if (sizer->neurons.layers > 0) {
        keep_hot_neurons(sizer, shape, plan, &sizes);
    }
    const uint64_t least = ring_cost(sizes.ring);
    const uint64_t spare = spare_bytes(sizer, shape, plan, sizes);
    const uint64_t missing = size_sub(size_add(sizer->mapped_bytes, sizer->owned_bytes), spare);
    /* Reading neurons also keeps the disk busy, so a longer ring would only take their memory. */
    const uint64_t ring_limit = sizer->neurons.layers > 0 ? 0 : missing / RING_READS_DIVISOR;
    sizes.ring = ring_choose(sizer->slots, size_min(least + spare / RING_SHARE_DIVISOR,
                                                    size_max(ring_limit, AMPLE_RING_BYTES)));
    const uint64_t room = size_sub(spare, ring_cost(sizes.ring) - least + ROUNDING_BYTES);
    sizes.owned_bytes =
        matrices_keep_share(plan->request.graph, sizes.ring, room, plan->placements);
    return footprint_streamed(sizer, &plan->request, shape, sizes);
}

static uint64_t room_for_slots(const Sizer *sizer, PlanShape shape, const Plan *plan) {
    const PlanRequest request = request_for_room(plan);
    const uint64_t taken = footprint_cached(sizer, &request, shape, 0).peak_bytes;
    return size_sub(request.budget_bytes, size_add(taken, ROUNDING_BYTES));
}

static Footprint place_cached(const Sizer *sizer, PlanShape shape, Plan *plan) {
    const uint64_t room = room_for_slots(sizer, shape, plan);
    return footprint_cached(sizer, &plan->request, shape,
                            sizer->neurons.layers > 0
                                ? neurons_keep_hottest(plan, room)
                                : experts_keep_share(plan, &sizer->experts, room));
}

/* Whether to stream matrices that would fit, in order to cache more hot neurons. The neurons must
 * gain clearly more memory than the ring then takes. */
static bool neurons_displace_matrices(const Sizer *sizer, PlanChoice choice, const Plan *plan) {
    if (choice.residency != RESIDENCY_CACHED || sizer->neurons.layers == 0) {
        return false;
    }
    const uint64_t possible =
        size_min(sizer->neurons.hot_bytes,
                 spare_bytes(sizer, choice.shape, plan, streaming_sizes_minimal(sizer)));
    return possible > size_add(room_for_slots(sizer, choice.shape, plan), 2 * AMPLE_RING_BYTES);
}

static void place_weights(const Sizer *sizer, PlanChoice choice, Plan *plan) {
    if (choice.residency == RESIDENCY_STREAMED || neurons_displace_matrices(sizer, choice, plan)) {
        plan->memory = place_streamed(sizer, choice.shape, plan);
        return;
    }
    if (choice.residency == RESIDENCY_CACHED) {
        plan->memory = place_cached(sizer, choice.shape, plan);
    } else {
        plan->memory = footprint_resident(sizer, &plan->request, choice.shape);
        experts_keep_all(plan);
        neurons_keep_all(plan);
    }
    matrices_keep_all(plan->request.graph, plan->memory.ring, plan->placements);
}

static void choose_layout(const Sizer *sizer, Plan *plan) {
    const PlanRequest *request = &plan->request;
    plan->minimum_bytes = search_minimum_bytes(sizer, request);
    plan->resident_bytes = search_resident_bytes(sizer, request);
    plan->largest_context = search_largest_context(sizer, request, true);
    plan->largest_resident_context = search_largest_context(sizer, request, false);

    const PlanChoice choice = search_choose(sizer, request);
    place_weights(sizer, choice, plan);
    plan->fits = choice.fits && request->prompt_tokens <= choice.shape.context;
    plan->context = choice.shape.context;
    plan->batch = choice.shape.batch;
    plan->output_rows = (uint32_t)size_min(request->output_rows, plan->batch);
    plan->streamed_bytes_per_token =
        size_add(matrices_streamed_bytes(request->graph, plan->placements),
                 size_add(plan->experts.bytes_per_token, plan->neurons.bytes_per_token));
    if (!plan->fits) {
        refusal_write(sizer, plan);
    }
}

static snug_status fill_plan(Ledger *ledger, Plan *plan, snug_error *error) {
    const PlanRequest *request = &plan->request;
    Sizer sizer = {0};
    plan->placements =
        ledger_alloc(ledger, request->graph->matrix_count * sizeof *plan->placements);
    plan->experts.slots =
        ledger_alloc(ledger, request->graph->op_count * sizeof *plan->experts.slots);
    plan->neurons.slots =
        ledger_alloc(ledger, request->graph->op_count * sizeof *plan->neurons.slots);
    const bool ready = plan->placements != NULL && plan->experts.slots != NULL &&
                       plan->neurons.slots != NULL && sizer_init(&sizer, ledger, request);
    if (ready) {
        choose_layout(&sizer, plan);
        (void)activations_place(&sizer.placer, plan->batch, plan->output_rows);
        plan->value_offsets = sizer.placer.offsets;
        sizer.placer.offsets = NULL;
    }
    sizer_release(&sizer);
    return ready ? SNUG_OK : FAIL_MEMORY(ledger, "the plan", error);
}

snug_status plan_make(Ledger *ledger, const PlanRequest *request, Plan **plan, snug_error *error) {
    *plan = NULL;
    TRY(check_request(request, error));
    Plan *created = ledger_alloc(ledger, sizeof *created);
    if (created == NULL) {
        return FAIL_MEMORY(ledger, "the plan", error);
    }
    created->request = *request;
    const snug_status status = fill_plan(ledger, created, error);
    if (status != SNUG_OK) {
        plan_free(created);
        return status;
    }
    *plan = created;
    return SNUG_OK;
}

void plan_free(Plan *plan) {
    if (plan != NULL) {
        device_plan_free(plan->device_plan);
        ledger_free(plan->placements);
        ledger_free(plan->experts.slots);
        ledger_free(plan->neurons.slots);
        ledger_free(plan->value_offsets);
        ledger_free(plan);
    }
}
