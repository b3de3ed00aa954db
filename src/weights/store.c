#include "weights/store_parts.h"

#include "plan/sizes.h"
#include "weights/nodes.h"
#include "weights/rows.h"

#include <errno.h>
#include <math.h>
#include <stddef.h>
#include <string.h>

_Static_assert(LAYER_BUFFERS == NEURON_MATRICES && LAYER_BUFFERS == EXPERT_MATRICES,
               "a mapped layer may need a buffer for each matrix");

/* Sums the files' recorded mtimes, which change when modified files are accepted for a reload. */
static uint64_t checkpoint_version(const Checkpoint *checkpoint) {
    uint64_t version = 0;
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        version += (uint64_t)checkpoint->files[i]->modified_ns;
    }
    return version;
}

void weight_store_init(WeightStore *store, Ledger *ledger, Reader *reader, Pool *pool,
                       const Checkpoint *checkpoint) {
    *store = (WeightStore){.ledger = ledger,
                           .pool = pool,
                           .checkpoint = checkpoint,
                           .version = checkpoint_version(checkpoint),
                           .source = {ledger, reader, checkpoint, &store->use.read_bytes, NULL}};
    os_mutex_init(&store->shed_lock);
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
    for (uint32_t i = 1; i < vector->copies; i++) {
        out[i] = out[0];
    }
}

static snug_status load_vector(const WeightStore *store, const GraphVector *vector, float *out,
                               snug_error *error) {
    const Weight *weight = &vector->source;
    for (uint32_t first = 0; first < weight->rows; first += WEIGHT_ROW_STEP) {
        const uint32_t count = (uint32_t)size_min(WEIGHT_ROW_STEP, weight->rows - first);
        TRY(rows_load(store->checkpoint, store->pool, weight, NULL, first, count, store->staging,
                      error));
        for (uint64_t i = 0; i < count; i++) {
            const uint8_t *row = store->staging + i * weight->format.bytes;
            if (vector->inverse_row_norms) {
                /* PyTorch's normalize has the same lower bound on a row's length. */
                out[first + i] = (float)(1 / fmax(row_l2_norm(&weight->format, row), 1e-12));
            } else {
                unpack_vector_row(vector, row, out + (first + i) * weight->format.columns);
            }
        }
    }
    return SNUG_OK;
}

static snug_status load_vectors(WeightStore *store, snug_error *error) {
    const Graph *graph = store->graph;
    TRY(region_alloc(store->ledger, store->plan, REGION_VECTORS, &store->vector_memory, error));
    uint8_t *next = store->vector_memory;
    for (uint32_t i = 0; i < graph->vector_count; i++) {
        store->vectors[i] = (const float *)next;
        TRY(load_vector(store, &graph->vectors[i], (float *)next, error));
        next += unpacked_vector_bytes(&graph->vectors[i]);
    }
    for (uint32_t i = 0; i < graph->matrix_count; i++) {
        if (graph->matrices[i].column_groups != NULL) {
            uint32_t *order = (uint32_t *)next;
            TRY(rows_load_order(store->ledger, store->checkpoint, &graph->matrices[i],
                                store->staging, &order, error));
            store->matrices[i].column_order = order;
            next += column_order_bytes(&graph->matrices[i]);
        }
    }
    return SNUG_OK;
}

/* ---- Layers of experts or neurons ---- */

static CachedLayer layer_describe(const Graph *graph, const Op *op, RowBuffer *buffers) {
    CachedLayer layer = {.op = op, .buffers = buffers};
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

/* Frees what a new plan has no room for, and notes how much the layer will then have to load. */
static void layer_shrink(const WeightStore *store, CachedLayer *layer, bool was_shed) {
    const bool has_experts = op_experts(layer->op) != NULL;
    const SlotPlan *planned = has_experts ? &store->plan->experts : &store->plan->neurons;
    const uint32_t slots = planned->slots[layer->op - store->graph->ops];
    const bool mapped =
        !planned->on_demand && layer->ranges[0].bytes + layer->ranges[NEURON_DOWN].bytes > 0;
    FrequencyPolicy *policy = &layer->policy;
    layer->missing_bytes = 0;
    if (mapped && layer->mapped) {
        return;
    }
    if (mapped && !has_experts) {
        frequency_release(policy);
    }
    if (mapped || was_shed) {
        frequency_resize(policy, 0);
    }
    const uint32_t filled = policy->filled;
    frequency_resize(policy, slots);
    for (size_t i = 0; i < LAYER_BUFFERS; i++) {
        for (uint32_t from = slots; layer->slot_bytes[i] > 0 && from < filled; from++) {
            const uint32_t to = policy->slot_of[policy->occupants[from]];
            if (to != NO_SLOT) {
                memcpy(layer_slot(layer, i, to), layer_slot(layer, i, from), layer->slot_bytes[i]);
            }
        }
        row_buffer_evict(&layer->buffers[i], policy->filled * layer->slot_bytes[i]);
        layer->missing_bytes += (slots - policy->filled) * layer->slot_bytes[i];
    }
    layer->mapped = mapped;
}

static snug_status layer_grow(const WeightStore *store, CachedLayer *layer, snug_error *error) {
    const GraphNeurons *neurons = op_neurons(store->graph, layer->op);
    /* Mapped experts are scored too, so that the most used ones get the slots of a smaller plan. */
    if (layer->policy.scores == NULL && (neurons == NULL || !layer->mapped)) {
        const uint32_t count = neurons != NULL ? neurons_count(neurons) : layer->op->experts.count;
        if (!frequency_allocate(&layer->policy, store->ledger, count)) {
            return FAIL_MEMORY(store->ledger, "the table of weights", error);
        }
        if (neurons != NULL) {
            neurons_seed_policy(neurons, layer);
        }
    }
    for (size_t i = 0; !layer->mapped && i < LAYER_BUFFERS; i++) {
        TRY(row_buffer_grow(&layer->buffers[i], store->ledger,
                            layer->policy.capacity * layer->slot_bytes[i],
                            neurons != NULL ? REGION_NEURONS : REGION_EXPERTS, error));
    }
    return SNUG_OK;
}

static snug_status layer_load(WeightStore *store, CachedLayer *layer, snug_error *error) {
    if (!layer->mapped) {
        return op_experts(layer->op) != NULL ? experts_load(store, layer, error)
                                             : neurons_load(store, layer, error);
    }
    for (size_t i = 0; i < LAYER_BUFFERS; i++) {
        if (layer->ranges[i].bytes > 0) {
            TRY(store_map_range(store, &layer->buffers[i], layer->ranges[i], error));
        }
    }
    return SNUG_OK;
}

/* ---- Files that change or fail ---- */

static void guard_mappings(WeightStore *store) {
    store->guard = (OsFaultGuard){.mappings = store->mappings};
    for (uint32_t i = 0; i < store->buffer_count; i++) {
        const RowBuffer *buffer = &store->buffers[i];
        const uint64_t lead = (uintptr_t)buffer->data % os_page_bytes();
        store->mappings[i] = (OsMapping){0};
        if (buffer->mapped_file != NULL) {
            store->mappings[i] =
                (OsMapping){buffer->data - lead, mapped_bytes(lead, buffer->bytes)};
            store->guard.count = i + 1;
        }
    }
    if (store->guard.count > 0) {
        os_fault_guard_add(&store->guard);
    }
}

snug_status weight_store_check_files(const WeightStore *store, snug_error *error) {
    const OsMapping *faulted = atomic_load(&store->guard.faulted);
    if (faulted != NULL) {
        return file_explain_read(store->buffers[faulted - store->mappings].mapped_file, EIO, error);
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
    const uint64_t buffers = 2 * (uint64_t)graph->matrix_count + 1 + layers * LAYER_BUFFERS;
    store->buffers = ledger_alloc(ledger, buffers * sizeof *store->buffers);
    store->mappings = ledger_alloc(ledger, buffers * sizeof *store->mappings);
    store->matrices = ledger_alloc(ledger, graph->matrix_count * sizeof *store->matrices);
    store->layers = ledger_alloc(ledger, layers * sizeof *store->layers);
    store->vectors = (const float **)ledger_alloc(ledger, graph->vector_count * sizeof(float *));
    if (store->buffers == NULL || store->mappings == NULL || store->matrices == NULL ||
        store->layers == NULL || store->vectors == NULL) {
        return FAIL_MEMORY(ledger, "the table of weights", error);
    }
    store->buffer_count = 2 * graph->matrix_count + 1;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_experts(op) != NULL || op_neurons(graph, op) != NULL) {
            store->layers[store->layer_count++] =
                layer_describe(graph, op, &store->buffers[store->buffer_count]);
            store->buffer_count += LAYER_BUFFERS;
        }
    }
    return SNUG_OK;
}

/* Ends all reads, and cuts the buffers that hold nothing between ops to the `next` footprint. */
static void shrink_read_buffers(WeightStore *store, const Footprint *next) {
    os_fault_guard_remove(&store->guard);
    ring_shrink(&store->stream, next->ring);
    ring_shrink(&store->transit, next->transit);
    store->read_ahead = (ReadCursor){0};
    row_buffer_shrink(&store->scatter.buffer, next->regions[REGION_NEURON_READS]);
    if (store->staging_bytes != next->regions[REGION_STAGING]) {
        ledger_free(store->staging);
        store->staging = NULL;
        store->staging_bytes = next->regions[REGION_STAGING];
    }
}

static void unload(WeightStore *store) {
    shrink_read_buffers(store, &(Footprint){0});
    read_source_close(&store->source);
    for (uint32_t i = 0; i < store->buffer_count; i++) {
        row_buffer_shrink(&store->buffers[i], 0);
    }
    for (uint32_t i = 0; i < store->layer_count; i++) {
        frequency_release(&store->layers[i].policy);
    }
    ledger_free(store->buffers);
    ledger_free(store->mappings);
    ledger_free(store->matrices);
    ledger_free(store->layers);
    ledger_free((void *)store->vectors);
    ledger_free(store->vector_memory);
    memset((uint8_t *)store + offsetof(WeightStore, plan), 0,
           sizeof *store - offsetof(WeightStore, plan));
}

static snug_status grow_and_load(WeightStore *store, snug_error *error) {
    const Plan *plan = store->plan;
    CachedLayer *const end = store->layers + store->layer_count;
    /* All buffers are allocated before any is touched, so that huge pages can span neighbours. */
    TRY(matrices_grow(store, error));
    for (CachedLayer *layer = store->layers; layer < end; layer++) {
        TRY(layer_grow(store, layer, error));
        store->bytes_to_load += layer->missing_bytes;
    }
    TRY(matrices_load(store, error));
    TRY(ring_open(&store->transit, &store->source, plan->memory.transit, plan->experts.on_demand,
                  error));
    TRY(scatter_open(&store->scatter, &store->source, plan->memory.regions[REGION_NEURON_READS],
                     error));
    for (CachedLayer *layer = store->layers; layer < end; layer++) {
        if (layer->missing_bytes > 0) {
            TRY(layer_load(store, layer, error));
            TRY(store_report_loaded(store, layer->missing_bytes, error));
        }
    }
    for (uint32_t i = 0; pool_nodes(store->pool) > 1 && i < store->buffer_count; i++) {
        nodes_spread(store->pool, &store->buffers[i], os_pages_move);
        TRY(store_check_shed(store, error));
    }
    return SNUG_OK;
}

static snug_status resize(WeightStore *store, const Plan *plan, bool was_shed,
                          const snug_progress *progress, snug_error *error) {
    /* An expert whose read has failed has a slot but no rows. */
    if (store->graph != plan->request.graph || experts_settle(store, NULL) != SNUG_OK) {
        unload(store);
    }
    TRY(weight_store_check_files(store, error));
    const bool was_loaded = store->plan != NULL;
    store->plan = plan;
    store->graph = plan->request.graph;
    store->progress = progress;
    store->loaded_bytes = store->bytes_to_load = 0;
    shrink_read_buffers(store, &plan->memory);
    if (!was_loaded) {
        TRY(make_tables(store, error));
    }
    matrices_shrink(store, was_shed);
    for (uint32_t i = 0; i < store->layer_count; i++) {
        layer_shrink(store, &store->layers[i], was_shed);
        TRY(store_check_shed(store, error));
    }
    if (store->staging == NULL) {
        TRY(region_alloc(store->ledger, plan, REGION_STAGING, &store->staging, error));
    }
    if (!was_loaded) {
        /* Vectors load first: sorting GPTQ columns needs memory that the matrices later take. */
        TRY(load_vectors(store, error));
    }
    TRY(grow_and_load(store, error));
    guard_mappings(store);
    return SNUG_OK;
}

snug_status weight_store_resize(WeightStore *store, const Plan *plan, const snug_progress *progress,
                                snug_error *error) {
    os_mutex_lock(&store->shed_lock);
    store->resizing = true;
    const bool was_shed = atomic_exchange(&store->shed, false);
    os_mutex_unlock(&store->shed_lock);

    snug_status status = resize(store, plan, was_shed, progress, error);

    /* Under the lock, a call to shed either fails this resize or finds it finished. */
    os_mutex_lock(&store->shed_lock);
    status = status == SNUG_OK ? store_fail_if_shed(store, error) : status;
    if (status != SNUG_OK) {
        unload(store);
    }
    store->resizing = false;
    os_mutex_unlock(&store->shed_lock);
    return status;
}

void weight_store_unload(WeightStore *store) {
    if (store->plan != NULL) {
        os_mutex_lock(&store->shed_lock);
        unload(store);
        os_mutex_unlock(&store->shed_lock);
    }
}

/* ---- Shedding ---- */

void weight_store_shed(WeightStore *store) {
    os_mutex_lock(&store->shed_lock);
    atomic_store(&store->shed, true);
    for (uint32_t i = 0; !store->resizing && i < store->buffer_count; i++) {
        const RowBuffer *buffer = &store->buffers[i];
        if (buffer->mapped_file == NULL && buffer->bytes > 0) {
            os_pages_discard(buffer->data, buffer->bytes);
        }
    }
    os_mutex_unlock(&store->shed_lock);
}
