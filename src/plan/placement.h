/* Shares out a model's stages among devices, at one context and batch. The last stages go to
 * devices, each device taking a run of them, so a pass leaves the CPU once and visits each once. */
#ifndef SNUG_PLAN_PLACEMENT_H
#define SNUG_PLAN_PLACEMENT_H

#include "plan/device_choice.h"
#include "plan/device_needs.h"

#define ON_CPU UINT8_MAX

typedef struct placement {
    const device_choice *choice;
    workload work;
    uint8_t *owners; /* for each stage, a device or ON_CPU */
    device_load loads[DEVICE_MAX_COUNT];
    uint32_t placed;   /* stages on devices */
    uint32_t runnable; /* stages that some device could run, room aside */
    bool overfull;     /* what was forced exceeds a budget */
} placement;

/* Considers the last `layers` layers, and the output matrix if that is more than there are. With
 * `forced`, or a given split, they go to devices whether or not they fit. */
void placement_fill(placement *made, uint32_t layers, bool forced);

void placement_use(const placement *made, uint32_t device, device_use *use);

/* Says which stages stay on the CPU and why; empty if none does. `crowding` is the reason to give
 * for those that a device could have run. */
void placement_explain(const placement *made, const char *crowding, char *text, size_t capacity);

#endif
