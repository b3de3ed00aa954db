#include "backend/device/link.h"

#include "base/size.h"
#include "os/file.h"
#include "os/library.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MODULE_NAME "snug-ggml"
#define PATH_BYTES 4096
#define START_TIMEOUT_SECONDS 120

static bool find_module(char path[PATH_BYTES]) {
    const char *chosen = getenv("SNUG_GGML");
    if (chosen != NULL) {
        return chosen[0] != '\0' && snprintf(path, PATH_BYTES, "%s", chosen) < PATH_BYTES;
    }
    return os_module_path(MODULE_NAME, path, PATH_BYTES) && os_path_kind_of(path) == OS_PATH_FILE;
}

bool link_is_possible(void) {
    char path[PATH_BYTES];
    return find_module(path);
}

/* Returns what the module has printed, with its white space collapsed into one line. */
static const char *module_output(DeviceLink *link) {
    char *const text = link->module.output_tail;
    char *end = text;
    for (const char *at = text; *at != '\0'; at++) {
        const bool blank = strchr(" \t\r\n", *at) != NULL;
        if (!blank || (end > text && end[-1] != ' ')) {
            *end++ = (char)(blank ? ' ' : *at);
        }
    }
    end -= end > text && end[-1] == ' ';
    *end = '\0';
    return text;
}

static snug_status explain_exit(DeviceLink *link, int code, snug_error *error) {
    const int result = os_child_stop(&link->module);
    char how[96];
    if (code == ETIMEDOUT) {
        (void)snprintf(how, sizeof how, "gave no answer in %u seconds", link->timeout_seconds);
    } else {
        os_child_describe_exit(result, how, sizeof how);
    }
    const char *output = module_output(link);
    /* Back ends abort when a memory pool cannot grow, and only their output shows why. */
    const bool shortage = strcasestr(output, "out of memory") != NULL ||
                          strcasestr(output, "OutOfDeviceMemory") != NULL ||
                          strcasestr(output, "failed to allocate") != NULL;
    return FAIL(error, shortage ? SNUG_NO_FIT : SNUG_FAILED, "ggml or the driver %s%s%s", how,
                output[0] != '\0' ? ": " : "", output);
}

static snug_status receive(DeviceLink *link, void *out, size_t bytes, snug_error *error) {
    const int code = os_child_receive(&link->module, out, bytes, link->timeout_seconds);
    return code == 0 ? SNUG_OK : explain_exit(link, code, error);
}

static snug_status refuse_other_version(DeviceLink *link, snug_error *error) {
    (void)os_child_stop(&link->module);
    return FAIL(error, SNUG_FAILED, "it belongs to another version of Snug");
}

snug_status link_receive(DeviceLink *link, void *out, size_t *bytes, snug_error *error) {
    WireReply reply;
    TRY(receive(link, &reply, sizeof reply, error));
    if (reply.status != SNUG_OK) {
        char message[sizeof error->message] = "";
        TRY(receive(link, message, size_min(reply.bytes, sizeof message - 1), error));
        const char *output = module_output(link);
        return FAIL(error, reply.status == SNUG_NO_FIT ? SNUG_NO_FIT : SNUG_FAILED, "%s%s%s",
                    message, output[0] != '\0' ? ": " : "", output);
    }
    if (reply.bytes > (bytes != NULL ? *bytes : 0)) {
        return refuse_other_version(link, error);
    }
    if (bytes != NULL) {
        *bytes = reply.bytes;
    }
    return receive(link, out, reply.bytes, error);
}

void link_send(DeviceLink *link, const LinkRequest *request) {
    const WireRequest header = {request->kind, request->target,
                                request->head_bytes + request->item_bytes};
    link->module.output_tail[0] = '\0';
    (void)(os_child_send(&link->module, &header, sizeof header) != 0 ||
           os_child_send(&link->module, request->head, request->head_bytes) != 0 ||
           os_child_send(&link->module, request->items, request->item_bytes) != 0);
}

static snug_status greet(DeviceLink *link, const char *path, uint64_t shared_bytes,
                         snug_error *error) {
    const char *log = getenv("SNUG_GGML_LOG");
    const bool verbose = log != NULL && strcmp(log, "1") == 0;
    const int code = os_child_start(&link->module, path, shared_bytes, verbose);
    if (code != 0) {
        return FAIL(error, SNUG_FAILED, "%s", strerror(code));
    }
    WireVersion version;
    TRY(receive(link, &version, sizeof version, error));
    if (version.protocol != PROTOCOL_VERSION || version.op_bytes != sizeof(WireOp)) {
        return refuse_other_version(link, error);
    }
    size_t bytes = sizeof link->greeting;
    return link_receive(link, &link->greeting, &bytes, error);
}

snug_status link_open(DeviceLink *link, uint64_t shared_bytes, snug_error *error) {
    *link = (DeviceLink){.timeout_seconds = START_TIMEOUT_SECONDS};
    char path[PATH_BYTES];
    if (!find_module(path)) {
        return FAIL(error, SNUG_FAILED, "there is no device module. " MODULE_ADVICE);
    }
    snug_error cause;
    if (greet(link, path, shared_bytes, &cause) != SNUG_OK) {
        return FAIL(error, SNUG_FAILED, "the device module %.200s cannot start: %.600s. %s", path,
                    cause.message, MODULE_ADVICE);
    }
    return SNUG_OK;
}

/* ---- Probing ---- */

static snug_status probe_backend(DeviceLink *link, const char *backend, DeviceList *found,
                                 snug_error *error) {
    link_send(link, &(LinkRequest){
                        .kind = REQUEST_PROBE, .head = backend, .head_bytes = strlen(backend) + 1});
    DeviceFacts facts[DEVICE_MAX_COUNT];
    size_t bytes = sizeof facts;
    TRY(link_receive(link, facts, &bytes, error));
    for (size_t i = 0; i < bytes / sizeof *facts && found->count < DEVICE_MAX_COUNT; i++) {
        found->items[found->count++] = facts[i];
    }
    return SNUG_OK;
}

snug_status devices_probe(bool with_ggml_cpu, DeviceList *found, snug_error *error) {
    found->count = 0;
    found->failures[0] = '\0';
    DeviceLink link;
    snug_status status = link_open(&link, 0, error);
    const WireGreeting installed = link.greeting;
    for (uint32_t i = 0, probed = 0; status == SNUG_OK && i < installed.backend_count; i++) {
        const char *backend = installed.backends[i];
        if (!with_ggml_cpu && strcmp(backend, "cpu") == 0) {
            continue;
        }
        if (probed++ > 0) {
            os_child_release(&link.module);
            status = link_open(&link, 0, error);
        }
        snug_error cause;
        if (status == SNUG_OK && probe_backend(&link, backend, found, &cause) != SNUG_OK) {
            const size_t used = strlen(found->failures);
            (void)snprintf(found->failures + used, sizeof found->failures - used,
                           "%sggml's %.15s back end failed: %.400s", used > 0 ? "; " : "", backend,
                           cause.message);
        }
    }
    os_child_release(&link.module);
    return status;
}
