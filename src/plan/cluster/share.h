/* A rank's share of a model: a range of layers as a graph of its own. The share receives the values
 * that are alive where it starts, and sends those that are alive where it ends. It is planned and
 * run like any model. */
#ifndef SNUG_PLAN_CLUSTER_SHARE_H
#define SNUG_PLAN_CLUSTER_SHARE_H

#include "graph/graph.h"

/* The model's first layer brings the embedding along, and its last the output matrix. Returns false
 * past the ledger's limit. */
bool share_make(Arena *arena, const LayerCuts *cuts, uint32_t first_layer, uint32_t end_layer,
                Graph *share);

#endif
