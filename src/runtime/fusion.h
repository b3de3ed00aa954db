/* Fuses the residual sum, the norm or the gate that comes before a matmul with the rounding of its
 * input. A token's row then goes through all of them while it is in L1, in one run of the pool. */
#ifndef SNUG_RUNTIME_FUSION_H
#define SNUG_RUNTIME_FUSION_H

#include "runtime/runtime.h"

/* Consecutive ops. The matmul that takes their result follows the last. */
typedef struct FusedOps {
    const Runtime *runtime;
    const Op *first;
    uint32_t count;
} FusedOps;

/* Returns the ops from `first` on, and before `end`, that can be fused. There may be none. */
FusedOps fusion_find(const Runtime *runtime, const Op *first, const Op *end);

/* Runs FusedOps for one token. This is a RowProducer. */
void fusion_run(const void *fused, uint32_t token);

#endif
