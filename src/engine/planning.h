/* A public plan: gathers what the planner needs to know of this process, this machine and the
 * caller's options, and describes the planner's answer in the structs of snug.h. */
#ifndef SNUG_ENGINE_PLANNING_H
#define SNUG_ENGINE_PLANNING_H

#include "engine/model.h"
#include "engine/speculation/choice.h"
#include "engine/spill_folder.h"
#include "plan/replan.h"
#include "runtime/devices.h"

/* The planner never picks a larger batch by itself. */
#define MOST_CHOSEN_BATCH 8192

struct snug_plan {
    const snug_model *model;
    PlanInputs inputs;
    Plan *plan;
    snug_plan *cotenant; /* the draft model's plan, or NULL; has only those and its arena */

    SpeculationChoice speculation;
    bool all_logits, snapshots;
    bool follows_machine; /* the caller gave no budget */
    uint64_t host_bytes;  /* memory that the caller declared for its own use */
    bool is_replayed;     /* the devices or ranks are only described, so the plan cannot run */
    uint64_t tmpfs_bytes; /* what the plan maps of files that lie in memory */
    snug_notices notices;
    SpillChoice spill;
    LongText prompt_cache; /* the folder, or empty */
    uint64_t prompt_cache_bytes;
    snug_plan_info info;
    snug_error device_note;
    snug_device_plan device_plans[DEVICE_MAX_COUNT];

    uint32_t ranks; /* 1 without a cluster */
    bool ranks_use_devices;
    Arena share_arena;                /* holds the graph of a rank's layers, or of a draft model */
    struct ClusterPlan *cluster_plan; /* set on rank 0 of a cluster, and otherwise NULL */
};

/* The files that a plan's runtime reads: the model's, and those of a head that drafts. */
static inline const Checkpoint *planning_checkpoint(const snug_plan *plan) {
    return plan->speculation.kind == DRAFTER_HEAD ? plan->speculation.head->checkpoint
                                                  : plan->model->checkpoint;
}

/* The circumstances of a process that is one rank of a cluster. */
typedef struct RankSetting {
    uint32_t ranks;
    snug_machine machine; /* this rank's share of its host */
    uint64_t held_bytes;  /* the memory that MPI, the relay and the share's graph take */
} RankSetting;

/* Fills in all of a plan but the planner's answer. `rank` is NULL without a cluster. */
snug_status planning_prepare(const snug_model *model, const snug_plan_options *options,
                             const RankSetting *rank, snug_plan **plan, snug_error *error);
TmpfsFiles planning_tmpfs_files(const snug_plan *plan);
/* Runs the planner for this plan's machine and files, which may change `inputs->machine`. */
snug_status planning_make(const snug_plan *plan, PlanInputs *inputs, Plan **made,
                          snug_error *error);
/* Runs the planner on `plan->inputs`, and replaces any earlier result in `plan->plan`. */
snug_status planning_decide(snug_plan *plan, snug_error *error);
/* Accepts NULL. Does not free `cluster_plan`, which snug_plan_free does. */
void planning_free(snug_plan *plan);

/* Plans again with less memory on the device that `shortage` names. `*second` borrows from `first`,
 * and is NULL if the caller chose the device's layers or the new plan does not fit. */
snug_status planning_retry(const snug_plan *first, const Shortage *shortage, snug_plan **second,
                           snug_error *error);

/* Fills in where weights and KV cache are at `residency->tokens`, as the engine would divide them.
 * `*later` is the plan of the weights then, for the caller to free, or NULL if they have not moved.
 */
snug_status planning_residency(const snug_plan *plan, snug_residency *residency, Plan **later,
                               snug_error *error);

/* Fails with the reason if this process cannot carry out its part of a plan. */
snug_status planning_check_runnable(const snug_plan *plan, snug_error *error);

/* The memory that a session sets aside for replanning when a lease changes. */
uint64_t planning_resize_bytes(const snug_model *model);

#endif
