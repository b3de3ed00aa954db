/* Shares out a model's stages among devices, at one context and batch. The last stages go to
 * devices, each device taking a run of them, so a pass leaves the CPU once and visits each once.
 * Where the devices lack room, experts are the first to stay on the host. */
#ifndef SNUG_PLAN_DEVICE_PLACEMENT_H
#define SNUG_PLAN_DEVICE_PLACEMENT_H

#include "plan/device/choice.h"
#include "plan/device/needs.h"

#define ON_CPU UINT8_MAX

typedef struct DevicePlacement {
    const DeviceChoice *choice;
    Workload workload;
    uint8_t *owners;         /* for each stage, a device or ON_CPU */
    bool *with_experts;      /* for each stage, whether its device has its experts too */
    bool host_keeps_experts; /* the planner wants none on devices */
    DeviceLoad loads[DEVICE_MAX_COUNT];
    uint32_t placed;                               /* stages on devices */
    uint32_t experts_placed, experts_without_room; /* of those stages; or else their neurons */
    uint32_t runnable; /* stages that some device could run, room aside */
    bool overfull;     /* what was forced exceeds a budget */
} DevicePlacement;

/* Considers the last `layers` layers, and the output matrix if that is more than there are. With
 * `forced`, or a given split, they go to devices whether or not they fit. */
void placement_fill(DevicePlacement *placement, uint32_t layers, bool forced);

/* The device that runs an op of a stage, or ON_CPU. */
static inline uint8_t placement_owner(const DevicePlacement *placement, uint32_t index,
                                      const Op *op) {
    const DeviceView *view = placement->workload.cut;
    const bool stays = op_neurons(view->graph, op) != NULL
                           ? workload_hot_count(&placement->workload, op) == 0
                           : op_is_for_experts(op) && !placement->with_experts[index];
    return stays || view_lacks_lowering(view, op) ? ON_CPU : placement->owners[index];
}

void placement_use(const DevicePlacement *placement, uint32_t device, DeviceUse *use);

/* Says which stages stay on the CPU and why; empty if none does. `no_room_reason` is the reason to
 * give for those that a device could have run. */
void placement_explain(const DevicePlacement *placement, const char *no_room_reason, char *text,
                       size_t capacity);

#endif
