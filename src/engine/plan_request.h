/* What the planner is asked: the caller's options, and all else that the process holds. */
#ifndef SNUG_ENGINE_PLAN_REQUEST_H
#define SNUG_ENGINE_PLAN_REQUEST_H

#include "engine/planning.h"

/* Needs the plan's machine, budget, draft and ranks. Also spells the cache types of its `info`. */
snug_status plan_request_make(snug_plan *plan, const snug_plan_options *options,
                              PlanRequest *request, snug_error *error);

#endif
