#include "backend/device/probe.h"

#include "backend/device/link.h"

#include <stdio.h>
#include <string.h>

static snug_status ask_backend(DeviceLink *link, const char *backend, DeviceList *found,
                               snug_error *error) {
    link_send(link, &(LinkRequest){
                        .kind = REQUEST_PROBE, .head = backend, .head_bytes = strlen(backend) + 1});
    DeviceFacts answers[DEVICE_MAX_COUNT];
    size_t bytes = sizeof answers;
    TRY(link_receive(link, answers, &bytes, error));
    for (size_t i = 0; i < bytes / sizeof *answers && found->count < DEVICE_MAX_COUNT; i++) {
        found->items[found->count++] = answers[i];
    }
    return SNUG_OK;
}

snug_status devices_probe(bool with_ggml_cpu, DeviceList *found, snug_error *error) {
    found->count = 0;
    found->trouble[0] = '\0';
    DeviceLink link;
    snug_status status = link_open(&link, 0, error);
    const WireGreeting installed = link.greeting;
    bool fresh = true;
    for (uint32_t i = 0; status == SNUG_OK && i < installed.backend_count; i++) {
        const char *backend = installed.backends[i];
        if (!with_ggml_cpu && strcmp(backend, "cpu") == 0) {
            continue;
        }
        if (!fresh) {
            link_close(&link);
            status = link_open(&link, 0, error);
        }
        fresh = false;
        snug_error cause;
        if (status == SNUG_OK && ask_backend(&link, backend, found, &cause) != SNUG_OK) {
            const size_t used = strlen(found->trouble);
            (void)snprintf(found->trouble + used, sizeof found->trouble - used,
                           "%sggml's %.15s back end failed: %.400s", used > 0 ? "; " : "", backend,
                           cause.message);
        }
    }
    link_close(&link);
    return status;
}
