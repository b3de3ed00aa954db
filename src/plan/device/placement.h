/* Assigns a model's layers to devices, at one context and batch. The output matrix counts as one
 * more layer. Each device takes a run of the last layers, so a pass leaves the CPU once and visits
 * each device once. Where devices lack room, experts are the first to stay on the host. */
#ifndef SNUG_PLAN_DEVICE_PLACEMENT_H
#define SNUG_PLAN_DEVICE_PLACEMENT_H

#include "plan/device/choice.h"
#include "plan/device/needs.h"

#define ON_CPU UINT8_MAX
#define NOTE_BYTES 720

typedef struct DevicePlacement {
    const DeviceChoice *choice;
    Workload workload;
    uint8_t *layer_devices;  /* for each layer, its device or ON_CPU */
    bool *with_experts;      /* for each layer, whether its experts are on its device too */
    bool host_keeps_experts; /* no experts or neurons may go to devices */
    DeviceLoad loads[DEVICE_MAX_COUNT];
    uint32_t placed; /* the number of layers on devices */
    /* The next two count layers on devices: those whose experts are there too, and those whose
     * experts lacked room. For a model with sparse FFNs, both count neurons instead of layers. */
    uint32_t experts_placed, experts_without_room;
    uint32_t runnable; /* the layers that some device could run, given room */
    bool overfull;     /* the layers that were forced onto a device exceed its budget */
} DevicePlacement;

/* Places the last `layers` layers, and the output matrix if `layers` exceeds the model's count.
 * With `forced`, or a split from the user, they go to devices whether or not they fit. */
void placement_fill(DevicePlacement *placement, uint32_t layers, bool forced);

/* Returns the device that runs an op of layer `index`, or ON_CPU. */
static inline uint8_t placement_owner(const DevicePlacement *placement, uint32_t index,
                                      const Op *op) {
    const DeviceView *view = placement->workload.view;
    const bool stays = op_neurons(view->graph, op) != NULL
                           ? workload_hot_count(&placement->workload, op) == 0
                           : op_is_for_experts(op) && !placement->with_experts[index];
    return stays || view_lacks_lowering(view, op) ? ON_CPU : placement->layer_devices[index];
}

void placement_use(const DevicePlacement *placement, uint32_t device, DeviceUse *use);

/* Writes what stays on the CPU and why, in at most NOTE_BYTES. `no_room_reason` is the reason to
 * give for layers that a device could have run. */
void placement_explain(const DevicePlacement *placement, const char *no_room_reason, char *note);

#endif
