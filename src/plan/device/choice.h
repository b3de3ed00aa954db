/* Picks the devices that a plan may use, from those found and the user's options. */
#ifndef SNUG_PLAN_DEVICE_CHOICE_H
#define SNUG_PLAN_DEVICE_CHOICE_H

#include "backend/device/facts.h"

#define LAYERS_AUTOMATIC UINT32_MAX

typedef struct ChosenDevice {
    DeviceFacts facts;
    uint64_t budget_bytes;
    uint64_t ceiling_bytes; /* that the driver is held to: the budget, before any shortage */
    const char *bound_by;   /* static words */
    double share;           /* of the layers, if `split_given` */
} ChosenDevice;

typedef struct DeviceChoice {
    uint32_t count;
    ChosenDevice devices[DEVICE_MAX_COUNT]; /* in the order of their layers */
    uint32_t layers; /* the last so many must be on devices, and one more means the output matrix */
    uint32_t host_expert_layers; /* the experts of the first so many stay on the host */
    bool split_given;
    bool required; /* a plan on the CPU alone is no answer, unless no device can run the model */
    bool symmetric;
} DeviceChoice;

/* Whether the options turn devices off, or else ask for some. */
bool device_options_forbid(const snug_plan_options *options);
bool device_options_ask(const snug_plan_options *options);

/* Whether a plan uses a device when none is named: a real accelerator, under the first of its
 * names, and one in host memory only if there is no other. */
bool device_is_default(const DeviceList *found, uint32_t index);

/* Whether options that ask for devices, but name none, would get one. */
bool device_list_offers_any(const DeviceList *found);

snug_status device_choose(const DeviceList *found, const snug_plan_options *options,
                          DeviceChoice *choice, snug_error *error);

#endif
