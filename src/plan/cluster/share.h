/* A range of a model's layers as an op list of its own, which receives the values that are alive
 * where it starts and sends those alive where it ends. It is planned and run like any model. */
#ifndef SNUG_PLAN_CLUSTER_SHARE_H
#define SNUG_PLAN_CLUSTER_SHARE_H

#include "graph/graph.h"

typedef struct LayerCuts {
    const Graph *graph;
    uint32_t layers;
    uint32_t *first_ops; /* of each layer, then the end of the ops */
    bool *is_bound;      /* a layer stays with the one before, since a cache is read across them */
    uint32_t *writers, *last_uses; /* the ops, for each value */
} LayerCuts;

/* Both return false past the ledger's limit. */
bool layer_cuts_find(Arena *arena, const Graph *graph, LayerCuts *found);
/* The first layer brings the embedding along, and the last the output matrix. */
bool share_make(Arena *arena, const LayerCuts *cuts, uint32_t first_layer, uint32_t end_layer,
                Graph *made);

#endif
