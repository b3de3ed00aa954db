/* Finds the devices that a plan may use, and describes what it gave each of them. */
#ifndef SNUG_ENGINE_PLAN_DEVICES_H
#define SNUG_ENGINE_PLAN_DEVICES_H

#include "engine/planning.h"

/* Sets `plan->inputs.devices`, or leaves it NULL. Trouble with devices that the caller did not ask
 * for is no failure, and goes into the plan's `device_note`. */
snug_status plan_find_devices(snug_plan *plan, const snug_plan_options *options, snug_error *error);

/* Fills in what a decided plan says of devices. */
void plan_describe_devices(snug_plan *plan);

#endif
