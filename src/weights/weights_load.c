/* Brings resident weights into memory. */
#include "weights/weights.h"

#include "base/progress.h"
#include "plan/host/neurons.h"
#include "plan/sizes.h"
#include "weights/region.h"
#include "weights/rows.h"

#include <math.h>

typedef struct loader {
    weights *loaded;
    const snug_progress *progress;
    uint64_t done_bytes, total_bytes;
    snug_error *error;
} loader;

static snug_status advance(loader *state, uint64_t bytes) {
    state->done_bytes += bytes;
    return progress_report(state->progress, "loading", state->done_bytes, state->total_bytes,
                           state->error);
}

static float inverse_norm(const row_format *format, const uint8_t *row) {
    /* The floor is that of PyTorch's normalize. */
    return (float)(1 / fmax(row_length(format, row), 1e-12));
}

static void unpack_vector_row(const graph_vector *vector, const uint8_t *row, float *out) {
    const row_format *format = &vector->source.format;
    row_unpack(format, row, out);
    for (uint32_t i = 0; vector->plus_one && i < format->columns; i++) {
        out[i] += 1;
    }
    for (uint32_t i = 0; vector->negative_exp && i < format->columns; i++) {
        out[i] = -expf(out[i]);
    }
}

static snug_status load_vector(const weights *loaded, const graph_vector *vector, float *out,
                               snug_error *error) {
    const weight *view = &vector->source;
    for (uint32_t first = 0; first < view->rows; first += WEIGHT_ROW_STEP) {
        const uint32_t count = (uint32_t)size_min(WEIGHT_ROW_STEP, view->rows - first);
        TRY(rows_read(loaded->source, view, first, count, loaded->staging, error));
        for (uint64_t i = 0; i < count; i++) {
            const uint8_t *row = loaded->staging + i * view->format.bytes;
            if (vector->inverse_row_norms) {
                out[first + i] = inverse_norm(&view->format, row);
            } else {
                unpack_vector_row(vector, row, out + (first + i) * view->format.columns);
            }
        }
    }
    return SNUG_OK;
}

static snug_status load_column_order(const weights *loaded, uint32_t id, uint32_t *order,
                                     snug_error *error) {
    const weight *view = &loaded->model->matrices[id];
    const tensor *groups = view->column_groups;
    TRY(file_read(loaded->source->files[groups->file], groups->offset, loaded->staging,
                  groups->bytes, error));
    bool reordered;
    TRY(weight_order_columns(loaded->book, view, loaded->staging, order, &reordered, error));
    loaded->matrices[id].column_order = reordered ? order : NULL;
    return SNUG_OK;
}

static snug_status load_small_weights(weights *loaded, snug_error *error) {
    const graph *model = loaded->model;
    uint8_t *next = loaded->vector_memory;
    for (uint32_t i = 0; i < model->vector_count; i++) {
        loaded->vectors[i] = (const float *)next;
        TRY(load_vector(loaded, &model->vectors[i], (float *)next, error));
        next += held_vector_bytes(&model->vectors[i]);
    }
    for (uint32_t i = 0; i < model->matrix_count; i++) {
        if (model->matrices[i].column_groups != NULL) {
            TRY(load_column_order(loaded, i, (uint32_t *)next, error));
            next += column_order_bytes(&model->matrices[i]);
        }
    }
    return SNUG_OK;
}

static snug_status map_matrix(loader *state, uint32_t id) {
    weights *loaded = state->loaded;
    const extent stored = plain_extent(&loaded->model->matrices[id]);
    TRY(mappings_add(&loaded->mapped, loaded->source->files[stored.file], stored.offset,
                     stored.run_bytes, &loaded->matrices[id].rows, state->error));
    return advance(state, stored.run_bytes);
}

static snug_status keep_arrived_piece(loader *state) {
    weights *loaded = state->loaded;
    piece arrived;
    stored_rows stored;
    TRY(streamer_wait(loaded->reader, &arrived, &stored, state->error));
    const weight *view = &loaded->model->matrices[arrived.matrix];
    const placed_matrix *place = &loaded->matrices[arrived.matrix];
    uint8_t *rows = loaded->owned + (place->rows - loaded->owned);
    const home *planned = &loaded->chosen->homes[arrived.matrix];
    if (planned->by_columns) {
        cpu_hold_by_columns(loaded->workers, &view->format, stored.parts[0], arrived.first,
                            arrived.count, planned->resident_rows, rows);
    } else {
        rows_repack(loaded->workers, view, &stored, place->column_order, arrived.first,
                    arrived.count, rows + arrived.first * view->format.bytes);
    }
    streamer_release(loaded->reader);
    return advance(state, arrived.count * view->format.bytes);
}

static snug_status request_owned_rows(loader *state, uint32_t id) {
    const home *place = &state->loaded->chosen->homes[id];
    for (uint32_t first = 0; first < place->resident_rows; first += place->piece_rows) {
        if (!streamer_has_room(state->loaded->reader)) {
            TRY(keep_arrived_piece(state));
        }
        const uint32_t count = (uint32_t)size_min(place->piece_rows, place->resident_rows - first);
        streamer_request(state->loaded->reader, (piece){(matrix_id)id, first, count});
    }
    return SNUG_OK;
}

static snug_status load_matrices(loader *state) {
    weights *loaded = state->loaded;
    const graph *model = loaded->model;
    const home *homes = loaded->chosen->homes;
    uint64_t owned_bytes = 0;
    for (uint32_t i = 0; i < model->matrix_count; i++) {
        if (homes[i].mapped) {
            TRY(map_matrix(state, i));
        } else if (homes[i].resident_rows > 0) {
            loaded->matrices[i].rows = loaded->owned + owned_bytes;
            owned_bytes += owned_row_bytes(&model->matrices[i], homes[i].resident_rows);
            TRY(request_owned_rows(state, i));
        }
    }
    while (loaded->reader != NULL && streamer_pending(loaded->reader) > 0) {
        TRY(keep_arrived_piece(state));
    }
    return SNUG_OK;
}

static uint64_t expert_layer_bytes(const graph *model, const op *step) {
    uint64_t bytes = 0;
    for (size_t i = 0; step->kind == OP_EXPERTS && i < EXPERT_MATRICES; i++) {
        const weight *view = &model->experts[step->experts.first].matrices[i];
        bytes += view->rows * view->format.bytes * step->experts.count;
    }
    return bytes;
}

static snug_status load_experts(loader *state) {
    weights *loaded = state->loaded;
    const graph *model = loaded->model;
    if (loaded->chosen->experts.count == 0) {
        return SNUG_OK;
    }
    TRY(expert_cache_create(loaded->book, loaded->source, loaded->chosen, loaded->workers,
                            &loaded->experts, state->error));
    for (const op *step = model->ops; step < model->ops + model->op_count; step++) {
        if (step->kind == OP_EXPERTS && !loaded->chosen->experts.on_demand) {
            TRY(expert_cache_load(loaded->experts, step, &loaded->mapped, state->error));
            TRY(advance(state, expert_layer_bytes(model, step)));
        }
    }
    return SNUG_OK;
}

static uint64_t neuron_layer_bytes(const plan *chosen, uint32_t index) {
    const graph *model = chosen->request.model;
    const op *step = &model->ops[index];
    return step->kind == OP_NEURONS
               ? chosen->neurons.slots[index] * neuron_slot_bytes(neurons_of(model, step))
               : 0;
}

static snug_status load_neurons(loader *state) {
    weights *loaded = state->loaded;
    const graph *model = loaded->model;
    if (loaded->chosen->neurons.layers == 0) {
        return SNUG_OK;
    }
    TRY(neuron_store_create(loaded->book, loaded->source, loaded->chosen, &loaded->neurons,
                            state->error));
    for (uint32_t i = 0; i < model->op_count; i++) {
        if (model->ops[i].kind == OP_NEURONS) {
            TRY(neuron_store_load(loaded->neurons, &model->ops[i], &loaded->mapped, state->error));
            TRY(advance(state, neuron_layer_bytes(loaded->chosen, i)));
        }
    }
    return SNUG_OK;
}

static uint64_t bytes_to_load(const plan *chosen) {
    const graph *model = chosen->request.model;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < model->matrix_count; i++) {
        bytes += chosen->homes[i].resident_rows * model->matrices[i].format.bytes;
    }
    for (uint32_t i = 0; !chosen->experts.on_demand && i < model->op_count; i++) {
        bytes += expert_layer_bytes(model, &model->ops[i]);
    }
    for (uint32_t i = 0; i < model->op_count; i++) {
        bytes += neuron_layer_bytes(chosen, i);
    }
    return bytes;
}

static snug_status allocate(weights *loaded, snug_error *error) {
    const graph *model = loaded->model;
    ledger *book = loaded->book;
    loaded->matrices = ledger_alloc(book, model->matrix_count * sizeof *loaded->matrices);
    loaded->vectors = ledger_alloc(book, model->vector_count * sizeof *loaded->vectors);
    if (loaded->matrices == NULL || loaded->vectors == NULL ||
        !mappings_init(&loaded->mapped, book,
                       model->matrix_count + loaded->chosen->experts.layers * EXPERT_MATRICES +
                           loaded->chosen->neurons.layers * NEURON_MATRICES)) {
        return FAIL_MEMORY(book, "the table of weights", error);
    }
    TRY(region_alloc(book, loaded->chosen, REGION_VECTORS, &loaded->vector_memory, error));
    return region_alloc(book, loaded->chosen, REGION_STAGING, &loaded->staging, error);
}

snug_status weights_load(weights *loaded, ledger *book, const checkpoint *source,
                         const plan *chosen, pool *workers, const snug_progress *progress,
                         snug_error *error) {
    const graph *model = chosen->request.model;
    *loaded = (weights){.book = book,
                        .source = source,
                        .version = weights_version(source),
                        .model = model,
                        .chosen = chosen,
                        .workers = workers};
    TRY(weights_check_files(loaded, error));
    TRY(allocate(loaded, error));
    /* First, so that sorting columns can borrow the room of the matrices and the ring. */
    TRY(load_small_weights(loaded, error));
    TRY(region_alloc(book, chosen, REGION_OWNED, &loaded->owned, error));
    const bool streams = plan_streams_matrices(chosen);
    if (chosen->memory.reader.slots > 0) {
        TRY(streamer_create(book, source, model, chosen->memory.reader, streams, &loaded->reader,
                            error));
    }
    loader state = {.loaded = loaded,
                    .progress = progress,
                    .total_bytes = bytes_to_load(chosen),
                    .error = error};
    TRY(load_matrices(&state));
    if (!streams) {
        streamer_destroy(loaded->reader);
        loaded->reader = NULL;
    }
    TRY(load_experts(&state));
    TRY(load_neurons(&state));
    mappings_guard(&loaded->mapped);
    return SNUG_OK;
}

void weights_release(weights *loaded) {
    streamer_destroy(loaded->reader);
    expert_cache_destroy(loaded->experts);
    neuron_store_destroy(loaded->neurons);
    mappings_release(&loaded->mapped);
    ledger_free(loaded->matrices);
    ledger_free((void *)loaded->vectors);
    ledger_free(loaded->vector_memory);
    ledger_free(loaded->staging);
    ledger_free(loaded->owned);
}
