/* A rank's share of a model is a range of layers as a graph of its own, planned and run like any
 * model. It receives the values alive where it starts, and sends those alive where it ends. */
#ifndef SNUG_PLAN_CLUSTER_SHARE_H
#define SNUG_PLAN_CLUSTER_SHARE_H

#include "graph/graph.h"

/* The model's first layer brings the embedding along, and its last the output matrix. Returns false
 * past the ledger's limit. */
bool share_make(Arena *arena, const LayerCuts *cuts, uint32_t first_layer, uint32_t end_layer,
                Graph *share);

#endif
