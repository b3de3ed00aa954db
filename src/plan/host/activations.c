#include "plan/host/activations.h"

#include "base/size.h"

#include <string.h>

/* One walk through the ops, at one batch size. */
typedef struct ArenaWalk {
    ActivationPlacer placer;
    uint32_t batch, output_rows;
    uint32_t alive_count;
} ArenaWalk;

bool activation_placer_init(ActivationPlacer *placer, Ledger *ledger, const Graph *graph) {
    const uint64_t count = graph->value_count;
    *placer = (ActivationPlacer){graph, ledger_alloc(ledger, count * sizeof *placer->lifetimes),
                                 ledger_alloc(ledger, count * sizeof *placer->alive),
                                 ledger_alloc(ledger, count * sizeof *placer->offsets)};
    if (placer->lifetimes == NULL || placer->alive == NULL || placer->offsets == NULL) {
        return false;
    }
    graph_find_lifetimes(graph, placer->lifetimes);
    return true;
}

void activation_placer_release(ActivationPlacer *placer) {
    ledger_free(placer->lifetimes);
    ledger_free(placer->alive);
    ledger_free(placer->offsets);
}

static uint64_t value_bytes(const ArenaWalk *walk, ValueId id) {
    const GraphValue *shape = &walk->placer.graph->values[id];
    const uint64_t rows = shape->outputs_only ? walk->output_rows : walk->batch;
    return size_round_up(rows * shape->width * sizeof(float), 64);
}

static bool may_overwrite_input(const ActivationPlacer *placer, uint32_t index) {
    const Op *op = &placer->graph->ops[index];
    const GraphValue *values = placer->graph->values;
    return op_traits(op->kind)->in_place && placer->lifetimes[op->in[0]].last_use == index &&
           op->in[1] != op->in[0] && values[op->in[0]].width == values[op->out].width;
}

static void overwrite_input(const ArenaWalk *walk, const Op *op) {
    walk->placer.offsets[op->out] = walk->placer.offsets[op->in[0]];
    for (uint32_t i = 0; i < walk->alive_count; i++) {
        if (walk->placer.alive[i] == op->in[0]) {
            walk->placer.alive[i] = op->out;
        }
    }
}

static void put_in_first_gap(ArenaWalk *walk, ValueId id) {
    ValueId *alive = walk->placer.alive;
    uint64_t *offsets = walk->placer.offsets;
    const uint64_t bytes = value_bytes(walk, id);
    uint64_t offset = 0;
    uint32_t at = 0;
    for (; at < walk->alive_count && offsets[alive[at]] < offset + bytes; at++) {
        offset = offsets[alive[at]] + value_bytes(walk, alive[at]);
    }
    memmove(&alive[at + 1], &alive[at], (walk->alive_count++ - at) * sizeof *alive);
    alive[at] = id;
    offsets[id] = offset;
}

static void forget_dead_values(ArenaWalk *walk, uint32_t index) {
    ValueId *alive = walk->placer.alive;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < walk->alive_count; i++) {
        if (walk->placer.lifetimes[alive[i]].last_use > index) {
            alive[kept++] = alive[i];
        }
    }
    walk->alive_count = kept;
}

uint64_t activations_place(const ActivationPlacer *placer, uint32_t batch, uint32_t output_rows) {
    ArenaWalk walk = {*placer, batch, output_rows, 0};
    uint64_t arena_bytes = 0;
    for (uint32_t i = 0; i < placer->graph->op_count; i++) {
        const Op *op = &placer->graph->ops[i];
        if (may_overwrite_input(placer, i)) {
            overwrite_input(&walk, op);
        } else if (placer->lifetimes[op->out].writer == i) { /* else `out` has a place already */
            put_in_first_gap(&walk, op->out);
        }
        arena_bytes = size_max(arena_bytes, placer->offsets[op->out] + value_bytes(&walk, op->out));
        forget_dead_values(&walk, i);
    }
    return arena_bytes;
}
