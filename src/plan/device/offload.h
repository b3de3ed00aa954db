/* A placement, and what it leaves to the host: an op list in which each run of ops on a device has
 * become an OP_DEVICE for each value that leaves it. The last of those runs it, and the others only
 * hold a place. The CPU's planner and runtime take that as they take any model. */
#ifndef SNUG_PLAN_DEVICE_OFFLOAD_H
#define SNUG_PLAN_DEVICE_OFFLOAD_H

#include "plan/device/placement.h"

typedef struct Subgraph {
    uint32_t device, first_op, end_op;
    uint32_t input_count;
    ValueId in[OP_MAX_INPUTS];
    const Op *shared; /* its last op, if the host then adds that op's other neurons; or NULL */
} Subgraph;

/* Of an OP_DEVICE that only holds a place. */
#define NO_SUBGRAPH UINT32_MAX

typedef struct Offload {
    Arena arena;
    DeviceChoice choice;
    DeviceView cut;
    DevicePlacement layers;
    Subgraph *subgraphs;
    uint32_t segment_count;
    Graph host;
    Op *host_ops;
    Weight *host_matrices;
    uint64_t staging_bytes; /* for uploads; both halves */
    uint64_t table_bytes;   /* that the runtime may allocate to talk to the module */
    uint64_t module_bytes;  /* host memory of the module's process, drivers included */
    uint64_t in_host_bytes; /* of devices that have no memory of their own */
    char note[720];         /* what stays on the CPU, and why */
} Offload;

/* NULL past the ledger's limit. Set `layers.work`'s shape, then call placement_fill. */
Offload *device_plan_create(Ledger *ledger, const Graph *graph, const DeviceChoice *choice);
/* Accepts NULL. */
void offload_free(Offload *offload);

/* Brings everything else in line with `layers`. */
void device_plan_update(Offload *offload);

/* Whether the result of a segment's op is needed after it. */
static inline bool subgraph_exports(const DeviceView *view, const Subgraph *subgraph,
                                    const Op *op) {
    const bool feeds_host = subgraph->shared != NULL && (subgraph->shared->in[0] == op->out ||
                                                         subgraph->shared->in[1] == op->out);
    return !view_is_fused(view, op) &&
           (feeds_host || view->lifetimes[op->out].last_use >= subgraph->end_op);
}

/* All that using the devices adds to the host's peak. */
uint64_t offload_host_bytes(const Offload *offload);

/* Goes through the ops on one device, numbering the tensors that they hold. */
typedef struct OpWalk {
    const Offload *offload;
    uint32_t device, next_op;
    int32_t next_id;
    const Subgraph *subgraph;
    const Op *op;
    WireTensor held[WIRE_MAX_HELD];
    int32_t ids[WIRE_MAX_HELD]; /* NO_ID for an unused place */
} OpWalk;

OpWalk op_walk_start(const Offload *offload, uint32_t device);
/* False past the last op. */
bool op_walk_next(OpWalk *walk);

/* Hot neurons' down rows are turned into columns for this many outputs at a time. */
#define TURNED_OUTPUTS 256

/* The staging that `rows` rows of a matrix take on their way to becoming `type`. */
uint64_t upload_staging_bytes(const Weight *weight, WeightType type, uint32_t rows);

#endif
