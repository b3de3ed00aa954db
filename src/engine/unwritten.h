/* Finds the zeros of a download that was given its full size at once, and never filled in. */
#ifndef SNUG_ENGINE_UNWRITTEN_H
#define SNUG_ENGINE_UNWRITTEN_H

#include "graph/graph.h"

/* SNUG_BAD_MODEL if samples of the files show zeros where no valid model has them. */
snug_status unwritten_check(const Checkpoint *checkpoint, const Graph *ops, snug_error *error);

#endif
