/* Places a graph's values in one activation arena, so that values alive together never overlap. */
#include "plan/host/footprint.h"

#include <string.h>

typedef struct ArenaWalk {
    const Sizer *sizer;
    uint32_t batch, output_rows;
    uint32_t alive_count;
} ArenaWalk;

static uint64_t value_bytes(const ArenaWalk *walk, ValueId id) {
    const GraphValue *shape = &walk->sizer->graph->values[id];
    const uint64_t rows = shape->outputs_only ? walk->output_rows : walk->batch;
    return size_round_up(rows * shape->width * sizeof(float), 64);
}

static bool may_overwrite_input(const Sizer *sizer, uint32_t index) {
    const Op *op = &sizer->graph->ops[index];
    const GraphValue *values = sizer->graph->values;
    return op_traits(op->kind)->in_place && sizer->lifetimes[op->in[0]].last_use == index &&
           op->in[1] != op->in[0] && values[op->in[0]].width == values[op->out].width;
}

static void put_in_first_gap(ArenaWalk *walk, ValueId id) {
    ValueId *alive = walk->sizer->alive;
    uint64_t *offsets = walk->sizer->offsets;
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

/* Drops the values that are dead after op `index` from the list of live ones. If the op ran
 * `in_place`, its result replaces its input in that list. */
static void forget_dead_values(ArenaWalk *walk, uint32_t index, bool in_place) {
    const Op *op = &walk->sizer->graph->ops[index];
    ValueId *alive = walk->sizer->alive;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < walk->alive_count; i++) {
        const ValueId id = in_place && alive[i] == op->in[0] ? op->out : alive[i];
        if (walk->sizer->lifetimes[id].last_use > index) {
            alive[kept++] = id;
        }
    }
    walk->alive_count = kept;
}

uint64_t activations_place(const Sizer *sizer, uint32_t batch, uint32_t output_rows) {
    ArenaWalk walk = {sizer, batch, output_rows, 0};
    uint64_t arena_bytes = 0;
    for (uint32_t i = 0; i < sizer->graph->op_count; i++) {
        const Op *op = &sizer->graph->ops[i];
        const bool in_place = may_overwrite_input(sizer, i);
        if (in_place) {
            sizer->offsets[op->out] = sizer->offsets[op->in[0]];
        } else if (sizer->lifetimes[op->out].writer == i) { /* else `out` has a place already */
            put_in_first_gap(&walk, op->out);
        }
        arena_bytes = size_max(arena_bytes, sizer->offsets[op->out] + value_bytes(&walk, op->out));
        forget_dead_values(&walk, i, in_place);
    }
    return arena_bytes;
}
