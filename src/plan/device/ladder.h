/* Plans with devices. They are filled first, at a useful context; the CPU's planner then fits the
 * rest into memory or streams it. The context grows only while no layer loses its place by it. */
#ifndef SNUG_PLAN_DEVICE_LADDER_H
#define SNUG_PLAN_DEVICE_LADDER_H

#include "plan/plan.h"

/* As plan_make, which it comes down to where `choice` is NULL or has no device. */
snug_status plan_make_with_devices(Ledger *ledger, const PlanRequest *request,
                                   const DeviceChoice *choice, Plan **plan, snug_error *error);

#endif
