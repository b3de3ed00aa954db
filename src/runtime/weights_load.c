/* Brings resident weights into memory. */
#include "runtime/weights.h"

#include "base/progress.h"
#include "plan/sizes.h"
#include "runtime/region.h"
#include "runtime/rows.h"

#include <math.h>

#define UNPACKED_AT_ONCE 256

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
    double squares = 0;
    for (uint32_t first = 0; first < format->columns; first += UNPACKED_AT_ONCE) {
        float values[UNPACKED_AT_ONCE];
        const uint32_t count = (uint32_t)size_min(UNPACKED_AT_ONCE, format->columns - first);
        type_find(format->type)->unpack(format, row, first, count, values);
        for (uint32_t i = 0; i < count; i++) {
            squares += (double)values[i] * values[i];
        }
    }
    /* The floor is that of PyTorch's normalize. */
    return (float)(1 / fmax(sqrt(squares), 1e-12));
}

static snug_status load_vector(const weights *loaded, const graph_vector *vector, float *out,
                               snug_error *error) {
    const weight *view = &vector->source;
    for (uint32_t first = 0; first < view->rows; first += WEIGHT_ROW_STEP) {
        const uint32_t count = (uint32_t)size_min(WEIGHT_ROW_STEP, view->rows - first);
        TRY(rows_read(loaded->source, view, first, count, loaded->staging, error));
        for (uint32_t i = 0; vector->inverse_row_norms && i < count; i++) {
            out[first + i] = inverse_norm(&view->format, loaded->staging + i * view->format.bytes);
        }
    }
    if (!vector->inverse_row_norms) {
        row_unpack(&view->format, loaded->staging, out);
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

/* Each matrix is a mapping of its own, so the kernel cannot map neighbouring pages unplanned. */
static snug_status map_matrix(loader *state, uint32_t id) {
    weights *loaded = state->loaded;
    const weight *view = &loaded->model->matrices[id];
    const file *source = loaded->source->files[view->parts[0]->file];
    const uint64_t lead = view->parts[0]->offset % os_page_bytes();
    const uint64_t bytes = mapped_matrix_bytes(view);
    if (!ledger_charge(loaded->book, bytes)) {
        return FAIL_MEMORY(loaded->book, view->name, state->error);
    }
    uint8_t *pages = os_pages_map(source->descriptor, view->parts[0]->offset - lead, bytes);
    if (pages == NULL) {
        ledger_refund(loaded->book, bytes);
        return FAIL(state->error, SNUG_FAILED,
                    "cannot map %s into memory. Copy it to a local disk, or raise ulimit -v",
                    source->path);
    }
    loaded->mappings[id] = (os_mapping){pages, bytes};
    loaded->matrices[id].rows = pages + lead;
    const int code = os_pages_load(pages, bytes);
    return code != 0 ? file_explain_read(source, code, state->error)
                     : advance(state, view->rows * view->format.bytes);
}

static snug_status keep_arrived_piece(loader *state) {
    weights *loaded = state->loaded;
    piece arrived;
    stored_rows stored;
    TRY(streamer_wait(loaded->reader, &arrived, &stored, state->error));
    const weight *view = &loaded->model->matrices[arrived.matrix];
    const placed_matrix *place = &loaded->matrices[arrived.matrix];
    uint8_t *rows = loaded->owned + (place->rows - loaded->owned);
    rows_repack(loaded->workers, view, &stored, place->column_order, arrived.first, arrived.count,
                rows + arrived.first * view->format.bytes);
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
    for (uint32_t i = 0; i < model->matrix_count; i++) {
        state->total_bytes += homes[i].resident_rows * model->matrices[i].format.bytes;
    }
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

static snug_status allocate(weights *loaded, snug_error *error) {
    const graph *model = loaded->model;
    ledger *book = loaded->book;
    loaded->matrices = ledger_alloc(book, model->matrix_count * sizeof *loaded->matrices);
    loaded->mappings = ledger_alloc(book, model->matrix_count * sizeof *loaded->mappings);
    loaded->vectors = ledger_alloc(book, model->vector_count * sizeof *loaded->vectors);
    if (loaded->matrices == NULL || loaded->mappings == NULL || loaded->vectors == NULL) {
        return FAIL_MEMORY(book, "the table of weights", error);
    }
    TRY(region_alloc(book, loaded->chosen, REGION_VECTORS, &loaded->vector_memory, error));
    return region_alloc(book, loaded->chosen, REGION_STAGING, &loaded->staging, error);
}

snug_status weights_load(weights *loaded, ledger *book, const checkpoint *source,
                         const plan *chosen, pool *workers, const snug_progress *progress,
                         snug_error *error) {
    const graph *model = chosen->request.model;
    *loaded = (weights){
        .book = book, .source = source, .model = model, .chosen = chosen, .workers = workers};
    TRY(weights_check_files(loaded, error));
    TRY(allocate(loaded, error));
    /* First, so that sorting columns can borrow the room of the matrices and the ring. */
    TRY(load_small_weights(loaded, error));
    TRY(region_alloc(book, chosen, REGION_OWNED, &loaded->owned, error));
    const bool streams = chosen->streamed_bytes_per_token > 0;
    if (chosen->memory.reader.slots > 0) {
        TRY(streamer_create(book, source, model, chosen->memory.reader, streams, &loaded->reader,
                            error));
    }
    loader state = {.loaded = loaded, .progress = progress, .error = error};
    TRY(load_matrices(&state));
    if (!streams) {
        streamer_destroy(loaded->reader);
        loaded->reader = NULL;
        loaded->guard.mappings = loaded->mappings;
        loaded->guard.count = model->matrix_count;
        os_fault_guard_add(&loaded->guard);
    }
    return SNUG_OK;
}

void weights_release(weights *loaded) {
    os_fault_guard_remove(&loaded->guard);
    streamer_destroy(loaded->reader);
    for (uint32_t i = 0; loaded->mappings != NULL && i < loaded->model->matrix_count; i++) {
        if (loaded->mappings[i].pages != NULL) {
            os_pages_free(loaded->mappings[i].pages, loaded->mappings[i].bytes);
            ledger_refund(loaded->book, loaded->mappings[i].bytes);
        }
    }
    ledger_free(loaded->matrices);
    ledger_free(loaded->mappings);
    ledger_free((void *)loaded->vectors);
    ledger_free(loaded->vector_memory);
    ledger_free(loaded->staging);
    ledger_free(loaded->owned);
}
