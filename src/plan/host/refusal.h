/* Says why a request does not fit, and which flags would. Each is checked by planning again. */
#ifndef SNUG_PLAN_HOST_REFUSAL_H
#define SNUG_PLAN_HOST_REFUSAL_H

#include "plan/host/footprint.h"

/* Writes `refused->refusal`. */
void refusal_write(const Sizer *sizer, Plan *refused);

/* Whether every attention op can keep its keys or values in this type. */
bool cache_type_works(const Graph *graph, WeightType type);

#endif
