#include "plan/host/footprint.h"

#include "os/file.h"
#include "plan/sizes.h"
#include "plan/host/state.h"

/* The runtime's own structs, then its tables: an entry for each op, weight, expert and sequence. */
#define RUNTIME_STRUCT_BYTES (160 * KIB)
#define TABLE_ENTRY_BYTES 64
#define EXPERT_LAYER_ENTRIES 8
#define REPACK_BYTES (4 * MIB)

static void count_lookup(sizer *sizes, const weight *view, uint32_t rows) {
    rows = (uint32_t)size_min(rows, view->rows);
    /* The rows as the kernels take them, and after them the same rows as they are stored. */
    const uint64_t stored = view->layout != NULL ? piece_measure(view, 0, rows).slot : 0;
    sizes->lookup_bytes =
        size_max(sizes->lookup_bytes, size_add(stored, rows * view->format.bytes));
}

static void count_matrix(sizer *sizes, const weight *view, bool by_columns) {
    slot_range_add(&sizes->slots, view);
    if (by_columns) {
        sizes->owned_bytes = size_add(sizes->owned_bytes, owned_row_bytes(view, view->rows));
        return;
    }
    if (view->layout == NULL) {
        const extent stored = plain_extent(view);
        sizes->mapped_bytes =
            size_add(sizes->mapped_bytes, mapped_bytes(stored.offset, stored.run_bytes));
        return;
    }
    const uint64_t bytes = owned_row_bytes(view, view->rows);
    sizes->owned_bytes = size_add(sizes->owned_bytes, bytes);
    const uint64_t repacked = size_max(REPACK_BYTES, WEIGHT_ROW_STEP * view->format.bytes);
    sizes->repack_bytes = size_max(sizes->repack_bytes, size_min(bytes, repacked));
    sizes->vector_bytes += column_order_bytes(view);
    if (view->column_groups != NULL) {
        sizes->lookup_bytes = size_max(sizes->lookup_bytes, view->column_groups->bytes);
    }
}

static void count_experts(sizer *sizes, const graph *model, const experts_op *layer) {
    expert_sizes_add(&sizes->experts, model, layer);
    /* Guessing a route takes two rows of values. */
    const uint64_t widest = size_max(model->width, 2 * (uint64_t)layer->count);
    sizes->lookup_bytes =
        size_max(sizes->lookup_bytes, 2 * size_round_up(widest * sizeof(float), 64));
}

bool sizer_init(sizer *sizes, ledger *book, const graph *model) {
    *sizes = (sizer){0};
    for (const op *step = model->ops; step < model->ops + model->op_count; step++) {
        if (step->kind == OP_MATMUL) {
            count_matrix(sizes, &model->matrices[step->matmul.matrix],
                         is_held_by_columns(model, step));
        } else if (step->kind == OP_EMBED) {
            count_lookup(sizes, &model->matrices[step->embed.table], 1);
        } else if (step->kind == OP_EXPERTS) {
            count_experts(sizes, model, &step->experts);
        } else if (step->kind == OP_NEURONS) {
            neuron_sizes_add(&sizes->neurons, model, step);
        }
    }
    for (uint32_t i = 0; i < model->vector_count; i++) {
        sizes->vector_bytes = size_add(sizes->vector_bytes, held_vector_bytes(&model->vectors[i]));
        count_lookup(sizes, &model->vectors[i].source, WEIGHT_ROW_STEP);
    }
    return activation_placer_init(&sizes->placer, book, model);
}

static cpu_scratch_size scratch_of(const graph *model, const cpu_kernels *kernels, const op *step,
                                   uint32_t tokens, uint32_t context) {
    if (step->kind == OP_MATMUL) {
        return (step->in[1] != NO_ID ? cpu_matmul_gated_scratch : cpu_matmul_scratch)(
            kernels, &model->matrices[step->matmul.matrix].format, tokens);
    }
    if (step->kind == OP_NEURONS) {
        return cpu_neurons_scratch(kernels, neurons_of(model, step), tokens);
    }
    if (step->kind == OP_ATTENTION) {
        return cpu_attention_scratch(kernels, &step->attention, tokens, context);
    }
    if (step->kind == OP_EXPERTS) {
        const experts_shape shape = experts_shape_of(model, step);
        return cpu_experts_scratch(kernels, &shape, tokens);
    }
    return step->kind == OP_DELTA_NET ? cpu_delta_net_scratch(&step->delta_net, tokens)
                                      : (cpu_scratch_size){0};
}

static void size_working_regions(const sizer *sizes, const plan_request *request,
                                 shape_choice shape, uint64_t regions[REGION_COUNT]) {
    const graph *model = sizes->placer.model;
    const uint32_t output_rows = (uint32_t)size_min(request->output_rows, shape.batch);
    cpu_scratch_size most = {0};
    for (const op *step = model->ops; step < model->ops + model->op_count; step++) {
        const uint32_t tokens = model->values[step->out].outputs_only ? output_rows : shape.batch;
        const cpu_scratch_size needed =
            scratch_of(model, request->kernels, step, tokens, shape.context);
        most.shared_bytes = size_max(most.shared_bytes, needed.shared_bytes);
        most.thread_bytes = size_max(most.thread_bytes, needed.thread_bytes);
    }
    regions[REGION_CACHE] = state_bytes(model, request, shape.context, shape.batch);
    regions[REGION_SHARED_SCRATCH] = most.shared_bytes;
    regions[REGION_THREAD_SCRATCH] =
        size_mul(size_round_up(most.thread_bytes, 128), request->threads);
    regions[REGION_ACTIVATIONS] = activations_place(&sizes->placer, shape.batch, output_rows);
}

static uint64_t region_cost(const footprint *count, region which) {
    const uint64_t bytes = count->regions[which];
    return bytes == 0 ? 0 : ledger_cost(region_allocation_bytes(bytes));
}

plan_request draft_request(const plan_request *request, shape_choice shape) {
    return (plan_request){.model = request->draft,
                          .kernels = request->kernels,
                          .budget_bytes = SIZE_HUGE - 1,
                          .context = shape.context,
                          .batch = shape.batch,
                          .threads = request->threads,
                          .sequences = 1,
                          .snapshots = request->draft_snapshots,
                          .output_rows = 1,
                          .cache = request->cache};
}

static void add_draft(const sizer *sizes, const plan_request *request, shape_choice shape,
                      footprint *count) {
    const plan_request beside = draft_request(request, shape);
    const footprint whole = footprint_resident(sizes->draft, &beside, shape);
    const memory_use draft = whole.use;
    memory_use *use = &count->use;
    count->mapped_bytes = size_add(count->mapped_bytes, whole.mapped_bytes);
    use->weights = size_add(use->weights, draft.weights);
    use->stream_buffer = size_add(use->stream_buffer, draft.stream_buffer);
    use->cache = size_add(use->cache, draft.cache);
    use->scratch = size_add(use->scratch, draft.scratch);
    use->overhead = size_add(use->overhead, draft.overhead);
}

static uint64_t sum_of(const memory_use *use) {
    return size_add(size_add(use->weights, use->stream_buffer),
                    size_add(size_add(use->cache, use->scratch), use->overhead));
}

/* Everything but the matrices and the ring. */
static footprint count_common(const sizer *sizes, const plan_request *request, shape_choice shape,
                              uint64_t staging_bytes) {
    const graph *model = sizes->placer.model;
    footprint count = {
        .regions = {[REGION_VECTORS] = sizes->vector_bytes, [REGION_STAGING] = staging_bytes}};
    size_working_regions(sizes, request, shape, count.regions);
    count.use.weights = region_cost(&count, REGION_VECTORS);
    count.use.cache = region_cost(&count, REGION_CACHE);
    count.use.scratch = size_add(size_add(region_cost(&count, REGION_ACTIVATIONS),
                                          region_cost(&count, REGION_SHARED_SCRATCH)),
                                 region_cost(&count, REGION_THREAD_SCRATCH));
    const uint64_t entries =
        (uint64_t)model->op_count + model->matrix_count + model->vector_count +
        model->expert_count +
        (uint64_t)(sizes->experts.layers + sizes->neurons.layers) * EXPERT_LAYER_ENTRIES +
        request->sequences;
    const uint64_t page_table = state_table_bytes(request, shape.context);
    count.use.overhead = size_add(region_cost(&count, REGION_STAGING),
                                  RUNTIME_STRUCT_BYTES + entries * TABLE_ENTRY_BYTES + page_table);
    return count;
}

static footprint finish(const sizer *sizes, const plan_request *request, shape_choice shape,
                        footprint count) {
    count.use.weights = size_add(count.use.weights, count.mapped_bytes);
    count.use.weights = size_add(count.use.weights, region_cost(&count, REGION_OWNED));
    count.use.weights = size_add(count.use.weights, region_cost(&count, REGION_EXPERTS));
    count.use.stream_buffer =
        size_add(count.use.stream_buffer, region_cost(&count, REGION_TRANSIT));
    if (sizes->draft != NULL) {
        add_draft(sizes, request, shape, &count);
    }
    count.runtime_bytes = sum_of(&count.use);
    /* Experts have reader threads of their own. */
    const uint64_t readers = count.transit.slots > 0 ? 2 * READER_THREADS : READER_THREADS;
    const uint64_t stacks =
        (uint64_t)(request->threads - 1) * POOL_STACK_BYTES + readers * READER_STACK_BYTES;
    const uint64_t outside = size_add(size_add(request->held_bytes, stacks),
                                      size_mul(request->token_bytes, shape.context));
    count.use.overhead = size_add(count.use.overhead, outside);
    count.use.overhead += size_sub(request->earlier_peak, sum_of(&count.use));
    count.peak_bytes = sum_of(&count.use);
    return count;
}

/* Both regions have room to be aligned for direct reads. */
static void set_expert_regions(footprint *count, ring transit, uint64_t slot_bytes) {
    const uint64_t transit_bytes = size_mul(transit.slots, transit.slot_bytes);
    count->transit = transit;
    count->regions[REGION_EXPERTS] = slot_bytes > 0 ? size_add(slot_bytes, OS_DIRECT_ALIGNMENT) : 0;
    count->regions[REGION_TRANSIT] =
        transit_bytes > 0 ? size_add(transit_bytes, OS_DIRECT_ALIGNMENT) : 0;
}

static void add_neuron_slots(const sizer *sizes, footprint *count, uint64_t slot_bytes,
                             uint64_t read_bytes) {
    if (sizes->neurons.layers == 0) {
        return;
    }
    count->regions[REGION_NEURONS] = slot_bytes;
    count->regions[REGION_NEURON_READS] = read_bytes;
    count->use.weights = size_add(count->use.weights, region_cost(count, REGION_NEURONS));
    count->use.stream_buffer =
        size_add(count->use.stream_buffer, region_cost(count, REGION_NEURON_READS));
    count->use.overhead =
        size_add(count->use.overhead, sizes->neurons.table_bytes + NEURON_READER_BYTES);
}

static footprint count_resident_matrices(const sizer *sizes, const plan_request *request,
                                         shape_choice shape) {
    footprint count = count_common(sizes, request, shape, sizes->lookup_bytes);
    count.regions[REGION_OWNED] = sizes->owned_bytes;
    count.mapped_bytes = sizes->mapped_bytes;
    if (sizes->owned_bytes > 0) {
        /* The ring is gone before the cache and the scratch are made, so it borrows their room. */
        const uint64_t borrowed = size_add(count.use.cache, count.use.scratch);
        count.reader = ring_choose(sizes->slots, size_min(borrowed, AMPLE_RING_BYTES));
        count.use.stream_buffer = size_sub(ring_cost(count.reader), borrowed);
    }
    return count;
}

footprint footprint_resident(const sizer *sizes, const plan_request *request, shape_choice shape) {
    footprint count = count_resident_matrices(sizes, request, shape);
    count.mapped_bytes = size_add(count.mapped_bytes, sizes->experts.mapped_bytes);
    set_expert_regions(&count, transit_for_loading(&sizes->experts), sizes->experts.owned_bytes);
    const neuron_sizes *neurons = &sizes->neurons;
    count.mapped_bytes = size_add(count.mapped_bytes, neurons->mapped_bytes);
    if (neurons->owned_bytes > 0) {
        add_neuron_slots(sizes, &count, neurons->owned_bytes, neurons->best_read_bytes);
    }
    return finish(sizes, request, shape, count);
}

footprint footprint_cached(const sizer *sizes, const plan_request *request, shape_choice shape,
                           uint64_t slot_bytes) {
    footprint count = count_resident_matrices(sizes, request, shape);
    if (sizes->neurons.layers > 0) {
        add_neuron_slots(sizes, &count, slot_bytes, sizes->neurons.best_read_bytes);
    } else {
        set_expert_regions(&count, transit_choose(&sizes->experts, SIZE_HUGE), slot_bytes);
    }
    return finish(sizes, request, shape, count);
}

footprint footprint_streamed(const sizer *sizes, const plan_request *request, shape_choice shape,
                             stream_choice streams) {
    footprint count =
        count_common(sizes, request, shape, size_max(sizes->lookup_bytes, sizes->repack_bytes));
    count.regions[REGION_OWNED] = streams.owned_bytes;
    count.reader = streams.reader;
    count.use.stream_buffer = ring_cost(streams.reader);
    set_expert_regions(&count, streams.transit, 0);
    add_neuron_slots(sizes, &count, streams.neuron_bytes, streams.neuron_read_bytes);
    return finish(sizes, request, shape, count);
}

stream_choice streams_least(const sizer *sizes) {
    return (stream_choice){.reader = ring_choose(sizes->slots, 0),
                           .transit = transit_choose(&sizes->experts, 0),
                           .neuron_read_bytes = sizes->neurons.least_read_bytes};
}
