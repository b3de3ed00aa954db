/* From a checkpoint's settings and tensor directory to its op list. */
#ifndef SNUG_MODEL_MODEL_H
#define SNUG_MODEL_MODEL_H

#include "model/graph.h"

/* Binds every weight and reads none. The graph borrows from `source`. */
snug_status model_describe(ledger *book, const checkpoint *source, graph **described,
                           snug_error *error);
/* Accepts NULL. */
void graph_free(graph *model);

#endif
