/* Snug's end of the connection to the device module. However the module's process ends, the caller
 * gets a status and a message. */
#ifndef SNUG_BACKEND_DEVICE_LINK_H
#define SNUG_BACKEND_DEVICE_LINK_H

#include "backend/device/facts.h"
#include "backend/device/protocol.h"
#include "base/error.h"
#include "os/child.h"

#define MODULE_ADVICE "Run 'make ggml' in Snug's folder to build it: see docs/reference/devices.md"

typedef struct DeviceLink {
    OsChild module;
    WireGreeting greeting;
    uint32_t timeout_seconds; /* how long a reply may take; 0 waits for ever */
} DeviceLink;

/* Returns whether the device module is installed, or named by SNUG_GGML. */
bool link_is_possible(void);

/* Call os_child_release on `link->module` afterwards, whether or not this succeeds. */
snug_status link_open(DeviceLink *link, uint64_t shared_bytes, snug_error *error);

typedef struct LinkRequest {
    RequestKind kind;
    uint32_t target;
    const void *head, *items; /* the two parts of the body, sent back to back */
    uint64_t head_bytes, item_bytes;
} LinkRequest;

/* Call link_receive after each link_send. If the sending failed, link_receive reports it. */
void link_send(DeviceLink *link, const LinkRequest *request);

/* `*bytes` is the capacity of `out`, and becomes the reply's size. Both may be NULL for an empty
 * reply. Returns SNUG_NO_FIT if the device was short of memory, or SNUG_FAILED on other faults. */
snug_status link_receive(DeviceLink *link, void *out, size_t *bytes, snug_error *error);

/* Lists this machine's devices. Each back end is probed in its own process, so one that crashes
 * loses only its own devices, and leaves a message in `found`. Fails if the module cannot start. */
snug_status devices_probe(bool with_ggml_cpu, DeviceList *found, snug_error *error);

#endif
