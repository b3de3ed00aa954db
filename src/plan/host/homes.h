/* Decides which rows of each matrix stay in memory. */
#ifndef SNUG_PLAN_HOST_HOMES_H
#define SNUG_PLAN_HOST_HOMES_H

#include "plan/plan.h"

/* Everything resident: mapped where the file holds the rows as they are used, else owned. */
void homes_keep_all(const graph *model, ring reader, home *homes);

/* Keeps up to `room` bytes, spread evenly over the pass so that the disk is never left idle. An
 * eviction policy would do worse: a pass is a cyclic scan. Returns the bytes kept. */
uint64_t homes_keep_share(const graph *model, ring reader, uint64_t room, home *homes);

uint64_t homes_streamed_bytes(const graph *model, const home *homes);

#endif
