/* Cuts an op list into the parts that can move to a device: each layer, then the output matrix. A
 * cut lies where a single value is alive, besides any that serve many layers. */
#ifndef SNUG_PLAN_DEVICE_STAGES_H
#define SNUG_PLAN_DEVICE_STAGES_H

#include "backend/device/protocol.h"

#define MAX_SLOTS 64

typedef struct Stage {
    uint32_t first_op, end_op;
    bool has_experts;
    const Op *neurons; /* its OP_NEURONS, or NULL */
    bool tied; /* to the stage before, since it or a later one borrows an earlier one's cache */
} Stage;

typedef struct Outline {
    const Graph *graph;
    Stage *stages; /* `layers` of them, then the output matrix's; what comes before is the CPU's */
    uint32_t layers;
    uint32_t *writers;  /* for each value, its op */
    uint32_t *last_use; /* and the last op that reads it; past the end for the logits */
    /* On a device, values take turns in slots, which do not depend on the batch. */
    uint8_t *slot_of;
    GraphValue slots[MAX_SLOTS];
    uint32_t slot_count;
    const Op *masks[WIRE_MAX_MASKS]; /* an op with each kind of mask */
    uint32_t mask_count;
} Outline;

/* False past the ledger's limit. */
bool outline_make(Arena *arena, const Graph *graph, Outline *made);

/* WIRE_MAX_MASKS if the model has more kinds than that. */
uint32_t outline_mask(const Outline *cut, const Op *op);

/* The op that stores what an attention op reads: itself, unless it borrows. */
const Op *outline_keeper(const Outline *cut, const Op *op);

static inline const Op *outline_writer(const Outline *cut, ValueId id) {
    return &cut->graph->ops[cut->writers[id]];
}

/* A device works out RoPE's angles and a route within the ops that use them. */
static inline bool outline_folds(const Outline *cut, const Op *op) {
    const Op *origin = op->kind == OP_KEEP_OUTPUTS ? outline_writer(cut, op->in[0]) : op;
    return origin->kind == OP_ANGLES || op->kind == OP_ROUTE;
}

/* What an op reads on a device, or NO_ID. In place of a route, that is the router's scores. */
static inline ValueId outline_input(const Outline *cut, const Op *op, size_t which) {
    const ValueId id = op->in[which];
    if (id == NO_ID || !outline_folds(cut, outline_writer(cut, id))) {
        return id;
    }
    return op->kind == OP_EXPERTS ? outline_writer(cut, id)->in[0] : NO_ID;
}

/* A route goes wherever its experts go. */
static inline bool op_is_for_experts(const Op *op) {
    return op->kind == OP_ROUTE || op->kind == OP_EXPERTS;
}

static inline uint32_t outline_experts_used(const Outline *cut, const Op *op) {
    return op->kind == OP_EXPERTS ? cut->graph->values[op->in[1]].width / 2 : 0;
}

#endif
