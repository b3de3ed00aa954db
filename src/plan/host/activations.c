#include "plan/host/activations.h"

#include "base/size.h"

#include <string.h>

typedef struct DevicePlacement {
    const ActivationPlacer *placer;
    uint32_t batch, output_rows;
    uint32_t alive_count;
} DevicePlacement;

bool activation_placer_init(ActivationPlacer *placer, Ledger *ledger, const Graph *graph) {
    const uint64_t count = graph->value_count;
    *placer = (ActivationPlacer){graph, ledger_alloc(ledger, count * sizeof *placer->last_use),
                                 ledger_alloc(ledger, count * sizeof *placer->alive),
                                 ledger_alloc(ledger, count * sizeof *placer->offsets)};
    if (placer->last_use == NULL || placer->alive == NULL || placer->offsets == NULL) {
        return false;
    }
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        placer->last_use[op->out] = i;
        for (size_t k = 0; k < OP_MAX_INPUTS; k++) {
            if (op->in[k] != NO_ID) {
                placer->last_use[op->in[k]] = i;
            }
        }
    }
    return true;
}

void activation_placer_release(ActivationPlacer *placer) {
    ledger_free(placer->last_use);
    ledger_free(placer->alive);
    ledger_free(placer->offsets);
}

static uint64_t value_bytes(const DevicePlacement *placement, ValueId id) {
    const GraphValue *shape = &placement->placer->graph->values[id];
    const uint64_t rows = shape->outputs_only ? placement->output_rows : placement->batch;
    return size_round_up(rows * shape->width * sizeof(float), 64);
}

static bool may_overwrite_input(const DevicePlacement *placement, uint32_t index) {
    const Graph *graph = placement->placer->graph;
    const Op *op = &graph->ops[index];
    const bool row_by_row = op->kind == OP_NORM || op->kind == OP_ROPE || op->kind == OP_ACTIVATE ||
                            op->kind == OP_ADD || op->kind == OP_SCALE;
    return row_by_row && placement->placer->last_use[op->in[0]] == index &&
           op->in[1] != op->in[0] && graph->values[op->in[0]].width == graph->values[op->out].width;
}

static void take_over(DevicePlacement *placement, ValueId input, ValueId output) {
    const ActivationPlacer *placer = placement->placer;
    placer->offsets[output] = placer->offsets[input];
    for (uint32_t i = 0; i < placement->alive_count; i++) {
        if (placer->alive[i] == input) {
            placer->alive[i] = output;
        }
    }
}

static void put_in_first_gap(DevicePlacement *placement, ValueId id) {
    const ActivationPlacer *placer = placement->placer;
    const uint64_t bytes = value_bytes(placement, id);
    uint64_t offset = 0;
    uint32_t at = 0;
    for (; at < placement->alive_count && placer->offsets[placer->alive[at]] < offset + bytes;
         at++) {
        offset = placer->offsets[placer->alive[at]] + value_bytes(placement, placer->alive[at]);
    }
    memmove(&placer->alive[at + 1], &placer->alive[at],
            (placement->alive_count++ - at) * sizeof *placer->alive);
    placer->alive[at] = id;
    placer->offsets[id] = offset;
}

static void forget_dead_values(DevicePlacement *placement, uint32_t index) {
    const ActivationPlacer *placer = placement->placer;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < placement->alive_count; i++) {
        if (placer->last_use[placer->alive[i]] > index) {
            placer->alive[kept++] = placer->alive[i];
        }
    }
    placement->alive_count = kept;
}

uint64_t activations_place(const ActivationPlacer *placer, uint32_t batch, uint32_t output_rows) {
    DevicePlacement placement = {placer, batch, output_rows, 0};
    uint64_t arena_bytes = 0;
    for (uint32_t i = 0; i < placer->graph->op_count; i++) {
        const Op *op = &placer->graph->ops[i];
        if (may_overwrite_input(&placement, i)) {
            take_over(&placement, op->in[0], op->out);
        } else if (op->in[2] != op->out) { /* else it adds to a device's result */
            put_in_first_gap(&placement, op->out);
        }
        arena_bytes =
            size_max(arena_bytes, placer->offsets[op->out] + value_bytes(&placement, op->out));
        forget_dead_values(&placement, i);
    }
    return arena_bytes;
}
