/* A public plan: the planner's answer for this process, on this machine. */
#ifndef SNUG_ENGINE_PLANNING_H
#define SNUG_ENGINE_PLANNING_H

#include "engine/model.h"
#include "runtime/devices.h"

#define MAX_DRAFT_TOKENS 64

struct snug_plan {
    const snug_model *model;
    const snug_model *draft_model; /* or NULL */
    uint32_t draft_tokens;
    bool all_logits, snapshots;
    PlanRequest asked;
    DeviceChoice *devices; /* or NULL */
    bool replayed;         /* they are a record's, not this machine's */
    PlanRequest draft_request;
    Plan *plan, *draft_plan;
    snug_machine machine;
    snug_plan_info info;
    snug_error device_note;
    snug_device_plan device_plans[DEVICE_MAX_COUNT];

    snug_cluster *cluster; /* or NULL */
    uint32_t ranks;        /* of that, or of one that is described; else 1 */
    Arena share_memory;    /* of the op list that is asked for, if that is a rank's share */
    struct ClusterPlan *cluster_plan; /* on rank 0; else NULL */
    bool borrows_ranks;               /* those two are an earlier plan's */
};

/* All but the planner's choice, which plan_settle then makes for `asked`. */
snug_status plan_prepare(const snug_model *model, const snug_plan_options *options,
                         snug_plan **prepared, snug_error *error);
snug_status plan_settle(snug_plan *plan, snug_error *error);

/* Plans again, asking less of the device that fell short. `*second` is NULL if its layers were
 * forced, or if the new plan does not fit. */
snug_status plan_with_less(const snug_plan *first, const Shortage *shortage, snug_plan **second,
                           snug_error *error);

/* Fails with the reason if the plan cannot be carried out here. */
snug_status plan_check_runnable(const snug_plan *plan, snug_error *error);

#endif
