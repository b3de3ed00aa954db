/* The tensors that go to each device, and the host memory that sending them takes. */
#ifndef SNUG_PLAN_DEVICE_UPLOADS_H
#define SNUG_PLAN_DEVICE_UPLOADS_H

#include "plan/device/offload.h"

/* Goes through the ops on one device, numbering the tensors that they hold. */
typedef struct OpWalk {
    const Offload *offload;
    uint32_t device, next_op;
    int32_t next_id;
    const Segment *run;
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

/* Sets `staging_bytes` and `table_bytes`, once the segments are known. */
void uploads_size(Offload *offload);

#endif
