/* Between the public view of devices and the planner's. */
#ifndef SNUG_ENGINE_DEVICES_H
#define SNUG_ENGINE_DEVICES_H

#include "engine/planning.h"

/* Sets the plan's `devices`, or leaves it NULL. Trouble with devices that nobody asked for is no
 * failure, and goes into its `device_note`. */
snug_status plan_find_devices(snug_plan *plan, const snug_plan_options *options, snug_error *error);

/* Fills in what the plan says of devices, once it is chosen. */
void plan_describe_devices(snug_plan *plan);

#endif
