/* The planner for machines with devices. It fills the devices first, at a useful context, and the
 * host's planner fits or streams the rest. The context grows only while that evicts no layer. */
#ifndef SNUG_PLAN_DEVICE_SEARCH_H
#define SNUG_PLAN_DEVICE_SEARCH_H

#include "plan/plan.h"

/* The same as plan_make if `choice` is NULL or has no device. */
snug_status plan_make_with_devices(Ledger *ledger, const PlanRequest *request,
                                   const DeviceChoice *choice, Plan **plan, snug_error *error);

#endif
