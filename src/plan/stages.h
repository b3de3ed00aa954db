/* Cuts an op list into the parts that can move to a device: each layer, then the output matrix. A
 * cut lies where a single value is alive, so only that value ever crosses. */
#ifndef SNUG_PLAN_STAGES_H
#define SNUG_PLAN_STAGES_H

#include "device/protocol.h"

#define MAX_SLOTS 64

typedef struct stage {
    uint32_t first_op, end_op;
    value_id in, out;
} stage;

typedef struct outline {
    const graph *model;
    stage *stages; /* `layers` of them, then the output matrix's; what comes before is the CPU's */
    uint32_t layers;
    uint32_t *writers; /* for each value, its op */
    /* On a device, values take turns in slots, which do not depend on the batch. */
    uint8_t *slot_of;
    graph_value slots[MAX_SLOTS];
    uint32_t slot_count;
    const attention_op *masks[WIRE_MAX_MASKS]; /* an op with each kind of mask */
    uint32_t mask_count;
} outline;

/* False past the ledger's limit. */
bool outline_make(arena *memory, const graph *model, outline *made);

/* WIRE_MAX_MASKS if the model has more kinds than that. */
uint32_t outline_mask(const outline *cut, const attention_op *attention);

/* Whether an input is a row for each token, rather than RoPE's angles, which a device works out. */
static inline bool outline_is_data(const outline *cut, value_id id) {
    return id != NO_ID && cut->model->ops[cut->writers[id]].kind != OP_ANGLES;
}

#endif
