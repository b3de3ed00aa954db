/* Gives the room that its layers leave on a device to their hottest neurons. */
#ifndef SNUG_PLAN_DEVICE_HOT_NEURONS_H
#define SNUG_PLAN_DEVICE_HOT_NEURONS_H

#include "plan/device/placement.h"

/* Sets the hot counts, and adds them to the loads. */
void hot_neurons_place(DevicePlacement *placement);

/* Why neurons of layers on devices stay on the CPU. */
void hot_neurons_explain(const DevicePlacement *placement, char *text, size_t capacity);

#endif
