#include "weights/expert_loads.h"

#include "plan/host/pieces.h"
#include "plan/sizes.h"
#include "weights/region.h"
#include "weights/rows.h"

snug_status expert_loads_init(ExpertLoads *loads, Ledger *ledger, const Checkpoint *checkpoint,
                              const Plan *plan, snug_error *error) {
    loads->transit = plan->memory.transit;
    if (loads->transit.slots == 0) {
        return SNUG_OK;
    }
    TRY(region_alloc(ledger, plan, REGION_TRANSIT, &loads->memory, error));
    return fetcher_create(ledger, checkpoint, loads->transit.slots * EXPERT_MATRICES,
                          plan->experts.on_demand, &loads->disk, error);
}

void expert_loads_release(ExpertLoads *loads) {
    fetcher_destroy(loads->disk);
    ledger_free(loads->memory);
}

void expert_loads_start(ExpertLoads *loads, const GraphExpert *expert, uint32_t id, bool repacks,
                        uint8_t *slot) {
    const uint64_t index = loads->started++ % loads->transit.slots;
    ExpertLoad *load = &loads->queue[index];
    uint8_t *next = slot != NULL && !repacks
                        ? slot
                        : fetch_align(loads->memory) + index * loads->transit.slot_bytes;
    for (size_t i = 0; i < EXPERT_MATRICES; i++) {
        const Weight *weight = &expert->matrices[i];
        Fetch *matrix = &load->matrices[i];
        matrix->weight = weight;
        matrix->rows = (StoredRows){.count = weight->rows};
        matrix->memory = next;
        matrix->capacity = piece_measure(weight, 0, weight->rows).slot;
        next += matrix->capacity;
        fetcher_start(loads->disk, matrix);
    }
    load->id = id;
    load->repacked = !repacks ? NULL : slot != NULL ? slot : next;
}

bool expert_load_has_arrived(const ExpertLoad *load) {
    bool arrived = true;
    for (size_t i = 0; i < EXPERT_MATRICES; i++) {
        arrived &= fetch_is_done(&load->matrices[i]);
    }
    return arrived;
}

snug_status expert_load_finish(ExpertLoad *load, Pool *pool, ExpertRows *rows, snug_error *error) {
    uint8_t *next = load->repacked;
    rows->id = load->id;
    for (size_t i = 0; i < EXPERT_MATRICES; i++) {
        Fetch *matrix = &load->matrices[i];
        TRY(fetch_wait(matrix, error));
        rows->matrices[i] = next != NULL ? next : matrix->rows.parts[0];
        if (next != NULL) {
            rows_repack(pool, matrix->weight, &matrix->rows, NULL, 0, matrix->weight->rows, next);
            next += repacked_matrix_bytes(matrix->weight);
        }
    }
    return SNUG_OK;
}

void expert_loads_end(ExpertLoads *loads, uint32_t count) {
    for (; count > 0; count--, loads->released++) {
        for (size_t i = 0; i < EXPERT_MATRICES; i++) {
            loads->read_bytes += expert_loads_at(loads, 0)->matrices[i].read_bytes;
        }
    }
}
