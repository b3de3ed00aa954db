/* Decides which rows of each matrix stay in memory. */
#ifndef SNUG_PLAN_HOST_HOMES_H
#define SNUG_PLAN_HOST_HOMES_H

#include "plan/plan.h"

/* Everything resident: mapped where the file holds the rows as they are used, else owned. */
void homes_keep_all(const Graph *graph, Ring reader, Placement *placements);

/* Keeps up to `room` bytes, spread evenly over the pass so that the disk is never left idle. An
 * eviction policy would do worse: a pass is a cyclic scan. Returns the bytes kept. */
uint64_t homes_keep_share(const Graph *graph, Ring reader, uint64_t room, Placement *placements);

uint64_t homes_streamed_bytes(const Graph *graph, const Placement *placements);

#endif
