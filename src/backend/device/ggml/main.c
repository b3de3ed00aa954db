/* snug-ggml is the device module. Snug starts it, and it serves requests until Snug disconnects. */
#include "backend/device/ggml/module.h"
#include "base/size.h"
#include "os/child.h"
#include "os/limits.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Module {
    Ledger ledger; /* has no limit, because the plan counts the whole process */
    uint8_t *shared;
    uint64_t shared_bytes;
    void *staging;
    OpenDevice devices[DEVICE_MAX_COUNT];
    Buffer body, subgraphs;
    union {
        WireGreeting greeting;
        DeviceFacts facts[DEVICE_MAX_COUNT];
        WireUsage usage;
    } reply_body;
    size_t reply_bytes;
} Module;

static void log_warnings(enum ggml_log_level level, const char *text, void *user) {
    (void)user;
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) {
        (void)fputs(text, stderr);
    }
}

static snug_status add_subgraph(Module *module, snug_error *error) {
    const WireSubgraph *head = module->body.data;
    const size_t op_bytes = module->body.size - sizeof *head;
    const uint32_t count = (uint32_t)(op_bytes / sizeof(WireOp));
    const size_t value_count = OP_MAX_INPUTS + count;
    WireOp *ops = ledger_alloc(&module->ledger, op_bytes);
    Node **values = ledger_alloc(&module->ledger, MODULE_GRAPHS * value_count * sizeof(Node *));
    LoadedSubgraph *subgraph = buffer_extend(&module->subgraphs, sizeof *subgraph);
    if (ops == NULL || values == NULL || subgraph == NULL) {
        return FAIL_MEMORY(&module->ledger, "the device's ops", error);
    }
    memcpy(ops, head + 1, op_bytes);
    *subgraph = (LoadedSubgraph){&module->devices[head->device], *head, ops, .op_count = count};
    for (size_t i = 0; i < MODULE_GRAPHS; i++) {
        subgraph->graphs[i].values = values + i * value_count;
    }
    return SNUG_OK;
}

static snug_status serve(Module *module, const WireRequest *request, snug_error *error) {
    const WireDevice *config = module->body.data;
    const WireUpload *upload = module->body.data;
    switch (request->kind) {
    case REQUEST_PROBE:
        return backend_probe(module->body.data, module->reply_body.facts, &module->reply_bytes,
                             error);
    case REQUEST_OPEN:
        return device_open(&module->devices[request->target], &module->ledger, config,
                           (const WireTensor *)(config + 1),
                           (uint32_t)((request->bytes - sizeof *config) / sizeof(WireTensor)),
                           error);
    case REQUEST_UPLOAD:
        return device_upload(&module->devices[request->target], &module->ledger, upload,
                             module->shared + upload->shared_offset, error);
    case REQUEST_SUBGRAPH:
        return add_subgraph(module, error);
    case REQUEST_RUN:
        return pass_run((LoadedSubgraph *)module->subgraphs.data + request->target,
                        module->body.data, module->shared, module->staging, error);
    case REQUEST_COPY:
        return device_copy(&module->devices[request->target], module->body.data, error);
    case REQUEST_USAGE:
        module->reply_body.usage = device_usage(&module->devices[request->target]);
        module->reply_body.usage.host_peak_bytes =
            size_sub(os_peak_resident_bytes(), module->shared_bytes);
        module->reply_bytes = sizeof(WireUsage);
        break;
    }
    return SNUG_OK;
}

/* Returns whether to keep serving: the request succeeded, and the reply was sent. */
static bool reply(Module *module, snug_status status, const snug_error *error) {
    const bool done = status == SNUG_OK;
    const WireReply head = {status,
                            (uint32_t)(done ? module->reply_bytes : strlen(error->message))};
    const void *body = done ? (const void *)&module->reply_body : error->message;
    module->reply_bytes = 0;
    return os_parent_send(&head, sizeof head) == 0 && os_parent_send(body, head.bytes) == 0 && done;
}

static bool receive(Module *module, WireRequest *request) {
    module->body.size = 0;
    return os_parent_receive(request, sizeof *request) == 0 &&
           (request->bytes == 0 || (buffer_extend(&module->body, request->bytes) != NULL &&
                                    os_parent_receive(module->body.data, request->bytes) == 0));
}

static snug_status start(Module *module, snug_error *error) {
    ledger_init(&module->ledger, SIZE_HUGE - 1);
    module->body.ledger = module->subgraphs.ledger = &module->ledger;
    module->shared = os_parent_memory(&module->shared_bytes);
    module->staging = ledger_alloc(&module->ledger, MODULE_COPY_BYTES);
    if (module->staging == NULL) {
        return FAIL_MEMORY(&module->ledger, "the device module", error);
    }
    module->reply_bytes = sizeof(WireGreeting);
    return backends_greet(&module->reply_body.greeting, error);
}

int main(int argc, char **argv) {
    const WireVersion version = {PROTOCOL_VERSION, sizeof(WireOp)};
    if (argc != 2 || os_parent_send(&version, sizeof version) != 0) {
        (void)fputs("This is Snug's device module, for ggml " BUILT_FOR_GGML
                    ". Snug starts it: try 'snug devices'.\n",
                    stderr);
        return SNUG_BAD_USAGE;
    }
    const bool verbose = strcmp(argv[1], "--loud") == 0;
    os_child_init(verbose);
    if (!verbose) {
        /* By default ggml runs a debugger when it aborts, and the backtrace buries the cause. */
        (void)setenv("GGML_NO_BACKTRACE", "1", 1);
        ggml_log_set(log_warnings, NULL);
    }
    Module module = {0};
    snug_error error;
    snug_status status = start(&module, &error);
    WireRequest request;
    while (reply(&module, status, &error) && receive(&module, &request)) {
        status = serve(&module, &request, &error);
    }
    /* Drivers' destructors can hang, so they are skipped. The system frees the devices' memory. */
    _Exit((int)status);
}
