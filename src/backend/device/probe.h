/* Asks the devices of this machine what they have and what they can do. */
#ifndef SNUG_BACKEND_DEVICE_PROBE_H
#define SNUG_BACKEND_DEVICE_PROBE_H

#include "backend/device/facts.h"
#include "base/error.h"

/* Each back end is asked in a process of its own, so one that crashes costs only its own devices
 * and a line of `found->trouble`. Fails if the module does not start. */
snug_status devices_probe(bool with_ggml_cpu, DeviceList *found, snug_error *error);

#endif
