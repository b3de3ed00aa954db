/* Says why a request does not fit, and which flags would. Each is checked by planning again. */
#ifndef SNUG_PLAN_HOST_REFUSAL_H
#define SNUG_PLAN_HOST_REFUSAL_H

#include "plan/host/footprint.h"

/* Writes `refused->refusal`. */
void refusal_write(const sizer *sizes, plan *refused);

/* Whether every attention op can keep its keys or values in this type. */
bool cache_type_works(const graph *model, weight_type type);

#endif
