/* snug-ggml: the device module. Snug starts it, and it serves requests until Snug hangs up. */
#include "backend/device/ggml/pass.h"
#include "backend/device/ggml/questions.h"
#include "base/size.h"
#include "os/child.h"
#include "os/limits.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Module {
    Ledger ledger; /* without a limit: the plan counts the whole process */
    uint8_t *shared;
    uint64_t shared_bytes;
    void *staging;
    Store devices[DEVICE_MAX_COUNT];
    Buffer body, runners;
    union {
        WireGreeting greeting;
        DeviceFacts facts[DEVICE_MAX_COUNT];
        WireUsage usage;
    } answer;
    size_t answer_bytes;
} Module;

static void log_trouble(enum ggml_log_level level, const char *text, void *user) {
    (void)user;
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) {
        (void)fputs(text, stderr);
    }
}

static snug_status probe(Module *module, snug_error *error) {
    uint32_t count;
    TRY(questions_ask(module->body.data, module->answer.facts, &count, error));
    module->answer_bytes = count * sizeof(DeviceFacts);
    return SNUG_OK;
}

static snug_status open_device(Module *module, uint32_t index, snug_error *error) {
    const WireDevice *wanted = module->body.data;
    const uint32_t count = (uint32_t)((module->body.size - sizeof *wanted) / sizeof(WireTensor));
    return store_open(&module->devices[index], &module->ledger, wanted,
                      (const WireTensor *)(wanted + 1), count, error);
}

static snug_status add_segment(Module *module, snug_error *error) {
    const WireSegment *head = module->body.data;
    const size_t op_bytes = module->body.size - sizeof *head;
    const uint32_t count = (uint32_t)(op_bytes / sizeof(WireOp));
    Runner fresh = {.program = {&module->devices[head->device], *head,
                                ledger_alloc(&module->ledger, op_bytes), count}};
    bool complete = fresh.program.ops != NULL;
    for (size_t i = 0; i < MODULE_GRAPHS; i++) {
        fresh.graphs[i].values =
            ledger_alloc(&module->ledger, (OP_MAX_INPUTS + count) * sizeof(struct ggml_tensor *));
        complete &= fresh.graphs[i].values != NULL;
    }
    if (!complete || !buffer_append(&module->runners, &fresh, sizeof fresh)) {
        return FAIL_MEMORY(&module->ledger, "the device's ops", error);
    }
    memcpy(fresh.program.ops, head + 1, op_bytes);
    return SNUG_OK;
}

static snug_status serve(Module *module, const WireRequest *request, snug_error *error) {
    const WireUpload *upload = module->body.data;
    switch (request->kind) {
    case REQUEST_PROBE:
        return probe(module, error);
    case REQUEST_OPEN:
        return open_device(module, request->target, error);
    case REQUEST_UPLOAD:
        return store_upload(&module->devices[request->target], &module->ledger, upload,
                            module->shared + upload->shared_offset, error);
    case REQUEST_SEGMENT:
        return add_segment(module, error);
    case REQUEST_RUN:
        return pass_run((Runner *)module->runners.data + request->target, module->body.data,
                        module->shared, module->staging, error);
    case REQUEST_COPY:
        return store_copy(&module->devices[request->target], module->body.data, error);
    case REQUEST_USAGE:
        module->answer.usage = store_usage(&module->devices[request->target]);
        module->answer.usage.host_peak_bytes =
            size_sub(os_peak_resident_bytes(), module->shared_bytes);
        module->answer_bytes = sizeof(WireUsage);
        break;
    }
    return SNUG_OK;
}

/* True if there is reason to go on. */
static bool reply(Module *module, snug_status status, const snug_error *error) {
    const bool done = status == SNUG_OK;
    const WireReply head = {status,
                            (uint32_t)(done ? module->answer_bytes : strlen(error->message))};
    module->answer_bytes = 0;
    return os_channel_send(OS_PARENT_CHANNEL, &head, sizeof head) == 0 &&
           os_channel_send(OS_PARENT_CHANNEL, done ? (const void *)&module->answer : error->message,
                           head.bytes) == 0 &&
           done;
}

static bool receive(Module *module, WireRequest *request) {
    module->body.size = 0;
    return os_parent_receive(request, sizeof *request) == 0 &&
           (request->bytes == 0 || (buffer_extend(&module->body, request->bytes) != NULL &&
                                    os_parent_receive(module->body.data, request->bytes) == 0));
}

static snug_status start(Module *module, snug_error *error) {
    ledger_init(&module->ledger, SIZE_HUGE - 1);
    module->body.ledger = module->runners.ledger = &module->ledger;
    module->shared = os_parent_memory(&module->shared_bytes);
    module->staging = ledger_alloc(&module->ledger, MODULE_COPY_BYTES);
    if (module->staging == NULL) {
        return FAIL_MEMORY(&module->ledger, "the device module", error);
    }
    module->answer_bytes = sizeof(WireGreeting);
    return backends_greet(&module->answer.greeting, error);
}

int main(int argc, char **argv) {
    const WireVersion version = {PROTOCOL_VERSION, sizeof(WireOp)};
    if (argc != 2 || os_channel_send(OS_PARENT_CHANNEL, &version, sizeof version) != 0) {
        (void)fputs("This is Snug's device module, for ggml " BUILT_FOR_GGML
                    ". Snug starts it: try 'snug devices'.\n",
                    stderr);
        return SNUG_BAD_USAGE;
    }
    const bool loud = strcmp(argv[1], "--loud") == 0;
    os_child_settle(loud);
    if (!loud) {
        /* Otherwise ggml runs a debugger on an abort, and its output buries the cause. */
        (void)setenv("GGML_NO_BACKTRACE", "1", 1);
        ggml_log_set(log_trouble, NULL);
    }
    Module module = {0};
    snug_error error;
    snug_status status = start(&module, &error);
    WireRequest request;
    while (reply(&module, status, &error) && receive(&module, &request)) {
        status = serve(&module, &request, &error);
    }
    /* The system frees a device's memory with the process, and drivers' destructors can hang. */
    _Exit((int)status);
}
