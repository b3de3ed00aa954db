/* Rank 0's side of a cluster: it divides the layers, negotiates one context and batch with the
 * other ranks, and has them load and unload. A cluster may also be only described, for planning. */
#ifndef SNUG_CLUSTER_LEADER_H
#define SNUG_CLUSTER_LEADER_H

#include "engine/session.h"

/* Plans rank 0's share and sets `cluster_plan`, for a plan that rank_plan_prepare has made. */
snug_status leader_plan(snug_plan *plan, const snug_plan_options *options, snug_error *error);

/* Like session_create and session_free, on every rank. */
snug_status leader_create_session(const snug_plan *plan, const snug_progress *progress,
                                  snug_session **session, snug_error *error);
void leader_free_session(snug_session *session);

#endif
