#include "plan/plan.h"

#include "plan/host/copy.h"
#include "plan/host/search.h"
#include "plan/host/state.h"

/* The ring buffer for streamed matrices may grow by at most 1/3 of the memory that is left for
 * weights. Beyond AMPLE_RING_BYTES, it may add at most 1/4 to what each token reads. */
#define RING_SHARE_DIVISOR 3
#define RING_READS_DIVISOR 4
/* It may also take only 1/16 of what the machine has, as other processes may start at once. */
#define RING_MACHINE_DIVISOR 16
/* The read buffers of experts and of neurons may grow by 1/3 and 1/8 of the spare memory. */
#define TRANSIT_SHARE_DIVISOR 3
#define NEURON_READS_SHARE_DIVISOR 8
/* These bytes are held back for rounding a region up to whole pages. */
#define ROUNDING_BYTES (2 * ledger_cost(LEDGER_PAGED_BYTES))

static snug_status check_model(const PlanRequest *request, const Graph *graph, snug_error *error) {
    if (graph->context_is_hard_limit && request->context > graph->trained_context) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a context of %u is too long: this %s model has only %u positions. Use -c %u",
                    request->context, graph->architecture, graph->trained_context,
                    graph->trained_context);
    }
    if (!state_type_works(graph, request->cache.key) ||
        !state_type_works(graph, request->cache.value)) {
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

/* The part of the budget that is free at the plan's context and batch, with these `weights`. */
static uint64_t spare_bytes(const Sizer *sizer, const Plan *plan, const Footprint *weights) {
    /* The process's earlier peak is over, so it must not hide room that weights can use. */
    PlanRequest request = plan->request;
    request.earlier_peak = 0;
    const PlanShape shape = {plan->context, plan->batch};
    const uint64_t taken =
        footprint_complete(sizer, &request, shape, FILL_OPENING, *weights).peak_bytes;
    return plan->fits ? size_sub(request.budget_bytes, taken) : 0;
}

/* Small reads are slow, so the hottest neurons get their memory before the matrices do. */
static void keep_hot_neurons(const Sizer *sizer, Plan *plan, Footprint *weights) {
    const NeuronSizes *neurons = &sizer->neurons;
    const uint64_t share = spare_bytes(sizer, plan, weights) / NEURON_READS_SHARE_DIVISOR;
    weights->regions[REGION_NEURON_READS] =
        size_min(neurons->best_read_bytes, neurons->least_read_bytes + share);
    const uint64_t spare = size_sub(spare_bytes(sizer, plan, weights), 2 * ROUNDING_BYTES);
    const uint64_t for_ring = size_min(spare / RING_SHARE_DIVISOR, AMPLE_RING_BYTES);
    const uint64_t surplus = size_sub(spare, size_add(sizer->mapped_bytes, sizer->owned_bytes));
    weights->regions[REGION_NEURONS] = neurons_keep_hottest(
        plan, size_min(size_max(neurons->hot_bytes, surplus), spare - for_ring));
}

/* Places weights when matrices stream. No expert is cached, as a token reads only a few of them. */
static void place_streamed(const Sizer *sizer, Plan *plan, Footprint *weights) {
    const ExpertSizes *experts = &sizer->experts;
    const uint64_t share = spare_bytes(sizer, plan, weights) / TRANSIT_SHARE_DIVISOR;
    weights->transit = transit_choose(experts, size_add(experts->transit_bytes, share));
    (void)experts_keep_share(plan, experts, 0);
    keep_hot_neurons(sizer, plan, weights);
    const uint64_t least = ring_cost(weights->ring);
    const uint64_t spare = spare_bytes(sizer, plan, weights);
    const uint64_t missing = size_sub(size_add(sizer->mapped_bytes, sizer->owned_bytes), spare);
    /* Reading neurons also keeps the disk busy, so a longer ring would only take their memory. */
    const uint64_t ring_limit = sizer->neurons.layers > 0 ? 0 : missing / RING_READS_DIVISOR;
    const uint64_t machine = plan->request.machine_bytes;
    const uint64_t draft = plan->request.wants_copy ? copy_least_bytes(sizer->graph) : 0;
    const bool has_copy = draft > 0 && size_add(draft, 2 * ROUNDING_BYTES) <= spare;
    const uint64_t unclaimed = spare - (has_copy ? draft + 2 * ROUNDING_BYTES : 0);
    const uint64_t growth = size_min(unclaimed / RING_SHARE_DIVISOR,
                                     machine != 0 ? machine / RING_MACHINE_DIVISOR : SIZE_HUGE);
    weights->ring =
        ring_choose(sizer->slots, size_min(least + growth, size_max(ring_limit, AMPLE_RING_BYTES)));
    const uint64_t room = size_sub(spare, ring_cost(weights->ring) - least + ROUNDING_BYTES);
    uint64_t kept = 0;
    if (has_copy) {
        weights->regions[REGION_COPY] =
            copy_place_streamed(plan, weights->ring, room - ROUNDING_BYTES, &kept);
    } else {
        kept = matrices_keep_share(sizer->graph, weights->ring, room, plan->placements);
    }
    weights->mapped_bytes = matrices_mapped_bytes(sizer->graph, plan->placements);
    weights->regions[REGION_OWNED] = kept - weights->mapped_bytes;
}

/* Completes a plan's memory. What the weights have left of the budget goes to the KV cache as far
 * as it can ever use that, and then to the caller's loan. */
static void add_spare_room(const Sizer *sizer, PlanChoice choice, Footprint weights, Plan *plan) {
    const PlanRequest *request = &plan->request;
    if (plan->fits) {
        const Footprint opening =
            footprint_complete(sizer, request, choice.shape, FILL_OPENING, weights);
        const Footprint full = footprint_complete(sizer, request, choice.shape, FILL_MOST, weights);
        const uint64_t spare = spare_bytes(sizer, plan, &weights);
        weights.spare_cache_bytes = size_min(spare, full.use.cache - opening.use.cache);
        weights.loan_bytes =
            size_min(opening.loan_bytes + spare - weights.spare_cache_bytes,
                     size_max(request->most_loan_bytes, request->least_loan_bytes));
    }
    plan->memory = footprint_complete(sizer, request, choice.shape,
                                      plan->fits ? FILL_OPENING : FILL_FLOOR, weights);
}

static void place_weights(const Sizer *sizer, PlanChoice choice, Plan *plan) {
    Footprint weights = footprint_start(sizer, choice.residency);
    const uint64_t room = size_sub(spare_bytes(sizer, plan, &weights), ROUNDING_BYTES);
    /* Matrices that would fit are streamed too, if that frees clearly more memory for the most
     * active neurons than the ring buffer for streaming takes. */
    Footprint streamed = footprint_start(sizer, RESIDENCY_STREAMED);
    const uint64_t hot = size_min(sizer->neurons.hot_bytes, spare_bytes(sizer, plan, &streamed));
    if (choice.residency == RESIDENCY_STREAMED ||
        (choice.residency == RESIDENCY_CACHED && hot > size_add(room, 2 * AMPLE_RING_BYTES))) {
        place_streamed(sizer, plan, &streamed);
        add_spare_room(sizer, choice, streamed, plan);
        return;
    }
    if (choice.residency == RESIDENCY_CACHED) {
        /* A model has either experts or neurons, so only one of the two takes the room. */
        weights.regions[REGION_EXPERTS] = experts_keep_share(plan, &sizer->experts, room);
        weights.regions[REGION_NEURONS] = neurons_keep_hottest(plan, room);
    } else {
        (void)experts_keep_share(plan, &sizer->experts, SIZE_HUGE);
        (void)neurons_keep_hottest(plan, SIZE_HUGE);
    }
    const Footprint loading =
        footprint_complete(sizer, &plan->request, choice.shape, FILL_OPENING, weights);
    matrices_keep_all(sizer->graph, loading.ring, plan->placements);
    if (plan->request.wants_copy && copy_least_bytes(sizer->graph) > 0) {
        weights.regions[REGION_COPY] = copy_place_resident(plan, room);
    }
    add_spare_room(sizer, choice, weights, plan);
}

static void choose_layout(const Sizer *sizer, Plan *plan) {
    const PlanRequest *request = &plan->request;
    plan->minimum_bytes = search_minimum_bytes(sizer, request);
    if (!request->weights_only && !request->skips_limits) {
        plan->resident_bytes = search_resident_bytes(sizer, request);
        plan->largest_context = search_largest_context(sizer, request, RESIDENCY_ANY);
        plan->largest_resident_context = search_largest_context(sizer, request, RESIDENCY_FULL);
    }

    const PlanChoice choice = search_choose(sizer, request);
    plan->fits = choice.fits;
    plan->context = choice.shape.context;
    plan->batch = choice.shape.batch;
    plan->output_rows = (uint32_t)size_min(request->output_rows, plan->batch);
    place_weights(sizer, choice, plan);
    plan->streamed_bytes_per_token =
        size_add(matrices_streamed_bytes(request->graph, plan->placements),
                 size_add(plan->experts.bytes_per_token, plan->neurons.bytes_per_token));
    plan->fits &= request->prompt_tokens <= plan->context;
    if (!plan->fits) {
        refusal_write(sizer, plan);
    }
}

static bool fill_plan(Ledger *ledger, const PlanRequest *request, Plan *plan) {
    const Graph *graph = request->graph;
    Sizer sizer = {0};
    plan->request = *request;
    plan->placements = ledger_alloc(ledger, graph->matrix_count * sizeof *plan->placements);
    plan->experts.slots = ledger_alloc(ledger, graph->op_count * sizeof *plan->experts.slots);
    plan->neurons.slots = ledger_alloc(ledger, graph->op_count * sizeof *plan->neurons.slots);
    const bool ready = plan->placements != NULL && plan->experts.slots != NULL &&
                       plan->neurons.slots != NULL && sizer_init(&sizer, ledger, request);
    if (ready) {
        choose_layout(&sizer, plan);
        (void)activations_place(&sizer, plan->batch, plan->output_rows);
        plan->value_offsets = sizer.offsets;
        sizer.offsets = NULL;
    }
    sizer_release(&sizer);
    return ready;
}

snug_status plan_make(Ledger *ledger, const PlanRequest *request, Plan **plan, snug_error *error) {
    *plan = NULL;
    TRY(check_request(request, error));
    Plan *created = ledger_alloc(ledger, sizeof *created);
    if (created == NULL || !fill_plan(ledger, request, created)) {
        plan_free(created);
        return FAIL_MEMORY(ledger, "the plan", error);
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
