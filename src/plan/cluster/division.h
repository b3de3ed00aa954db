/* Divides a model's layers among the stages of a pipeline: first so that as little as possible is
 * streamed, then so that the stages take equally long. */
#ifndef SNUG_PLAN_CLUSTER_DIVISION_H
#define SNUG_PLAN_CLUSTER_DIVISION_H

#include "plan/cluster/share.h"
#include "plan/plan.h"

typedef struct StageOffer {
    uint64_t room_bytes;  /* for a runtime, */
    uint64_t token_bytes; /* less this for each token of the context */
    double speed;         /* in any unit, above 0 */
} StageOffer;

/* `request` is for the whole model. Writes each stage's first layer, and then the model's end. */
snug_status division_choose(Ledger *ledger, const LayerCuts *cuts, const PlanRequest *request,
                            const StageOffer *capacities, uint32_t stages, uint32_t *first_layers,
                            snug_error *error);

#endif
