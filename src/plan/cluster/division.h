/* Divides a model's layers among the stages of a pipeline, one stage for each rank. The first goal
 * is to stream as little as possible, and the second that the stages take equally long. */
#ifndef SNUG_PLAN_CLUSTER_DIVISION_H
#define SNUG_PLAN_CLUSTER_DIVISION_H

#include "plan/plan.h"

typedef struct RankCapacity {
    uint64_t room_bytes;  /* the memory that the rank has for its runtime */
    uint64_t token_bytes; /* what each token of context takes out of that room */
    double speed;         /* relative to the other ranks; above 0 */
    bool spills;          /* the rank's KV cache can go to a disk */
} RankCapacity;

/* Fills `first_layers` with each stage's first layer, then the whole model's layer count. */
snug_status division_choose(Ledger *ledger, const LayerCuts *cuts, const PlanRequest *request,
                            const RankCapacity *capacities, uint32_t stages, uint32_t *first_layers,
                            snug_error *error);

/* Makes a range of layers a graph of its own. The model's first layer brings the embedding along,
 * and its last the output matrix. Returns false if the arena runs out of memory. */
bool share_make(Arena *arena, const LayerCuts *cuts, uint32_t first_layer, uint32_t end_layer,
                Graph *share);

#endif
