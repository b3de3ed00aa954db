/* Loads, resizes and unloads a weight store. */
#include "weights/store_parts.h"

#include "plan/sizes.h"
#include "weights/rows.h"

#include <errno.h>
#include <math.h>
#include <string.h>

_Static_assert(LAYER_BUFFERS == NEURON_MATRICES && LAYER_BUFFERS == EXPERT_MATRICES,
               "a mapped layer may need a buffer for each matrix");

void weight_store_init(WeightStore *store, Ledger *ledger, Reader *reader, Pool *pool,
                       const Checkpoint *checkpoint) {
    *store = (WeightStore){.ledger = ledger,
                           .reader = reader,
                           .pool = pool,
                           .checkpoint = checkpoint,
                           .version = checkpoint_version(checkpoint),
                           .source = {.checkpoint = checkpoint},
                           .stream = {reader, &store->source, &store->use.read_bytes},
                           .transit = {reader, &store->source, &store->use.read_bytes}};
    store->experts = store->neurons = store;
}

/* ---- Norms, biases and column orders ---- */

static void unpack_vector_row(const GraphVector *vector, const uint8_t *row, float *out) {
    const RowFormat *format = &vector->source.format;
    row_unpack(format, row, out);
    for (uint32_t i = 0; vector->plus_one && i < format->columns; i++) {
        out[i] += 1;
    }
    for (uint32_t i = 0; vector->negative_exp && i < format->columns; i++) {
        out[i] = -expf(out[i]);
    }
}

static snug_status load_vector(const WeightStore *store, const GraphVector *vector, float *out,
                               snug_error *error) {
    const Weight *weight = &vector->source;
    for (uint32_t first = 0; first < weight->rows; first += WEIGHT_ROW_STEP) {
        const uint32_t count = (uint32_t)size_min(WEIGHT_ROW_STEP, weight->rows - first);
        TRY(rows_read(store->checkpoint, weight, first, count, store->staging, error));
        for (uint64_t i = 0; i < count; i++) {
            const uint8_t *row = store->staging + i * weight->format.bytes;
            if (vector->inverse_row_norms) {
                /* PyTorch's normalize has the same lower bound on a row's length. */
                out[first + i] = (float)(1 / fmax(row_length(&weight->format, row), 1e-12));
            } else {
                unpack_vector_row(vector, row, out + (first + i) * weight->format.columns);
            }
        }
    }
    return SNUG_OK;
}

static snug_status load_column_order(const WeightStore *store, uint32_t id, uint32_t *order,
                                     snug_error *error) {
    const Weight *weight = &store->graph->matrices[id];
    const Tensor *groups = weight->column_groups;
    TRY(file_read(store->checkpoint->files[groups->file], groups->offset, store->staging,
                  groups->bytes, error));
    bool reordered;
    TRY(weight_order_columns(store->ledger, weight, store->staging, order, &reordered, error));
    store->matrices[id].column_order = reordered ? order : NULL;
    return SNUG_OK;
}

static snug_status load_vectors(WeightStore *store, snug_error *error) {
    const Graph *graph = store->graph;
    TRY(region_alloc(store->ledger, store->plan, REGION_VECTORS, &store->vector_memory, error));
    uint8_t *next = store->vector_memory;
    for (uint32_t i = 0; i < graph->vector_count; i++) {
        store->vectors[i] = (const float *)next;
        TRY(load_vector(store, &graph->vectors[i], (float *)next, error));
        next += held_vector_bytes(&graph->vectors[i]);
    }
    for (uint32_t i = 0; i < graph->matrix_count; i++) {
        if (graph->matrices[i].column_groups != NULL) {
            TRY(load_column_order(store, i, (uint32_t *)next, error));
            next += column_order_bytes(&graph->matrices[i]);
        }
    }
    return SNUG_OK;
}

/* ---- Layers of experts or neurons ---- */

static CachedLayer layer_describe(const Graph *graph, const Op *op) {
    CachedLayer layer = {.op = op};
    if (op_experts(op) != NULL) {
        const ExpertLayerSize size = expert_layer_measure(graph, &op->experts);
        layer.slot_bytes[0] = size.slot_bytes;
        layer.repacks = size.repacks;
        layer.repack_offset = size.transit_bytes - size.slot_bytes;
        memcpy(layer.ranges, size.ranges, size.range_count * sizeof *size.ranges);
        return layer;
    }
    for (size_t i = 0; i < NEURON_MATRICES; i++) {
        const Weight *weight = &op_neurons(graph, op)->matrices[i];
        layer.slot_bytes[i] = weight->format.bytes;
        /* A layer that shares its neurons with a device is never mapped. */
        if (weight->rows > 0 && op->neurons.on_device == 0) {
            layer.ranges[i] = plain_file_range(weight);
        }
    }
    return layer;
}

static bool layer_is_on_demand(const Plan *plan, const CachedLayer *layer) {
    return op_experts(layer->op) != NULL ? plan->experts.on_demand : plan->neurons.on_demand;
}

static bool layer_will_be_mapped(const Plan *plan, const CachedLayer *layer) {
    const uint64_t bytes = layer->ranges[0].bytes + layer->ranges[LAYER_BUFFERS - 1].bytes;
    return bytes > 0 && !layer_is_on_demand(plan, layer);
}

static uint32_t layer_planned_slots(const Plan *plan, const CachedLayer *layer) {
    const uint32_t *slots =
        op_experts(layer->op) != NULL ? plan->experts.slots : plan->neurons.slots;
    return slots[layer->op - plan->request.graph->ops];
}

/* The bytes that a resize has yet to read for the layer. The slots of experts that are read on
 * demand start empty, whereas neurons start with the hottest by the model's statistics. */
static uint64_t layer_bytes_to_load(const Plan *plan, const CachedLayer *layer) {
    if (layer->mapped || (op_experts(layer->op) != NULL && plan->experts.on_demand)) {
        return 0;
    }
    return (layer_planned_slots(plan, layer) - layer->policy.filled) *
           (layer->slot_bytes[0] + layer->slot_bytes[1] + layer->slot_bytes[2]);
}

static void layer_unload(CachedLayer *layer, Ledger *ledger) {
    for (size_t i = 0; i < LAYER_BUFFERS; i++) {
        row_buffer_shrink(&layer->buffers[i], ledger, 0);
    }
    frequency_release(&layer->policy);
    layer->mapped = false;
}

static void layer_shrink(const WeightStore *store, CachedLayer *layer) {
    if (layer->mapped != layer_will_be_mapped(store->plan, layer)) {
        layer_unload(layer, store->ledger);
    }
    FrequencyPolicy *policy = &layer->policy;
    const uint32_t slots = layer_planned_slots(store->plan, layer);
    const uint32_t filled = policy->filled;
    frequency_shrink(policy, slots);
    for (size_t i = 0; !layer->mapped && i < LAYER_BUFFERS; i++) {
        for (uint32_t from = slots; layer->slot_bytes[i] > 0 && from < filled; from++) {
            const uint32_t to = policy->slot_of[policy->occupants[from]];
            if (to != NO_SLOT) {
                memcpy(layer_slot(layer, i, to), layer_slot(layer, i, from), layer->slot_bytes[i]);
            }
        }
        row_buffer_shrink(&layer->buffers[i], store->ledger, slots * layer->slot_bytes[i]);
    }
}

static snug_status layer_grow(const WeightStore *store, CachedLayer *layer, snug_error *error) {
    if (layer_will_be_mapped(store->plan, layer)) {
        return SNUG_OK;
    }
    const bool has_experts = op_experts(layer->op) != NULL;
    if (layer->policy.scores == NULL) {
        const uint32_t count = has_experts ? layer->op->experts.count
                                           : neurons_count(op_neurons(store->graph, layer->op));
        if (!frequency_init(&layer->policy, store->ledger, count)) {
            return FAIL_MEMORY(store->ledger, "the table of weights", error);
        }
        if (!has_experts) {
            neurons_seed_policy(store, layer);
        }
    }
    layer->policy.capacity = layer_planned_slots(store->plan, layer);
    for (size_t i = 0; i < LAYER_BUFFERS; i++) {
        TRY(row_buffer_grow(&layer->buffers[i], store->ledger,
                            layer->policy.capacity * layer->slot_bytes[i],
                            has_experts ? REGION_EXPERTS : REGION_NEURONS, error));
    }
    return SNUG_OK;
}

static snug_status layer_load(WeightStore *store, CachedLayer *layer, snug_error *error) {
    if (!layer_will_be_mapped(store->plan, layer)) {
        return op_experts(layer->op) != NULL ? experts_load(store, layer, error)
                                             : neurons_load(store, layer, error);
    }
    layer->mapped = true;
    for (size_t i = 0; i < LAYER_BUFFERS; i++) {
        const FileRange *range = &layer->ranges[i];
        if (range->bytes > 0) {
            TRY(row_buffer_map(&layer->buffers[i], store->ledger,
                               store->checkpoint->files[range->file], range->offset, range->bytes,
                               error));
        }
    }
    return SNUG_OK;
}

/* ---- Files that change or fail ---- */

static uint32_t buffer_count(const WeightStore *store) {
    return store->graph->matrix_count + store->layer_count * LAYER_BUFFERS;
}

/* The buffers of the matrices come first, and then those of the layers. */
static const RowBuffer *buffer_at(const WeightStore *store, size_t index) {
    if (index < store->graph->matrix_count) {
        return &store->matrices[index].buffer;
    }
    index -= store->graph->matrix_count;
    return &store->layers[index / LAYER_BUFFERS].buffers[index % LAYER_BUFFERS];
}

static void guard_mappings(WeightStore *store) {
    bool any_mapped = false;
    for (uint32_t i = 0; i < buffer_count(store); i++) {
        const RowBuffer *buffer = buffer_at(store, i);
        store->mappings[i] = (OsMapping){0};
        if (buffer->mapped_file != NULL) {
            const uint64_t lead = (uintptr_t)buffer->data % os_page_bytes();
            store->mappings[i] =
                (OsMapping){buffer->data - lead, mapped_bytes(lead, buffer->bytes)};
            any_mapped = true;
        }
    }
    if (any_mapped) {
        store->guard = (OsFaultGuard){.mappings = store->mappings, .count = buffer_count(store)};
        os_fault_guard_add(&store->guard);
    }
}

uint64_t checkpoint_version(const Checkpoint *checkpoint) {
    uint64_t version = 0;
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        version += (uint64_t)checkpoint->files[i]->modified_ns;
    }
    return version;
}

snug_status weight_store_check_files(const WeightStore *store, snug_error *error) {
    const OsMapping *faulted = atomic_load(&store->guard.faulted);
    if (faulted != NULL) {
        const RowBuffer *buffer = buffer_at(store, (size_t)(faulted - store->mappings));
        return file_explain_read(buffer->mapped_file, EIO, error);
    }
    for (uint32_t i = 0; i < store->checkpoint->file_count; i++) {
        TRY(file_check_unchanged(store->checkpoint->files[i], error));
    }
    return store->version == checkpoint_version(store->checkpoint)
               ? SNUG_OK
               : FAIL(error, SNUG_FAILED, "%s was changed while in use. Reload this session too",
                      store->checkpoint->path);
}

/* ---- Resizing ---- */

static snug_status make_tables(WeightStore *store, snug_error *error) {
    const Graph *graph = store->graph;
    Ledger *ledger = store->ledger;
    const uint64_t layers = store->plan->experts.layers + store->plan->neurons.layers;
    store->matrices = ledger_alloc(ledger, graph->matrix_count * sizeof *store->matrices);
    store->vectors = (const float **)ledger_alloc(ledger, graph->vector_count * sizeof(float *));
    store->layers = ledger_alloc(ledger, layers * sizeof *store->layers);
    store->mappings =
        ledger_alloc(ledger, (graph->matrix_count + layers * LAYER_BUFFERS) * sizeof(OsMapping));
    if (store->matrices == NULL || store->vectors == NULL || store->layers == NULL ||
        store->mappings == NULL) {
        return FAIL_MEMORY(ledger, "the table of weights", error);
    }
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_experts(op) != NULL || op_neurons(graph, op) != NULL) {
            store->layers[store->layer_count++] = layer_describe(graph, op);
        }
    }
    return SNUG_OK;
}

/* Ends all reads, and frees the buffers that hold nothing between passes. */
static void release_read_buffers(WeightStore *store) {
    os_fault_guard_remove(&store->guard);
    ring_close(&store->stream, store->ledger);
    ring_close(&store->transit, store->ledger);
    store->read_ahead = (ReadCursor){0};
    memset(store->expert_flags, 0, sizeof store->expert_flags);
    row_buffer_shrink(&store->scatter_buffer, store->ledger, 0);
    ledger_free(store->scatter);
    ledger_free(store->staging);
    store->scatter = NULL;
    store->staging = NULL;
    read_source_close_direct(&store->source);
}

void weight_store_unload(WeightStore *store) {
    release_read_buffers(store);
    for (uint32_t i = 0; store->matrices != NULL && i < store->graph->matrix_count; i++) {
        row_buffer_shrink(&store->matrices[i].buffer, store->ledger, 0);
    }
    for (; store->layer_count > 0; store->layer_count--) {
        layer_unload(&store->layers[store->layer_count - 1], store->ledger);
    }
    ledger_free(store->matrices);
    ledger_free((void *)store->vectors);
    ledger_free(store->vector_memory);
    ledger_free(store->layers);
    ledger_free(store->mappings);
    store->matrices = NULL;
    store->vectors = NULL;
    store->vector_memory = NULL;
    store->layers = NULL;
    store->mappings = NULL;
    store->guard = (OsFaultGuard){0};
    store->plan = NULL;
}

static snug_status grow_and_load(WeightStore *store, LoadProgress *progress, snug_error *error) {
    const Plan *plan = store->plan;
    CachedLayer *const end = store->layers + store->layer_count;
    /* All buffers are allocated before any is touched, so that huge pages can span neighbours. */
    TRY(matrices_grow(store, progress, error));
    for (CachedLayer *layer = store->layers; layer < end; layer++) {
        TRY(layer_grow(store, layer, error));
        progress->total_bytes += layer_bytes_to_load(plan, layer);
    }
    TRY(matrices_load(store, progress, error));
    TRY(ring_open(&store->transit, store->ledger, plan->memory.transit, plan->experts.on_demand,
                  error));
    TRY(neurons_open_scatter(store, error));
    for (CachedLayer *layer = store->layers; layer < end; layer++) {
        const uint64_t bytes = layer_bytes_to_load(plan, layer);
        if (bytes > 0) {
            TRY(layer_load(store, layer, error));
            TRY(load_progress_add(progress, bytes, error));
        }
    }
    return SNUG_OK;
}

static snug_status resize(WeightStore *store, const Plan *plan, LoadProgress *progress,
                          snug_error *error) {
    /* An expert that is still in transit has a slot but no rows, as after a failed pass. */
    if (store->graph != plan->request.graph || ring_pending(&store->transit) > 0) {
        weight_store_unload(store);
    }
    TRY(weight_store_check_files(store, error));
    const bool was_loaded = store->plan != NULL;
    store->plan = plan;
    store->graph = plan->request.graph;
    release_read_buffers(store);
    if (!was_loaded) {
        TRY(make_tables(store, error));
    }
    matrices_shrink(store);
    for (uint32_t i = 0; i < store->layer_count; i++) {
        layer_shrink(store, &store->layers[i]);
    }
    TRY(region_alloc(store->ledger, plan, REGION_STAGING, &store->staging, error));
    if (!was_loaded) {
        /* Vectors come first, because sorting columns borrows the room of the matrices. */
        TRY(load_vectors(store, error));
    }
    TRY(grow_and_load(store, progress, error));
    guard_mappings(store);
    return SNUG_OK;
}

snug_status weight_store_resize(WeightStore *store, const Plan *plan, const snug_progress *progress,
                                snug_error *error) {
    const snug_status status = resize(store, plan, &(LoadProgress){.callback = progress}, error);
    if (status != SNUG_OK) {
        weight_store_unload(store);
    }
    return status;
}
