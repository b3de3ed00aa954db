/* A placement, and what it leaves to the host: an op list in which each run of ops on a device has
 * become an OP_DEVICE for each value that leaves it. The last of those runs it, and the others only
 * hold a place. The CPU's planner and runtime take that as they take any model. */
#ifndef SNUG_PLAN_DEVICE_OFFLOAD_H
#define SNUG_PLAN_DEVICE_OFFLOAD_H

#include "plan/device/placement.h"

typedef struct segment {
    uint32_t device, first_op, end_op;
    uint32_t input_count;
    value_id in[OP_MAX_INPUTS];
    const op *shared; /* its last op, if the host then adds that op's other neurons; or NULL */
} segment;

/* Of an OP_DEVICE that only holds a place. */
#define NO_SEGMENT UINT32_MAX

typedef struct offload {
    arena memory;
    device_choice choice;
    outline cut;
    placement layers;
    segment *segments;
    uint32_t segment_count;
    graph host;
    op *host_ops;
    weight *host_matrices;
    uint64_t staging_bytes; /* for uploads; both halves */
    uint64_t table_bytes;   /* that the runtime may allocate to talk to the module */
    uint64_t module_bytes;  /* host memory of the module's process, drivers included */
    uint64_t in_host_bytes; /* of devices that have no memory of their own */
    char note[720];         /* what stays on the CPU, and why */
} offload;

/* NULL past the ledger's limit. Set `layers.work`'s shape, then call placement_fill. */
offload *offload_create(ledger *book, const graph *model, const device_choice *choice);
/* Accepts NULL. */
void offload_free(offload *split);

/* Brings everything else in line with `layers`. */
void offload_settle(offload *split);

/* Whether the result of a segment's op is needed after it. */
static inline bool segment_gives(const outline *cut, const segment *run, const op *step) {
    const bool feeds_host =
        run->shared != NULL && (run->shared->in[0] == step->out || run->shared->in[1] == step->out);
    return !outline_folds(cut, step) && (feeds_host || cut->last_use[step->out] >= run->end_op);
}

/* All that using the devices adds to the host's peak. */
uint64_t offload_host_bytes(const offload *split);

#endif
