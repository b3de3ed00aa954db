/* One rank's side of planning: what it has to offer, and its plan for a share of the layers. */
#ifndef SNUG_CLUSTER_RANK_PLAN_H
#define SNUG_CLUSTER_RANK_PLAN_H

#include "cluster/protocol.h"
#include "engine/planning.h"

/* Calls planning_prepare for one rank of the cluster that `options` names or describes. */
snug_status rank_plan_prepare(const snug_model *model, const snug_plan_options *options,
                              snug_plan **plan, snug_error *error);

SharedOptions shared_options_of(const snug_plan *plan, const snug_plan_options *options);
/* Makes another rank's options agree with rank 0's. Borrows strings from `shared`. */
void shared_options_apply(const SharedOptions *shared, snug_plan_options *options);

/* Answers ORDER_SURVEY, or else plans the order's share. A failure goes into `answer->problem`. */
void rank_answer_order(snug_plan *plan, const Order *order, RankAnswer *answer);

#endif
