/* Snug's end of the conversation with the device module. However the module ends, the caller gets
 * a status and a message. */
#ifndef SNUG_BACKEND_DEVICE_LINK_H
#define SNUG_BACKEND_DEVICE_LINK_H

#include "backend/device/facts.h"
#include "backend/device/protocol.h"
#include "base/error.h"
#include "os/child.h"

#define MODULE_ADVICE "Run 'make ggml' in Snug's folder to build it: see docs/devices.md"

typedef struct DeviceLink {
    OsChild module;
    WireGreeting greeting;
    uint32_t timeout_seconds; /* seconds that a reply may take; 0 is any time */
} DeviceLink;

/* Whether there is a module to start. */
bool link_is_possible(void);

/* Close `link` whether or not this succeeds. */
snug_status link_open(DeviceLink *link, uint64_t shared_bytes, snug_error *error);
void link_close(DeviceLink *link);

typedef struct LinkRequest {
    RequestKind kind;
    uint32_t target;
    const void *head, *items; /* sent back to back */
    uint64_t head_bytes, item_bytes;
} LinkRequest;

/* Each request needs a link_receive before the next. A failure to send shows there. */
void link_send(DeviceLink *link, const LinkRequest *request);

/* `*bytes` goes in as the room in `out`, and comes back as the size of the reply; both may be NULL.
 * SNUG_NO_FIT if the device was short of memory, and SNUG_FAILED for any other fault. */
snug_status link_receive(DeviceLink *link, void *out, size_t *bytes, snug_error *error);

/* Each back end is asked in a process of its own, so one that crashes costs only its own devices
 * and a line of `found->trouble`. Fails if the module does not start. */
snug_status devices_probe(bool with_ggml_cpu, DeviceList *found, snug_error *error);

#endif
