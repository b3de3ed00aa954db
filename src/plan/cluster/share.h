/* A range of a model's layers as an op list of its own, which receives the values that are alive
 * where it starts and sends those alive where it ends. It is planned and run like any model. */
#ifndef SNUG_PLAN_CLUSTER_SHARE_H
#define SNUG_PLAN_CLUSTER_SHARE_H

#include "graph/graph.h"

typedef struct layer_cuts {
    const graph *model;
    uint32_t layers;
    uint32_t *first_ops; /* of each layer, then the end of the ops */
    bool *is_bound;      /* a layer stays with the one before, since a cache is read across them */
    uint32_t *writers, *last_uses; /* the ops, for each value */
} layer_cuts;

/* Both return false past the ledger's limit. */
bool layer_cuts_find(arena *memory, const graph *model, layer_cuts *found);
/* The first layer brings the embedding along, and the last the output matrix. */
bool share_make(arena *memory, const layer_cuts *cuts, uint32_t first_layer, uint32_t end_layer,
                graph *made);

#endif
