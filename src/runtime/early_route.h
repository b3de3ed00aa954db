/* A layer's router, applied to the residual stream before the layer's attention, names most of the
 * experts that it will choose afterwards. The disk can start on those while attention runs. */
#ifndef SNUG_RUNTIME_EARLY_ROUTE_H
#define SNUG_RUNTIME_EARLY_ROUTE_H

#include "plan/plan.h"

#define EARLY_ROUTE_MOST_STEPS 6

typedef struct EarlyRoute {
    const Op *after; /* writes the stream; NULL if no guess can be made */
    const Op *experts;
    const Op *steps[EARLY_ROUTE_MOST_STEPS]; /* from the OP_ROUTE back to the stream */
    uint32_t step_count;
    uint64_t value_bytes; /* REGION_STAGING holds two such values */
} EarlyRoute;

/* For the first OP_EXPERTS from op `first` on. */
EarlyRoute early_route_find(const Plan *plan, uint32_t first);

#endif
