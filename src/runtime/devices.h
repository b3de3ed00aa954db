/* The devices' part of a runtime: the module's process, and the conversation with it. */
#ifndef SNUG_RUNTIME_DEVICES_H
#define SNUG_RUNTIME_DEVICES_H

#include "backend/device/link.h"
#include "runtime/runtime.h"

struct Devices {
    Ledger ledger; /* for tables on their way to the module */
    const Offload *offload;
    DeviceLink link;
    uint64_t staging_offset; /* in the shared memory, after the activations */
    uint32_t current;        /* the device that the latest request was for */
    WireUsage usage[DEVICE_MAX_COUNT];
};

/* What a start that failed for lack of memory has learnt. */
typedef struct Shortage {
    bool happened;
    uint32_t device;
    uint64_t budget_bytes;     /* a budget for that device that may work */
    uint64_t extra_host_bytes; /* what the module took beyond the plan */
    snug_error cause;
} Shortage;

/* Completes a runtime whose plan uses devices: allocates, uploads, and rehearses the largest pass,
 * so that a shortage shows now. Every fault of a device is SNUG_FAILED. */
snug_status devices_start(Runtime *runtime, const snug_progress *progress, Shortage *shortage,
                          snug_error *error);
/* Accepts NULL. */
void devices_stop(Devices *devices);

/* Sends the weights and the subgraphs; devices_start calls this. Sets `*blameless` if a failure is
 * the checkpoint's or the caller's, and not a device's. */
snug_status devices_upload(Runtime *runtime, const snug_progress *progress, bool *not_device_fault,
                           snug_error *error);

/* Carries out an OP_DEVICE. */
snug_status devices_run(Runtime *runtime, const Op *op, const TokenBatch *batch, snug_error *error);

/* Brings `usage` up to date, unless the module is gone. */
void devices_refresh_usage(Devices *devices);

#endif
