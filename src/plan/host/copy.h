/* Plans a low-bit copy of a model of 8 bits or more, which drafts for it. A draft pass never reads
 * the disk, so each matrix either has a copy, or is wholly resident and shared with the draft. */
#ifndef SNUG_PLAN_HOST_COPY_H
#define SNUG_PLAN_HOST_COPY_H

#include "plan/host/rows.h"

bool matrix_can_be_copied(const Graph *graph, const Op *op);

/* The least memory for the matrices of a draft pass, or 0 if the model can have no copy. */
uint64_t copy_least_bytes(const Graph *graph);

/* Copies as many of a resident model's matrices as `room` holds. Returns the size of the copy. */
uint64_t copy_place_resident(Plan *plan, uint64_t room);

/* Divides `room`, which is at least copy_least_bytes, between the copy and the resident rows of a
 * streamed model. Sets the placements, and returns the size of the copy. `*kept` is that of the
 * rows. */
uint64_t copy_place_streamed(Plan *plan, Ring ring, uint64_t room, uint64_t *kept);

#endif
