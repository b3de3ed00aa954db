/* A placement, and what it leaves to the host: an op list in which each run of ops on a device has
 * become an OP_DEVICE for each value that leaves it. The last of those runs it, and the others only
 * hold a place. The CPU's planner and runtime take that as they take any model. */
#ifndef SNUG_PLAN_DEVICE_OFFLOAD_H
#define SNUG_PLAN_DEVICE_OFFLOAD_H

#include "plan/device/placement.h"

typedef struct Segment {
    uint32_t device, first_op, end_op;
    uint32_t input_count;
    ValueId in[OP_MAX_INPUTS];
    const Op *shared; /* its last op, if the host then adds that op's other neurons; or NULL */
} Segment;

/* Of an OP_DEVICE that only holds a place. */
#define NO_SEGMENT UINT32_MAX

typedef struct Offload {
    Arena arena;
    DeviceChoice choice;
    Outline cut;
    DevicePlacement layers;
    Segment *segments;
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
Offload *offload_create(Ledger *ledger, const Graph *graph, const DeviceChoice *choice);
/* Accepts NULL. */
void offload_free(Offload *offload);

/* Brings everything else in line with `layers`. */
void offload_settle(Offload *offload);

/* Whether the result of a segment's op is needed after it. */
static inline bool segment_gives(const Outline *cut, const Segment *run, const Op *op) {
    const bool feeds_host =
        run->shared != NULL && (run->shared->in[0] == op->out || run->shared->in[1] == op->out);
    return !outline_folds(cut, op) &&
           (feeds_host || cut->lifetimes[op->out].last_use >= run->end_op);
}

/* All that using the devices adds to the host's peak. */
uint64_t offload_host_bytes(const Offload *offload);

#endif
