#include "weights/expert_loads.h"

#include "plan/host/pieces.h"
#include "plan/sizes.h"
#include "weights/region.h"
#include "weights/rows.h"

snug_status expert_loads_init(expert_loads *loads, ledger *book, const checkpoint *source,
                              const plan *chosen, snug_error *error) {
    loads->transit = chosen->memory.transit;
    if (loads->transit.slots == 0) {
        return SNUG_OK;
    }
    TRY(region_alloc(book, chosen, REGION_TRANSIT, &loads->memory, error));
    return fetcher_create(book, source, loads->transit.slots * EXPERT_MATRICES,
                          chosen->experts.on_demand, &loads->disk, error);
}

void expert_loads_release(expert_loads *loads) {
    fetcher_destroy(loads->disk);
    ledger_free(loads->memory);
}

void expert_loads_start(expert_loads *loads, const graph_expert *expert, uint32_t id, bool repacks,
                        uint8_t *slot) {
    const uint64_t index = loads->started++ % loads->transit.slots;
    expert_load *load = &loads->queue[index];
    uint8_t *next = slot != NULL && !repacks
                        ? slot
                        : fetch_align(loads->memory) + index * loads->transit.slot_bytes;
    for (size_t i = 0; i < EXPERT_MATRICES; i++) {
        const weight *view = &expert->matrices[i];
        fetch *matrix = &load->matrices[i];
        matrix->view = view;
        matrix->rows = (stored_rows){.count = view->rows};
        matrix->memory = next;
        matrix->capacity = piece_measure(view, 0, view->rows).slot;
        next += matrix->capacity;
        fetcher_start(loads->disk, matrix);
    }
    load->id = id;
    load->repacked = !repacks ? NULL : slot != NULL ? slot : next;
}

bool expert_load_has_arrived(const expert_load *load) {
    bool arrived = true;
    for (size_t i = 0; i < EXPERT_MATRICES; i++) {
        arrived &= fetch_is_done(&load->matrices[i]);
    }
    return arrived;
}

snug_status expert_load_finish(expert_load *load, pool *workers, expert_rows *rows,
                               snug_error *error) {
    uint8_t *next = load->repacked;
    rows->id = load->id;
    for (size_t i = 0; i < EXPERT_MATRICES; i++) {
        fetch *matrix = &load->matrices[i];
        TRY(fetch_wait(matrix, error));
        rows->matrices[i] = next != NULL ? next : matrix->rows.parts[0];
        if (next != NULL) {
            rows_repack(workers, matrix->view, &matrix->rows, NULL, 0, matrix->view->rows, next);
            next += owned_row_bytes(matrix->view, matrix->view->rows);
        }
    }
    return SNUG_OK;
}

void expert_loads_end(expert_loads *loads, uint32_t count) {
    for (; count > 0; count--, loads->released++) {
        for (size_t i = 0; i < EXPERT_MATRICES; i++) {
            loads->read_bytes += expert_loads_at(loads, 0)->matrices[i].read_bytes;
        }
    }
}
