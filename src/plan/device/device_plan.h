/* The devices' part of a plan: the placement of the layers, the subgraphs that devices run, and the
 * graph that is left for the host. In that graph each subgraph has become OP_DEVICE ops, so the
 * host's planner and runtime treat it like any model's. */
#ifndef SNUG_PLAN_DEVICE_DEVICE_PLAN_H
#define SNUG_PLAN_DEVICE_DEVICE_PLAN_H

#include "plan/device/placement.h"

typedef struct Subgraph {
    uint32_t device, first_op, end_op;
    uint32_t input_count;
    ValueId in[OP_MAX_INPUTS];
    const Op *shared; /* the last op, if the host runs some of that op's neurons; or NULL */
} Subgraph;

/* Op.subgraph for an OP_DEVICE that runs nothing, and only reserves memory for its value. */
#define NO_SUBGRAPH UINT32_MAX

typedef struct DevicePlan {
    Arena arena;
    DeviceChoice choice;
    DeviceView view;
    DevicePlacement placement;
    Subgraph *subgraphs;
    uint32_t subgraph_count;
    Graph host;
    Op *host_ops;
    Weight *host_matrices;
    uint64_t staging_bytes; /* the buffer for uploads, which is used in two halves */
    uint64_t table_bytes;   /* the runtime's tables for requests to the device process */
    uint64_t module_bytes;  /* the host memory of the device process, drivers included */
    uint64_t in_host_bytes; /* the host memory used by devices that have none of their own */
    char note[NOTE_BYTES];  /* what stays on the CPU, and why */
} DevicePlan;

/* Returns NULL if out of memory. Next, set the sizes in its Workload and call placement_fill. */
DevicePlan *device_plan_create(Ledger *ledger, const Graph *graph, const DeviceChoice *choice);
/* Accepts NULL. */
void device_plan_free(DevicePlan *plan);

/* Derives the subgraphs, the host's graph and the sizes from the current placement. */
void device_plan_update(DevicePlan *plan);

/* Whether the result of one of a subgraph's ops is needed outside the subgraph. */
static inline bool subgraph_exports(const DeviceView *view, const Subgraph *subgraph,
                                    const Op *op) {
    const bool feeds_host = subgraph->shared != NULL && (subgraph->shared->in[0] == op->out ||
                                                         subgraph->shared->in[1] == op->out);
    return !view_is_fused(view, op) &&
           (feeds_host || view->lifetimes[op->out].last_use >= subgraph->end_op);
}

/* Returns all that using the devices adds to the host's peak memory. */
uint64_t device_plan_host_bytes(const DevicePlan *plan);

/* Iterates over the ops on one device, and numbers the tensors that they hold. */
typedef struct OpWalk {
    const DevicePlan *plan;
    uint32_t device, next_op;
    int32_t next_id;
    const Subgraph *subgraph;
    const Op *op;
    WireTensor held[WIRE_MAX_HELD];
    int32_t ids[WIRE_MAX_HELD]; /* the numbers of `held`, or NO_ID for unused entries */
} OpWalk;

OpWalk op_walk_start(const DevicePlan *plan, uint32_t device);
bool op_walk_next(OpWalk *walk);

/* Uploading a sparse FFN's down matrix transposes it, for this many outputs at a time. */
#define TRANSPOSED_OUTPUTS 256

/* Returns the staging bytes needed to read `rows` rows of a matrix and recode them as `type`. */
uint64_t upload_staging_bytes(const Weight *weight, WeightType type, uint32_t rows);

#endif
