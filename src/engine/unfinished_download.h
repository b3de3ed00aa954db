/* Detects a download that was given its full size at once, and whose zeros were never filled in. */
#ifndef SNUG_ENGINE_UNFINISHED_DOWNLOAD_H
#define SNUG_ENGINE_UNFINISHED_DOWNLOAD_H

#include "graph/graph.h"

/* Fails with SNUG_BAD_MODEL if samples of the files show zeros where no valid model has them. */
snug_status unfinished_download_check(const Checkpoint *checkpoint, const Graph *graph,
                                      snug_error *error);

#endif
