/* The tensors that go to each device, and the host memory that sending them takes. */
#ifndef SNUG_PLAN_DEVICE_UPLOADS_H
#define SNUG_PLAN_DEVICE_UPLOADS_H

#include "plan/device/offload.h"

/* Goes through the ops on one device, numbering the tensors that they hold. */
typedef struct op_walk {
    const offload *split;
    uint32_t device, next_op;
    int32_t next_id;
    const segment *run;
    const op *step;
    wire_tensor held[WIRE_MAX_HELD];
    int32_t ids[WIRE_MAX_HELD]; /* NO_ID for an unused place */
} op_walk;

op_walk op_walk_start(const offload *split, uint32_t device);
/* False past the last op. */
bool op_walk_next(op_walk *walk);

/* Hot neurons' down rows are turned into columns for this many outputs at a time. */
#define TURNED_OUTPUTS 256

/* The staging that `rows` rows of a matrix take on their way to becoming `type`. */
uint64_t upload_staging_bytes(const weight *view, weight_type type, uint32_t rows);

/* Sets `staging_bytes` and `table_bytes`, once the segments are known. */
void uploads_size(offload *split);

#endif
