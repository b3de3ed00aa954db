#include "plan/host/footprint.h"

#include "backend/cpu/cpu.h"
#include "plan/host/copy.h"
#include "plan/host/state.h"
#include "plan/sizes.h"

/* An allowance for the runtime's own structs. */
#define RUNTIME_STRUCT_BYTES (160 * KIB)
/* The runtime's tables get an entry for each op, weight, expert and sequence, and several for each
 * layer of experts or neurons. */
#define TABLE_ENTRY_BYTES 64
#define CACHED_LAYER_ENTRIES 8
/* Streamed rows that need repacking are repacked in parts of about this size. */
#define REPACK_BYTES (4 * MIB)
/* The buffer for loading weights that are not mapped may take 1/128 of their size. */
#define LOADING_RING_DIVISOR 128

static void count_lookup(Sizer *sizer, const Weight *weight, uint32_t rows) {
    rows = (uint32_t)size_min(rows, weight->rows);
    /* Staging holds the repacked rows, followed by the same rows as they are stored. */
    const uint64_t stored = weight->layout != NULL ? row_group_measure(weight, 0, rows).slot : 0;
    sizer->lookup_bytes =
        size_max(sizer->lookup_bytes, size_add(stored, rows * weight->format.bytes));
}

static void count_matrix(Sizer *sizer, const Weight *weight, bool by_columns) {
    slot_range_add(&sizer->slots, weight);
    if (weight->layout == NULL && !by_columns) {
        sizer->mapped_bytes = size_add(sizer->mapped_bytes, plain_mapped_bytes(weight));
        return;
    }
    /* A matrix that is copied, not mapped, has its own pages, so it can be resized alone. */
    const uint64_t bytes = mapped_bytes(0, size_mul(weight->rows, weight->format.bytes));
    sizer->owned_bytes = size_add(sizer->owned_bytes, bytes);
    if (by_columns) {
        return;
    }
    const uint64_t repacked = size_max(REPACK_BYTES, WEIGHT_ROW_STEP * weight->format.bytes);
    sizer->repack_bytes = size_max(sizer->repack_bytes, size_min(bytes, repacked));
    sizer->vector_bytes += column_order_bytes(weight);
    if (weight->column_groups != NULL) {
        sizer->lookup_bytes = size_max(sizer->lookup_bytes, weight->column_groups->bytes);
    }
}

static void count_experts(Sizer *sizer, const Graph *graph, const ExpertsOp *layer) {
    expert_sizes_add(&sizer->experts, graph, layer);
    /* Predicting a token's experts for prefetching takes two rows of values in staging. */
    const uint64_t widest = size_max(graph->width, 2 * (uint64_t)layer->count);
    sizer->lookup_bytes =
        size_max(sizer->lookup_bytes, 2 * size_round_up(widest * sizeof(float), 64));
}

bool sizer_init(Sizer *sizer, Ledger *ledger, const PlanRequest *request) {
    const Graph *graph = request->graph;
    const uint64_t values = graph->value_count;
    *sizer = (Sizer){.graph = graph,
                     .lifetimes = ledger_alloc(ledger, values * sizeof *sizer->lifetimes),
                     .alive = ledger_alloc(ledger, values * sizeof *sizer->alive),
                     .offsets = ledger_alloc(ledger, values * sizeof *sizer->offsets)};
    if (sizer->lifetimes == NULL || sizer->alive == NULL || sizer->offsets == NULL) {
        return false;
    }
    graph_find_lifetimes(graph, sizer->lifetimes);
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_matrix(op) != NO_ID) {
            count_matrix(sizer, &graph->matrices[op_matrix(op)], is_held_by_columns(graph, op));
        } else if (op_table(op) != NO_ID) {
            count_lookup(sizer, &graph->matrices[op_table(op)], 1);
        } else if (op_experts(op) != NULL) {
            count_experts(sizer, graph, &op->experts);
        } else if (op_neurons(graph, op) != NULL) {
            neuron_sizes_add(&sizer->neurons, graph, op);
        }
    }
    for (uint32_t i = 0; i < graph->vector_count; i++) {
        sizer->vector_bytes =
            size_add(sizer->vector_bytes, unpacked_vector_bytes(&graph->vectors[i]));
        count_lookup(sizer, &graph->vectors[i].source, WEIGHT_ROW_STEP);
    }
    if (request->cotenant == NULL) {
        return true;
    }
    sizer->cotenant = ledger_alloc(ledger, sizeof *sizer);
    return sizer->cotenant != NULL && sizer_init(sizer->cotenant, ledger, request->cotenant);
}

void sizer_release(Sizer *sizer) {
    if (sizer->cotenant != NULL) {
        sizer_release(sizer->cotenant);
        ledger_free(sizer->cotenant);
    }
    ledger_free(sizer->lifetimes);
    ledger_free(sizer->alive);
    ledger_free(sizer->offsets);
}

Footprint footprint_start(const Sizer *sizer, Residency residency) {
    const ExpertSizes *experts = &sizer->experts;
    const NeuronSizes *neurons = &sizer->neurons;
    Footprint footprint = {.regions[REGION_VECTORS] = sizer->vector_bytes};
    uint64_t *regions = footprint.regions;
    if (residency == RESIDENCY_STREAMED) {
        footprint.ring = ring_choose(sizer->slots, 0);
        footprint.transit = transit_choose(experts, 0);
        regions[REGION_STAGING] = size_max(sizer->lookup_bytes, sizer->repack_bytes);
        regions[REGION_NEURON_READS] = neurons->least_read_bytes;
        return footprint;
    }
    footprint.mapped_bytes = sizer->mapped_bytes;
    regions[REGION_OWNED] = sizer->owned_bytes;
    regions[REGION_STAGING] = sizer->lookup_bytes;
    if (residency == RESIDENCY_CACHED) {
        footprint.transit = transit_choose(experts, SIZE_HUGE);
        regions[REGION_NEURON_READS] = neurons->best_read_bytes;
        return footprint;
    }
    footprint.mapped_bytes =
        size_add(sizer->mapped_bytes, size_add(experts->mapped_bytes, neurons->mapped_bytes));
    if (experts->owned_bytes > 0) {
        /* Experts that are not repacked are read straight into their slots, and need no buffer. */
        const uint64_t bytes = experts->loading_bytes;
        footprint.transit = (Ring){bytes > 0 ? 2 : RING_MAX_SLOTS, bytes};
    }
    regions[REGION_EXPERTS] = experts->owned_bytes;
    regions[REGION_NEURONS] = neurons->owned_bytes;
    regions[REGION_NEURON_READS] = neurons->owned_bytes > 0 ? neurons->best_read_bytes : 0;
    return footprint;
}

static void scratch_widen(CpuScratchSize *largest, CpuScratchSize needed) {
    largest->shared_bytes = size_max(largest->shared_bytes, needed.shared_bytes);
    largest->thread_bytes = size_max(largest->thread_bytes, needed.thread_bytes);
}

static void size_working_regions(const Sizer *sizer, const PlanRequest *request, PlanShape shape,
                                 uint64_t regions[REGION_COUNT]) {
    const Graph *graph = sizer->graph;
    const uint32_t output_rows = (uint32_t)size_min(request->output_rows, shape.batch);
    CpuScratchSize largest = {0};
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        const uint32_t tokens = graph->values[op->out].outputs_only ? output_rows : shape.batch;
        scratch_widen(&largest,
                      op_scratch_size(graph, op, request->kernels, tokens, shape.context));
        if (request->wants_copy && op_matrix(op) != NO_ID && matrix_can_be_copied(graph, op)) {
            const RowFormat copy = cpu_low_bit_format(&graph->matrices[op_matrix(op)].format);
            scratch_widen(&largest, cpu_matmul_scratch(request->kernels, &copy, tokens));
        }
        if (op_attention(op) != NULL && request->spill_folder != NULL) {
            largest.shared_bytes =
                size_max(largest.shared_bytes, cpu_attention_parts_bytes(&op->attention, tokens));
        }
    }
    regions[REGION_SHARED_SCRATCH] = largest.shared_bytes;
    regions[REGION_THREAD_SCRATCH] =
        size_mul(size_round_up(largest.thread_bytes, 128), request->threads);
    regions[REGION_REWIND] = state_rewind_bytes(request, shape.batch);
    regions[REGION_ACTIVATIONS] = activations_place(sizer, shape.batch, output_rows);
}

uint64_t footprint_stack_bytes(uint32_t threads) {
    return (uint64_t)(threads - 1) * POOL_STACK_BYTES + READER_THREADS * READER_STACK_BYTES;
}

static void add_cotenant(const Sizer *sizer, const PlanRequest *request, PlanShape shape,
                         uint32_t fill, Footprint *footprint) {
    const PlanRequest cotenant = plan_cotenant_request(request, shape.context, shape.batch);
    /* Beside a fixed cache nothing can give way later, so the cotenant's floor is set aside. */
    fill = request->has_fixed_cache && fill == FILL_OPENING ? FILL_FLOOR : fill;
    const Footprint other = footprint_complete(sizer->cotenant, &cotenant, shape, fill,
                                               footprint_start(sizer->cotenant, RESIDENCY_FULL));
    MemoryUse *use = &footprint->use;
    footprint->mapped_bytes = size_add(footprint->mapped_bytes, other.mapped_bytes);
    use->weights = size_add(use->weights, other.use.weights);
    use->stream_buffer = size_add(use->stream_buffer, other.use.stream_buffer);
    use->cache = size_add(use->cache, other.use.cache);
    use->scratch = size_add(use->scratch, other.use.scratch);
    /* Both models run on the same threads, whose stacks are counted once. */
    use->overhead =
        size_add(use->overhead, other.use.overhead - footprint_stack_bytes(request->threads));
}

static uint64_t sum_of(const MemoryUse *use) {
    return size_add(size_add(use->weights, use->stream_buffer),
                    size_add(size_add(use->cache, use->scratch), use->overhead));
}

static uint64_t cache_bytes(const PlanRequest *request, const StateLayout *layout, uint32_t context,
                            uint32_t fill) {
    if (request->weights_only || request->has_fixed_cache || fill == FILL_MOST) {
        return request->weights_only ? 0 : layout->most_bytes;
    }
    if (fill == FILL_FLOOR) {
        return layout->least_bytes;
    }
    if (fill == FILL_OPENING) {
        return state_opening_bytes(layout, context);
    }
    const uint32_t sequences = request->shared_tokens != 0 ? 1 : request->sequences;
    return size_min(size_mul(state_sequence_cache_bytes(layout, fill), sequences),
                    layout->most_bytes);
}

/* Returns the bytes of the runtime's structs and tables, less those of the neurons and the cache.
 */
static uint64_t table_bytes(const Sizer *sizer, const PlanRequest *request) {
    const Graph *graph = sizer->graph;
    const uint64_t cached_layers = sizer->experts.layers + sizer->neurons.layers;
    const uint64_t entries = cached_layers * CACHED_LAYER_ENTRIES + graph->op_count +
                             2 * (uint64_t)graph->matrix_count + graph->vector_count +
                             graph->expert_count + request->sequences;
    const uint64_t trails =
        graph_has_draft_head(graph) ? ledger_cost(head_trail_bytes(graph) * request->sequences) : 0;
    return RUNTIME_STRUCT_BYTES + LOOKOUT_STACK_BYTES + entries * TABLE_ENTRY_BYTES + trails;
}

static void add_regions(const Sizer *sizer, Footprint *footprint) {
    MemoryUse *use = &footprint->use;
    uint64_t *const purposes[REGION_COUNT] = {[REGION_OWNED] = &use->weights,
                                              [REGION_COPY] = &use->weights,
                                              [REGION_EXPERTS] = &use->weights,
                                              [REGION_TRANSIT] = &use->stream_buffer,
                                              [REGION_NEURONS] = &use->weights,
                                              [REGION_NEURON_READS] = &use->stream_buffer,
                                              [REGION_VECTORS] = &use->weights,
                                              [REGION_STAGING] = &use->overhead,
                                              [REGION_CACHE] = &use->cache,
                                              [REGION_ACTIVATIONS] = &use->scratch,
                                              [REGION_SHARED_SCRATCH] = &use->scratch,
                                              [REGION_THREAD_SCRATCH] = &use->scratch,
                                              [REGION_REWIND] = &use->scratch};
    footprint->regions[REGION_TRANSIT] = ring_cost(footprint->transit);
    for (size_t region = 0; region < REGION_COUNT; region++) {
        const uint64_t bytes = footprint->regions[region];
        const bool is_exact = bytes == 0 || region == REGION_CACHE;
        *purposes[region] = size_add(
            *purposes[region], is_exact ? bytes : ledger_cost(region_allocation_bytes(bytes)));
    }
    use->weights = size_add(use->weights, footprint->mapped_bytes);
    if (footprint->regions[REGION_NEURON_READS] > 0) {
        use->overhead = size_add(use->overhead, sizer->neurons.table_bytes);
    }
}

/* A plan that streams no matrix still needs a ring to load the matrices that it does not map. */
static void add_ring(const Sizer *sizer, Footprint *footprint) {
    if (footprint->ring.slots == 0 && sizer->owned_bytes > 0) {
        footprint->ring = ring_choose(
            sizer->slots, size_min(sizer->owned_bytes / LOADING_RING_DIVISOR, AMPLE_RING_BYTES));
    }
    footprint->use.stream_buffer =
        size_add(footprint->use.stream_buffer, ring_cost(footprint->ring));
}

Footprint footprint_complete(const Sizer *sizer, const PlanRequest *request, PlanShape shape,
                             uint32_t fill, Footprint footprint) {
    MemoryUse *use = &footprint.use;
    const StateLayout layout = state_layout(request, shape.context, shape.batch);
    use->overhead =
        table_bytes(sizer, request) + state_table_bytes(request, &layout, shape.context);
    footprint.regions[REGION_CACHE] = cache_bytes(request, &layout, shape.context, fill);
    size_working_regions(sizer, request, shape, footprint.regions);
    add_regions(sizer, &footprint);
    add_ring(sizer, &footprint);
    footprint.runtime_bytes = sum_of(use);
    if (sizer->cotenant != NULL) {
        add_cotenant(sizer, request, shape, fill, &footprint);
    }
    if (fill == FILL_FLOOR || request->has_fixed_cache) {
        footprint.loan_bytes = size_max(footprint.loan_bytes, request->least_loan_bytes);
    }
    use->cache = size_add(use->cache, footprint.spare_cache_bytes);
    use->overhead = size_add(use->overhead, footprint.loan_bytes);
    footprint.elastic_bytes = sum_of(use);
    const uint64_t held = size_add(request->held_bytes, footprint_stack_bytes(request->threads));
    const uint64_t outside = size_add(held, size_mul(request->token_bytes, shape.context));
    use->overhead = size_add(use->overhead, outside);
    use->overhead += size_sub(request->earlier_peak, sum_of(use));
    footprint.peak_bytes = sum_of(use);
    return footprint;
}
