/* Brings resident weights into memory. */
#include "weights/weights.h"

#include "base/progress.h"
#include "plan/host/neurons.h"
#include "plan/sizes.h"
#include "weights/region.h"
#include "weights/rows.h"

#include <math.h>

typedef struct Loader {
    Weights *weights;
    const snug_progress *progress;
    uint64_t done_bytes, total_bytes;
    snug_error *error;
} Loader;

static snug_status advance(Loader *loader, uint64_t bytes) {
    loader->done_bytes += bytes;
    return progress_report(loader->progress, "loading", loader->done_bytes, loader->total_bytes,
                           loader->error);
}

static float inverse_norm(const RowFormat *format, const uint8_t *row) {
    /* The floor is that of PyTorch's normalize. */
    return (float)(1 / fmax(row_length(format, row), 1e-12));
}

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

static snug_status load_vector(const Weights *weights, const GraphVector *vector, float *out,
                               snug_error *error) {
    const Weight *weight = &vector->source;
    for (uint32_t first = 0; first < weight->rows; first += WEIGHT_ROW_STEP) {
        const uint32_t count = (uint32_t)size_min(WEIGHT_ROW_STEP, weight->rows - first);
        TRY(rows_read(weights->checkpoint, weight, first, count, weights->staging, error));
        for (uint64_t i = 0; i < count; i++) {
            const uint8_t *row = weights->staging + i * weight->format.bytes;
            if (vector->inverse_row_norms) {
                out[first + i] = inverse_norm(&weight->format, row);
            } else {
                unpack_vector_row(vector, row, out + (first + i) * weight->format.columns);
            }
        }
    }
    return SNUG_OK;
}

static snug_status load_column_order(const Weights *weights, uint32_t id, uint32_t *order,
                                     snug_error *error) {
    const Weight *weight = &weights->graph->matrices[id];
    const Tensor *groups = weight->column_groups;
    TRY(file_read(weights->checkpoint->files[groups->file], groups->offset, weights->staging,
                  groups->bytes, error));
    bool reordered;
    TRY(weight_order_columns(weights->ledger, weight, weights->staging, order, &reordered, error));
    weights->matrices[id].column_order = reordered ? order : NULL;
    return SNUG_OK;
}

static snug_status load_small_weights(Weights *weights, snug_error *error) {
    const Graph *graph = weights->graph;
    uint8_t *next = weights->vector_memory;
    for (uint32_t i = 0; i < graph->vector_count; i++) {
        weights->vectors[i] = (const float *)next;
        TRY(load_vector(weights, &graph->vectors[i], (float *)next, error));
        next += held_vector_bytes(&graph->vectors[i]);
    }
    for (uint32_t i = 0; i < graph->matrix_count; i++) {
        if (graph->matrices[i].column_groups != NULL) {
            TRY(load_column_order(weights, i, (uint32_t *)next, error));
            next += column_order_bytes(&graph->matrices[i]);
        }
    }
    return SNUG_OK;
}

static snug_status map_matrix(Loader *loader, uint32_t id) {
    Weights *weights = loader->weights;
    const Extent stored = plain_extent(&weights->graph->matrices[id]);
    TRY(mappings_add(&weights->mapped, weights->checkpoint->files[stored.file], stored.offset,
                     stored.run_bytes, &weights->matrices[id].rows, loader->error));
    return advance(loader, stored.run_bytes);
}

static snug_status keep_arrived_piece(Loader *loader) {
    Weights *weights = loader->weights;
    Piece arrived;
    StoredRows stored;
    TRY(streamer_wait(weights->streamer, &arrived, &stored, loader->error));
    const Weight *weight = &weights->graph->matrices[arrived.matrix];
    const PlacedMatrix *place = &weights->matrices[arrived.matrix];
    uint8_t *rows = weights->owned + (place->rows - weights->owned);
    const Placement *planned = &weights->plan->placements[arrived.matrix];
    if (planned->by_columns) {
        cpu_hold_by_columns(weights->pool, &weight->format, stored.parts[0], arrived.first,
                            arrived.count, planned->resident_rows, rows);
    } else {
        rows_repack(weights->pool, weight, &stored, place->column_order, arrived.first,
                    arrived.count, rows + arrived.first * weight->format.bytes);
    }
    streamer_release(weights->streamer);
    return advance(loader, arrived.count * weight->format.bytes);
}

static snug_status request_owned_rows(Loader *loader, uint32_t id) {
    const Placement *placement = &loader->weights->plan->placements[id];
    for (uint32_t first = 0; first < placement->resident_rows; first += placement->piece_rows) {
        if (!streamer_has_room(loader->weights->streamer)) {
            TRY(keep_arrived_piece(loader));
        }
        const uint32_t count =
            (uint32_t)size_min(placement->piece_rows, placement->resident_rows - first);
        streamer_request(loader->weights->streamer, (Piece){(MatrixId)id, first, count});
    }
    return SNUG_OK;
}

static snug_status load_matrices(Loader *loader) {
    Weights *weights = loader->weights;
    const Graph *graph = weights->graph;
    const Placement *placements = weights->plan->placements;
    uint64_t owned_bytes = 0;
    for (uint32_t i = 0; i < graph->matrix_count; i++) {
        if (placements[i].mapped) {
            TRY(map_matrix(loader, i));
        } else if (placements[i].resident_rows > 0) {
            weights->matrices[i].rows = weights->owned + owned_bytes;
            owned_bytes += owned_row_bytes(&graph->matrices[i], placements[i].resident_rows);
            TRY(request_owned_rows(loader, i));
        }
    }
    while (weights->streamer != NULL && streamer_pending(weights->streamer) > 0) {
        TRY(keep_arrived_piece(loader));
    }
    return SNUG_OK;
}

static uint64_t expert_layer_bytes(const Graph *graph, const Op *op) {
    uint64_t bytes = 0;
    for (size_t i = 0; op->kind == OP_EXPERTS && i < EXPERT_MATRICES; i++) {
        const Weight *weight = &graph->experts[op->experts.first].matrices[i];
        bytes += weight->rows * weight->format.bytes * op->experts.count;
    }
    return bytes;
}

static snug_status load_experts(Loader *loader) {
    Weights *weights = loader->weights;
    const Graph *graph = weights->graph;
    if (weights->plan->experts.count == 0) {
        return SNUG_OK;
    }
    TRY(expert_cache_create(weights->ledger, weights->checkpoint, weights->plan, weights->pool,
                            &weights->experts, loader->error));
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op->kind == OP_EXPERTS && !weights->plan->experts.on_demand) {
            TRY(expert_cache_load(weights->experts, op, &weights->mapped, loader->error));
            TRY(advance(loader, expert_layer_bytes(graph, op)));
        }
    }
    return SNUG_OK;
}

static uint64_t neuron_layer_bytes(const Plan *plan, uint32_t index) {
    const Graph *graph = plan->request.graph;
    const Op *op = &graph->ops[index];
    return op->kind == OP_NEURONS
               ? plan->neurons.slots[index] * neuron_slot_bytes(neurons_of(graph, op))
               : 0;
}

static snug_status load_neurons(Loader *loader) {
    Weights *weights = loader->weights;
    const Graph *graph = weights->graph;
    if (weights->plan->neurons.layers == 0) {
        return SNUG_OK;
    }
    TRY(neuron_store_create(weights->ledger, weights->checkpoint, weights->plan, &weights->neurons,
                            loader->error));
    for (uint32_t i = 0; i < graph->op_count; i++) {
        if (graph->ops[i].kind == OP_NEURONS) {
            TRY(neuron_store_load(weights->neurons, &graph->ops[i], &weights->mapped,
                                  loader->error));
            TRY(advance(loader, neuron_layer_bytes(weights->plan, i)));
        }
    }
    return SNUG_OK;
}

static uint64_t bytes_to_load(const Plan *plan) {
    const Graph *graph = plan->request.graph;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < graph->matrix_count; i++) {
        bytes += plan->placements[i].resident_rows * graph->matrices[i].format.bytes;
    }
    for (uint32_t i = 0; !plan->experts.on_demand && i < graph->op_count; i++) {
        bytes += expert_layer_bytes(graph, &graph->ops[i]);
    }
    for (uint32_t i = 0; i < graph->op_count; i++) {
        bytes += neuron_layer_bytes(plan, i);
    }
    return bytes;
}

static snug_status allocate(Weights *weights, snug_error *error) {
    const Graph *graph = weights->graph;
    Ledger *ledger = weights->ledger;
    weights->matrices = ledger_alloc(ledger, graph->matrix_count * sizeof *weights->matrices);
    weights->vectors = ledger_alloc(ledger, graph->vector_count * sizeof *weights->vectors);
    if (weights->matrices == NULL || weights->vectors == NULL ||
        !mappings_init(&weights->mapped, ledger,
                       graph->matrix_count + weights->plan->experts.layers * EXPERT_MATRICES +
                           weights->plan->neurons.layers * NEURON_MATRICES)) {
        return FAIL_MEMORY(ledger, "the table of weights", error);
    }
    TRY(region_alloc(ledger, weights->plan, REGION_VECTORS, &weights->vector_memory, error));
    return region_alloc(ledger, weights->plan, REGION_STAGING, &weights->staging, error);
}

snug_status weights_load(Weights *weights, Ledger *ledger, const Checkpoint *checkpoint,
                         const Plan *plan, Pool *pool, const snug_progress *progress,
                         snug_error *error) {
    const Graph *graph = plan->request.graph;
    *weights = (Weights){.ledger = ledger,
                         .checkpoint = checkpoint,
                         .version = weights_version(checkpoint),
                         .graph = graph,
                         .plan = plan,
                         .pool = pool};
    TRY(weights_check_files(weights, error));
    TRY(allocate(weights, error));
    /* First, so that sorting columns can borrow the room of the matrices and the ring. */
    TRY(load_small_weights(weights, error));
    TRY(region_alloc(ledger, plan, REGION_OWNED, &weights->owned, error));
    const bool streams = plan_streams_matrices(plan);
    if (plan->memory.reader.slots > 0) {
        TRY(streamer_create(ledger, checkpoint, graph, plan->memory.reader, streams,
                            &weights->streamer, error));
    }
    Loader loader = {.weights = weights,
                     .progress = progress,
                     .total_bytes = bytes_to_load(plan),
                     .error = error};
    TRY(load_matrices(&loader));
    if (!streams) {
        streamer_destroy(weights->streamer);
        weights->streamer = NULL;
    }
    TRY(load_experts(&loader));
    TRY(load_neurons(&loader));
    mappings_guard(&weights->mapped);
    return SNUG_OK;
}

void weights_release(Weights *weights) {
    streamer_destroy(weights->streamer);
    expert_cache_destroy(weights->experts);
    neuron_store_destroy(weights->neurons);
    mappings_release(&weights->mapped);
    ledger_free(weights->matrices);
    ledger_free((void *)weights->vectors);
    ledger_free(weights->vector_memory);
    ledger_free(weights->staging);
    ledger_free(weights->owned);
}
