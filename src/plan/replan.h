/* Planning more than once before a model runs: to fit a request to the machine, and after a device
 * turns out short of memory. lease.h plans again while it runs. */
#ifndef SNUG_PLAN_REPLAN_H
#define SNUG_PLAN_REPLAN_H

#include "plan/plan.h"

typedef struct PlanInputs {
    PlanRequest request;
    DeviceChoice *devices; /* NULL if no device is considered */
    snug_machine machine;
} PlanInputs;

/* Whether a machine can honour a budget. A budget slightly above the available memory passes,
 * because a container's limit is a little more than is available inside the container. */
bool budget_is_within_reach(uint64_t budget_bytes, const snug_machine *machine);

/* Plans within the budget and within what the machine has. Memory that is left over goes to a
 * shared KV cache whose size the request leaves open. */
snug_status plan_for_machine(Ledger *ledger, const PlanInputs *inputs, Plan **plan,
                             snug_error *error);

/* A checkpoint that lies on tmpfs, wholly or in part. */
typedef struct TmpfsFiles {
    uint64_t bytes_in_memory, bytes_on_disk;
    /* Describes the machine for a process that maps this many of the bytes in memory. */
    snug_machine (*read_machine)(uint64_t mapped_bytes);
    bool budget_follows_machine;
} TmpfsFiles;

/* Like plan_for_machine. The OS counts files on tmpfs as used memory, and a plan counts mappings of
 * them again, so this raises the memory in `inputs->machine` by what the plan maps of them. */
snug_status plan_for_tmpfs(Ledger *ledger, PlanInputs *inputs, const TmpfsFiles *files, Plan **plan,
                           snug_error *error);

/* Fails with SNUG_NO_FIT and what would work, for a budget that the machine cannot honour. */
snug_status plan_refuse_budget(Ledger *ledger, const PlanInputs *inputs, snug_error *error);

/* Plans again after loading showed that a device has less than it reported: that device gets at
 * most `budget_bytes`, and its driver `extra_host_bytes` more. On one rank of a cluster, the
 * context, the batch and the KV cache keep the sizes of the `first` plan. */
snug_status plan_after_shortage(Ledger *ledger, const PlanInputs *inputs, const Plan *first,
                                uint32_t device, uint64_t budget_bytes, uint64_t extra_host_bytes,
                                Plan **plan, snug_error *error);

#endif
