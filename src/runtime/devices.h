/* The devices' part of a runtime: it starts the device module, loads it, and sends it passes. */
#ifndef SNUG_RUNTIME_DEVICES_H
#define SNUG_RUNTIME_DEVICES_H

#include "backend/device/link.h"
#include "runtime/runtime.h"

struct Devices {
    Ledger ledger; /* pays for the tables that are sent to the module */
    const DevicePlan *plan;
    DeviceLink link;
    uint64_t staging_offset; /* the upload buffer's place in shared memory, after the activations */
    uint32_t current;        /* the device of the latest request, which errors name */
    WireUsage usage[DEVICE_MAX_COUNT];
};

/* Describes a start that failed for lack of memory, so that the caller can plan again with less. */
typedef struct Shortage {
    bool happened;
    uint32_t device;
    uint64_t budget_bytes;     /* a budget for that device that may work */
    uint64_t extra_host_bytes; /* the host memory that the module took beyond the plan */
    snug_error cause;
} Shortage;

/* Completes a runtime whose plan uses devices. It allocates, uploads, and warms up with the largest
 * pass, so that a shortage shows now. Every fault of a device is SNUG_FAILED. */
snug_status devices_start(Runtime *runtime, const snug_progress *progress, Shortage *shortage,
                          snug_error *error);
/* Accepts NULL. */
void devices_stop(Devices *devices);

/* Sends the weights and the subgraphs, for devices_start. Sets `*not_device_fault` if a failure is
 * the checkpoint's or the caller's. */
snug_status devices_upload(Runtime *runtime, const snug_progress *progress, bool *not_device_fault,
                           snug_error *error);

/* Runs an OP_DEVICE. */
snug_status devices_run(Runtime *runtime, const Op *op, const TokenBatch *batch, snug_error *error);

/* Brings `usage` up to date. If the module is gone, this fails and the last figures stay. */
snug_status devices_read_usage(Devices *devices, snug_error *error);

#endif
