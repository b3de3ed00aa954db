/* A graph as devices see it: the layers that can move to a device, the ops that a device fuses into
 * others, the slots that values take in its scratch, and the tensors that each op holds there. */
#ifndef SNUG_PLAN_DEVICE_VIEW_H
#define SNUG_PLAN_DEVICE_VIEW_H

#include "backend/cpu/cpu.h"
#include "backend/device/protocol.h"

#define MAX_SLOTS 64

typedef struct LayerOps {
    uint32_t first_op, end_op;
    bool has_experts;
    const Op *neurons; /* the layer's OP_NEURONS, or NULL */
    bool tied;         /* the layer must go with the one before, to share a KV cache */
} LayerOps;

typedef struct DeviceView {
    const Graph *graph;
    /* Each layer's ops, then the output matrix's. Ops before the first layer stay on the CPU. */
    LayerOps *layer_ops;
    uint32_t layers;
    bool has_output; /* false for a rank's share that ends before the output matrix */
    Lifetime *lifetimes;
    /* For each value, the index of the entry of `slots` that holds it in a device's scratch. */
    uint8_t *slot_of;
    GraphValue slots[MAX_SLOTS];
    uint32_t slot_count;
    const Op *masks[WIRE_MAX_MASKS]; /* one attention op for each distinct mask */
    uint32_t mask_count;
} DeviceView;

/* Fills `view` for the graph. Returns false if the arena runs out of memory. */
bool view_make(Arena *arena, const Graph *graph, DeviceView *view);

/* Returns the index of an attention op's mask, or WIRE_MAX_MASKS if there are too many. */
uint32_t view_mask(const DeviceView *view, const Op *op);

static inline const Op *view_writer(const DeviceView *view, ValueId id) {
    return &view->graph->ops[view->lifetimes[id].writer];
}

/* Whether a device computes the op inside the ops that read it: RoPE's angles, expert routing. */
static inline bool view_is_fused(const DeviceView *view, const Op *op) {
    const Op *origin = op->kind == OP_KEEP_OUTPUTS ? view_writer(view, op->in[0]) : op;
    return op_traits(origin->kind)->fused_on_device;
}

/* Returns the value that a device reads for `op->in[which]`. If view_is_fused holds for its writer,
 * that is NO_ID, except that experts read the router's scores in place of the chosen experts. */
static inline ValueId view_input(const DeviceView *view, const Op *op, size_t which) {
    const ValueId id = op->in[which];
    if (id == NO_ID || !view_is_fused(view, view_writer(view, id))) {
        return id;
    }
    return op_experts(op) != NULL ? view_writer(view, id)->in[0] : NO_ID;
}

static inline bool view_lacks_lowering(const DeviceView *view, const Op *op) {
    return op_traits(op->kind)->ggml_tensors == 0 && !view_is_fused(view, op);
}

/* Whether the op chooses or runs experts. Both kinds run on the same device, or both on the CPU. */
static inline bool op_is_for_experts(const Op *op) {
    return op->kind == OP_ROUTE || op->kind == OP_EXPERTS;
}

/* A graph together with the context, batch and KV cache types that it is being planned for. */
typedef struct Workload {
    const DeviceView *view;
    uint32_t context, batch, output_rows, sequences, snapshots;
    CacheTypes cache;
    bool symmetric;       /* the checkpoint's quantisation has centred zero points */
    uint32_t *hot_counts; /* for each layer, the number of its neurons that are on its device */
} Workload;

static inline uint32_t workload_hot_count(const Workload *workload, const Op *op) {
    return workload->hot_counts[op->layer];
}

/* Returns the KV cells that an attention op keeps for one sequence. */
uint32_t device_cache_cells(const Workload *workload, const AttentionOp *attention);

/* Fills `held` with the weights and state that an op keeps on a device. Unused ones have 0 rows. */
void op_held_tensors(const Workload *workload, const DeviceFacts *device, const Op *op,
                     WireTensor held[WIRE_MAX_HELD]);

/* Returns the vector that fills entry `which` of op_held_tensors' result, or NO_ID. */
VectorId op_held_vector(const DeviceView *view, const Op *op, int which);

/* Returns matrix `index` of those stacked in op_held_tensors' entry `which`; NULL past the last. */
const Weight *op_held_matrix(const Graph *graph, const Op *op, int which, uint32_t index);

#endif
