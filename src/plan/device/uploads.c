#include "plan/device/uploads.h"

#include "base/size.h"
#include "plan/host/pieces.h"

#define STAGING_HALF_BYTES (4 * MIB)
#define RUNTIME_STRUCT_BYTES (128 * KIB)
/* Sorting a matrix's columns by group takes a few numbers for each. */
#define ORDER_BYTES_PER_COLUMN 32

op_walk op_walk_start(const offload *split, uint32_t device) {
    return (op_walk){.split = split, .device = device, .run = split->segments};
}

bool op_walk_next(op_walk *walk) {
    const offload *split = walk->split;
    const segment *const end = split->segments + split->segment_count;
    while (walk->run < end &&
           (walk->run->device != walk->device || walk->next_op >= walk->run->end_op)) {
        walk->run++;
    }
    if (walk->run == end) {
        return false;
    }
    walk->next_op = (uint32_t)size_max(walk->next_op, walk->run->first_op);
    walk->step = &split->cut.model->ops[walk->next_op++];
    op_held_tensors(&split->layers.work, &split->choice.devices[walk->device].facts, walk->step,
                    walk->held);
    for (size_t i = 0; i < WIRE_MAX_HELD; i++) {
        walk->ids[i] = walk->held[i].rows > 0 ? walk->next_id++ : NO_ID;
    }
    return true;
}

uint64_t upload_staging_bytes(const weight *view, weight_type type, uint32_t rows) {
    const type_traits *traits = type_find(type);
    uint64_t row_bytes = view->format.bytes;
    if (type != view->format.type) {
        row_bytes += (uint64_t)view->format.columns / traits->block_values * traits->block_bytes;
    }
    const uint64_t stored = view->layout != NULL ? piece_measure(view, 0, rows).slot : 0;
    return size_round_up(size_add(stored, size_mul(rows, row_bytes)), 64);
}

/* Half of the staging must take a few rows of any matrix, and a row of anything else. */
static uint64_t staging_for(const op_walk *at, int place) {
    const wire_tensor *held = &at->held[place];
    const graph *model = at->split->cut.model;
    const weight *view = op_held_matrix(model, at->step, place, 0);
    if (at->step->kind == OP_NEURONS && place < NEURON_MATRICES && held->rows > 0) {
        const type_traits *traits = type_find(held->type);
        return held->columns / traits->block_values * traits->block_bytes *
               size_min(held->rows, TURNED_OUTPUTS);
    }
    if (view == NULL) {
        return held->rows > 0 && held->role == TENSOR_WEIGHT ? held->columns * sizeof(float) : 0;
    }
    const uint32_t least = (uint32_t)size_min(WEIGHT_ROW_STEP, view->rows);
    uint64_t bytes =
        size_min(upload_staging_bytes(view, held->type, view->rows), STAGING_HALF_BYTES);
    for (uint32_t next = 1; view != NULL; next++) {
        bytes = size_max(bytes, upload_staging_bytes(view, held->type, least));
        /* Packed experts may store their scales in different types. */
        view = view->layout != NULL ? op_held_matrix(model, at->step, place, next) : NULL;
    }
    return bytes;
}

void uploads_size(offload *split) {
    const graph *model = split->cut.model;
    uint64_t half = 0;
    uint64_t sorting = 0;
    for (uint32_t device = 0; device < split->choice.count; device++) {
        for (op_walk walk = op_walk_start(split, device); op_walk_next(&walk);) {
            for (int place = 0; place < WIRE_MAX_HELD; place++) {
                half = size_max(half, staging_for(&walk, place));
            }
            if (walk.step->kind == OP_MATMUL && walk.ids[HELD_ORDER] != NO_ID) {
                sorting = size_max(sorting, walk.held[HELD_ORDER].columns);
            }
        }
    }
    split->staging_bytes = 2 * size_round_up(half, 4 * KIB);
    split->table_bytes = RUNTIME_STRUCT_BYTES + sorting * ORDER_BYTES_PER_COLUMN +
                         model->op_count * (sizeof(wire_op) + WIRE_MAX_HELD * sizeof(wire_tensor)) +
                         model->value_count * sizeof(value_id);
}
