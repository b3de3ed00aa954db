#include "plan/device/uploads.h"

#include "base/size.h"
#include "plan/host/pieces.h"

#define STAGING_HALF_BYTES (4 * MIB)
#define RUNTIME_STRUCT_BYTES (128 * KIB)
/* Sorting a matrix's columns by group takes a few numbers for each. */
#define ORDER_BYTES_PER_COLUMN 32

OpWalk op_walk_start(const Offload *offload, uint32_t device) {
    return (OpWalk){.offload = offload, .device = device, .run = offload->segments};
}

bool op_walk_next(OpWalk *walk) {
    const Offload *offload = walk->offload;
    const Segment *const end = offload->segments + offload->segment_count;
    while (walk->run < end &&
           (walk->run->device != walk->device || walk->next_op >= walk->run->end_op)) {
        walk->run++;
    }
    if (walk->run == end) {
        return false;
    }
    walk->next_op = (uint32_t)size_max(walk->next_op, walk->run->first_op);
    walk->op = &offload->cut.graph->ops[walk->next_op++];
    op_held_tensors(&offload->layers.workload, &offload->choice.devices[walk->device].facts,
                    walk->op, walk->held);
    for (size_t i = 0; i < WIRE_MAX_HELD; i++) {
        walk->ids[i] = walk->held[i].rows > 0 ? walk->next_id++ : NO_ID;
    }
    return true;
}

uint64_t upload_staging_bytes(const Weight *weight, WeightType type, uint32_t rows) {
    const TypeTraits *traits = type_find(type);
    uint64_t row_bytes = weight->format.bytes;
    if (type != weight->format.type) {
        row_bytes += (uint64_t)weight->format.columns / traits->block_values * traits->block_bytes;
    }
    const uint64_t stored = weight->layout != NULL ? piece_measure(weight, 0, rows).slot : 0;
    return size_round_up(size_add(stored, size_mul(rows, row_bytes)), 64);
}

/* Half of the staging must take a few rows of any matrix, and a row of anything else. */
static uint64_t staging_for(const OpWalk *at, int place) {
    const WireTensor *held = &at->held[place];
    const Graph *graph = at->offload->cut.graph;
    const Weight *weight = op_held_matrix(graph, at->op, place, 0);
    if (op_neurons(graph, at->op) != NULL && place < NEURON_MATRICES && held->rows > 0) {
        const TypeTraits *traits = type_find(held->type);
        return held->columns / traits->block_values * traits->block_bytes *
               size_min(held->rows, TURNED_OUTPUTS);
    }
    if (weight == NULL) {
        return held->rows > 0 && held->role == TENSOR_WEIGHT ? held->columns * sizeof(float) : 0;
    }
    const uint32_t least = (uint32_t)size_min(WEIGHT_ROW_STEP, weight->rows);
    uint64_t bytes =
        size_min(upload_staging_bytes(weight, held->type, weight->rows), STAGING_HALF_BYTES);
    for (uint32_t next = 1; weight != NULL; next++) {
        bytes = size_max(bytes, upload_staging_bytes(weight, held->type, least));
        /* Packed experts may store their scales in different types. */
        weight = weight->layout != NULL ? op_held_matrix(graph, at->op, place, next) : NULL;
    }
    return bytes;
}

void uploads_size(Offload *offload) {
    const Graph *graph = offload->cut.graph;
    uint64_t half = 0;
    uint64_t sorting = 0;
    for (uint32_t device = 0; device < offload->choice.count; device++) {
        for (OpWalk walk = op_walk_start(offload, device); op_walk_next(&walk);) {
            for (int place = 0; place < WIRE_MAX_HELD; place++) {
                half = size_max(half, staging_for(&walk, place));
            }
            if (op_matrix(walk.op) != NO_ID && walk.ids[HELD_ORDER] != NO_ID) {
                sorting = size_max(sorting, walk.held[HELD_ORDER].columns);
            }
        }
    }
    offload->staging_bytes = 2 * size_round_up(half, 4 * KIB);
    offload->table_bytes = RUNTIME_STRUCT_BYTES + sorting * ORDER_BYTES_PER_COLUMN +
                           graph->op_count * (sizeof(WireOp) + WIRE_MAX_HELD * sizeof(WireTensor)) +
                           graph->value_count * sizeof(ValueId);
}
