/* A public plan: the planner's answer for this process, on this machine. */
#ifndef SNUG_ENGINE_PLANNING_H
#define SNUG_ENGINE_PLANNING_H

#include "engine/model.h"
#include "plan/plan.h"

#define MAX_DRAFT_TOKENS 64

struct snug_plan {
    const snug_model *model;
    const snug_model *draft_model; /* or NULL */
    uint32_t draft_tokens;
    bool all_logits;
    plan *chosen;
    snug_machine machine;
    snug_plan_info info;
};

/* Fails with the reason if the plan cannot be carried out here. */
snug_status plan_check_runnable(const snug_plan *planned, snug_error *error);

#endif
