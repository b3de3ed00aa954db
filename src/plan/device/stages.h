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
    bool has_output; /* false for a rank's share that ends before the output matrix */
    Lifetime *lifetimes;
    /* On a device, values take turns in slots, which do not depend on the batch. */
    uint8_t *slot_of;
    GraphValue slots[MAX_SLOTS];
    uint32_t slot_count;
    const Op *masks[WIRE_MAX_MASKS]; /* an op with each kind of mask */
    uint32_t mask_count;
} Outline;

/* False past the ledger's limit. */
bool outline_make(Arena *arena, const Graph *graph, Outline *cut);

/* WIRE_MAX_MASKS if the model has more kinds than that. */
uint32_t outline_mask(const Outline *cut, const Op *op);

static inline const Op *outline_writer(const Outline *cut, ValueId id) {
    return &cut->graph->ops[cut->lifetimes[id].writer];
}

/* A device works out RoPE's angles and a route within the ops that use them. */
static inline bool outline_folds(const Outline *cut, const Op *op) {
    const Op *origin = op->kind == OP_KEEP_OUTPUTS ? outline_writer(cut, op->in[0]) : op;
    return op_traits(origin->kind)->fused_on_device;
}

/* What an op reads on a device, or NO_ID. In place of a route, that is the router's scores. */
static inline ValueId outline_input(const Outline *cut, const Op *op, size_t which) {
    const ValueId id = op->in[which];
    if (id == NO_ID || !outline_folds(cut, outline_writer(cut, id))) {
        return id;
    }
    return op_experts(op) != NULL ? outline_writer(cut, id)->in[0] : NO_ID;
}

/* Whether the op is one that no device runs, because it has no lowering to ggml. */
static inline bool outline_lacks_lowering(const Outline *cut, const Op *op) {
    return op_traits(op->kind)->ggml_tensors == 0 && !outline_folds(cut, op);
}

/* A route goes wherever its experts go. */
static inline bool op_is_for_experts(const Op *op) {
    return op->kind == OP_ROUTE || op->kind == OP_EXPERTS;
}

#endif
