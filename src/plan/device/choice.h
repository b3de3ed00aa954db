/* Picks the devices that a plan may use, from those found and the user's options. */
#ifndef SNUG_PLAN_DEVICE_CHOICE_H
#define SNUG_PLAN_DEVICE_CHOICE_H

#include "backend/device/facts.h"

#define LAYERS_AUTOMATIC UINT32_MAX

typedef struct ChosenDevice {
    DeviceFacts facts;
    uint64_t budget_bytes;
    uint64_t ceiling_bytes; /* limit on measured use; stays if a retry lowers budget_bytes */
    const char *bound_by;   /* a static phrase that names what set the budget */
    double share;           /* the device's proportion of the layers, if `split_given` */
} ChosenDevice;

typedef struct DeviceChoice {
    uint32_t count;
    ChosenDevice devices[DEVICE_MAX_COUNT]; /* in the order of their layers */
    /* The number of trailing layers that must be on devices, or LAYERS_AUTOMATIC. A larger number
     * than the model has also places the output matrix. */
    uint32_t layers;
    uint32_t host_expert_layers; /* the number of leading layers whose experts stay on the host */
    bool split_given;
    bool required; /* never plan for the CPU alone, unless no device can run the model */
    bool symmetric;
} DeviceChoice;

/* The first tells whether the options turn devices off, and the second whether they ask for any. */
bool device_options_forbid(const snug_plan_options *options);
bool device_options_ask(const snug_plan_options *options);

/* Whether a plan uses a device when the user names none: it is a real accelerator, is not a card
 * that is listed earlier, and works in host memory only if no discrete device was found. */
bool device_is_default(const DeviceList *found, uint32_t index);

/* Whether a device would be chosen if the options asked for devices without naming any. */
bool device_list_offers_any(const DeviceList *found);

snug_status device_choose(const DeviceList *found, const snug_plan_options *options,
                          DeviceChoice *choice, snug_error *error);

#endif
