/* Rank 0's side of a plan that is spread over a cluster, real or only described. */
#ifndef SNUG_ENGINE_SPREAD_H
#define SNUG_ENGINE_SPREAD_H

#include "cluster/protocol.h"
#include "engine/planning.h"

typedef struct ClusterPlan {
    snug_cluster *cluster; /* NULL if it is only described */
    uint32_t count;
    RankTerms terms;
    RankShare *shares;
    RankAnswer *answers;
    snug_rank_plan *ranks;
    snug_error trouble; /* of a rank that does not fit, or cannot run its part now */
    Arena arena;
} ClusterPlan;

/* Settles a prepared plan as rank 0's, and gives it a `spread`. */
snug_status spread_settle(snug_plan *plan, const snug_plan_options *options, snug_error *error);
/* Brings the other ranks into the plan's description. */
void spread_describe(snug_plan *plan);
/* Accepts NULL. */
void spread_free(ClusterPlan *cluster_plan);

/* The other ranks load while this one does. Ending returns `status`, or the first of theirs to
 * fail; after a failure, or when the session ends, they must unload. */
snug_status spread_begin_loading(const ClusterPlan *cluster_plan, snug_error *error);
snug_status spread_end_loading(const ClusterPlan *cluster_plan, snug_status status, bool *can_copy,
                               snug_error *error);
void spread_unload(const ClusterPlan *cluster_plan);

#endif
