#include "backend/device/link.h"

#include "base/size.h"
#include "os/file.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MODULE_NAME "snug-ggml"
#define PATH_BYTES 4096
#define STARTING_SECONDS 120

static bool find_module(char path[PATH_BYTES]) {
    const char *chosen = getenv("SNUG_GGML");
    if (chosen != NULL) {
        return chosen[0] != '\0' && snprintf(path, PATH_BYTES, "%s", chosen) < PATH_BYTES;
    }
    return os_path_beside_code(MODULE_NAME, path, PATH_BYTES) &&
           os_path_kind_of(path) == OS_PATH_FILE;
}

bool link_is_possible(void) {
    char path[PATH_BYTES];
    return find_module(path);
}

/* Makes one line of what the module printed. */
static const char *last_words(DeviceLink *link) {
    char *const text = link->module.said;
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

static snug_status explain_loss(DeviceLink *link, int code, snug_error *error) {
    const int ending = os_child_stop(&link->module);
    char how[96];
    if (code == ETIMEDOUT) {
        (void)snprintf(how, sizeof how, "gave no answer in %u seconds", link->patience);
    } else if (ending == SIGKILL) {
        (void)snprintf(how, sizeof how, "was killed, perhaps for lack of host memory");
    } else if (ending > 0) {
        (void)snprintf(how, sizeof how, "crashed (%s)", strsignal(ending));
    } else {
        (void)snprintf(how, sizeof how, "ended with status %d", -ending);
    }
    const char *words = last_words(link);
    /* Back ends abort when a pool of their own cannot grow, and only their words tell. */
    const bool shortage = strcasestr(words, "out of memory") != NULL ||
                          strcasestr(words, "OutOfDeviceMemory") != NULL ||
                          strcasestr(words, "failed to allocate") != NULL;
    return FAIL(error, shortage ? SNUG_NO_FIT : SNUG_FAILED, "ggml or the driver %s%s%s", how,
                words[0] != '\0' ? ": " : "", words);
}

static snug_status receive(DeviceLink *link, void *out, size_t bytes, snug_error *error) {
    const int code = link->module.process != 0
                         ? os_child_receive(&link->module, out, bytes, link->patience)
                         : EPIPE;
    return code == 0 ? SNUG_OK : explain_loss(link, code, error);
}

static snug_status refuse_stranger(DeviceLink *link, snug_error *error) {
    (void)os_child_stop(&link->module);
    return FAIL(error, SNUG_FAILED, "it belongs to another version of Snug");
}

snug_status link_receive(DeviceLink *link, void *out, size_t *bytes, snug_error *error) {
    WireReply reply;
    TRY(receive(link, &reply, sizeof reply, error));
    if (reply.status != SNUG_OK) {
        char message[sizeof error->message] = "";
        TRY(receive(link, message, size_min(reply.bytes, sizeof message - 1), error));
        const char *words = last_words(link);
        return FAIL(error, reply.status == SNUG_NO_FIT ? SNUG_NO_FIT : SNUG_FAILED, "%s%s%s",
                    message, words[0] != '\0' ? ": " : "", words);
    }
    if (reply.bytes > (bytes != NULL ? *bytes : 0)) {
        return refuse_stranger(link, error);
    }
    if (bytes != NULL) {
        *bytes = reply.bytes;
    }
    return receive(link, out, reply.bytes, error);
}

void link_send(DeviceLink *link, const LinkRequest *request) {
    const WireRequest header = {request->kind, request->target,
                                request->head_bytes + request->item_bytes};
    const int channel = link->module.channel;
    link->module.said[0] = '\0';
    (void)(os_channel_send(channel, &header, sizeof header) != 0 ||
           os_channel_send(channel, request->head, request->head_bytes) != 0 ||
           os_channel_send(channel, request->items, request->item_bytes) != 0);
}

static snug_status greet(DeviceLink *link, const char *path, uint64_t shared_bytes,
                         snug_error *error) {
    const char *log = getenv("SNUG_GGML_LOG");
    const bool loud = log != NULL && strcmp(log, "1") == 0;
    const int code = os_child_start(&link->module, path, shared_bytes, loud);
    if (code != 0) {
        return FAIL(error, SNUG_FAILED, "%s", strerror(code));
    }
    WireVersion version;
    TRY(receive(link, &version, sizeof version, error));
    if (version.protocol != PROTOCOL_VERSION || version.op_bytes != sizeof(WireOp)) {
        return refuse_stranger(link, error);
    }
    size_t bytes = sizeof link->greeting;
    return link_receive(link, &link->greeting, &bytes, error);
}

snug_status link_open(DeviceLink *link, uint64_t shared_bytes, snug_error *error) {
    *link = (DeviceLink){.patience = STARTING_SECONDS};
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

void link_close(DeviceLink *link) {
    os_child_release(&link->module);
}
