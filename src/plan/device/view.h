/* Cuts an op list into the parts that can move to a device: each layer, then the output matrix. A
 * cut lies where a single value is alive, besides any that serve many layers. */
#ifndef SNUG_PLAN_DEVICE_VIEW_H
#define SNUG_PLAN_DEVICE_VIEW_H

#include "backend/cpu/cpu.h"
#include "backend/device/protocol.h"

#define MAX_SLOTS 64

typedef struct LayerOps {
    uint32_t first_op, end_op;
    bool has_experts;
    const Op *neurons; /* its OP_NEURONS, or NULL */
    bool tied; /* to the stage before, since it or a later one borrows an earlier one's cache */
} LayerOps;

typedef struct DeviceView {
    const Graph *graph;
    LayerOps
        *layer_ops; /* `layers` of them, then the output matrix's; what comes before is the CPU's */
    uint32_t layers;
    bool has_output; /* false for a rank's share that ends before the output matrix */
    Lifetime *lifetimes;
    /* On a device, values take turns in slots, which do not depend on the batch. */
    uint8_t *slot_of;
    GraphValue slots[MAX_SLOTS];
    uint32_t slot_count;
    const Op *masks[WIRE_MAX_MASKS]; /* an op with each kind of mask */
    uint32_t mask_count;
} DeviceView;

/* False past the ledger's limit. */
bool view_make(Arena *arena, const Graph *graph, DeviceView *view);

/* WIRE_MAX_MASKS if the model has more kinds than that. */
uint32_t view_mask(const DeviceView *view, const Op *op);

static inline const Op *view_writer(const DeviceView *view, ValueId id) {
    return &view->graph->ops[view->lifetimes[id].writer];
}

/* A device works out RoPE's angles and a route within the ops that use them. */
static inline bool view_is_fused(const DeviceView *view, const Op *op) {
    const Op *origin = op->kind == OP_KEEP_OUTPUTS ? view_writer(view, op->in[0]) : op;
    return op_traits(origin->kind)->fused_on_device;
}

/* What an op reads on a device, or NO_ID. In place of a route, that is the router's scores. */
static inline ValueId view_input(const DeviceView *view, const Op *op, size_t which) {
    const ValueId id = op->in[which];
    if (id == NO_ID || !view_is_fused(view, view_writer(view, id))) {
        return id;
    }
    return op_experts(op) != NULL ? view_writer(view, id)->in[0] : NO_ID;
}

/* Whether the op is one that no device runs, because it has no lowering to ggml. */
static inline bool view_lacks_lowering(const DeviceView *view, const Op *op) {
    return op_traits(op->kind)->ggml_tensors == 0 && !view_is_fused(view, op);
}

/* A route goes wherever its experts go. */
static inline bool op_is_for_experts(const Op *op) {
    return op->kind == OP_ROUTE || op->kind == OP_EXPERTS;
}

/* A model at one context and batch. */
typedef struct Workload {
    const DeviceView *cut;
    uint32_t context, batch, output_rows, sequences, snapshots;
    CacheTypes cache;
    bool symmetric;       /* see recode_is_symmetric */
    uint32_t *hot_counts; /* for each layer of neurons, how many are on its device */
} Workload;

static inline uint32_t workload_hot_count(const Workload *workload, const Op *op) {
    return workload->hot_counts[op->layer];
}

/* Of one sequence, for an attention op. */
uint32_t device_cache_cells(const Workload *workload, const AttentionOp *attention);

/* Fills the places of wire_op's `held`. An unused one has no rows. */
void op_held_tensors(const Workload *workload, const DeviceFacts *device, const Op *op,
                     WireTensor held[WIRE_MAX_HELD]);

/* The vector that fills a place, or NO_ID. */
VectorId op_held_vector(const DeviceView *view, const Op *op, int which);

/* The matrices that fill a place, one above the other; NULL past the last. */
const Weight *op_held_matrix(const Graph *graph, const Op *op, int which, uint32_t index);

#endif
