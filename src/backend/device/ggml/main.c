/* snug-ggml: the device module. Snug starts it, and it serves requests until Snug hangs up. */
#include "base/size.h"
#include "backend/device/ggml/pass.h"
#include "backend/device/ggml/questions.h"
#include "os/child.h"
#include "os/limits.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct module {
    ledger book; /* without a limit: the plan counts the whole process */
    uint8_t *shared;
    uint64_t shared_bytes;
    void *staging;
    store devices[DEVICE_MAX_COUNT];
    buffer body, runners;
    union {
        wire_greeting greeting;
        device_facts facts[DEVICE_MAX_COUNT];
        wire_usage usage;
    } answer;
    size_t answer_bytes;
} module;

static void log_trouble(enum ggml_log_level level, const char *text, void *user) {
    (void)user;
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) {
        (void)fputs(text, stderr);
    }
}

static snug_status probe(module *self, snug_error *error) {
    uint32_t count;
    TRY(questions_ask(self->body.data, self->answer.facts, &count, error));
    self->answer_bytes = count * sizeof(device_facts);
    return SNUG_OK;
}

static snug_status open_device(module *self, uint32_t index, snug_error *error) {
    const wire_device *wanted = self->body.data;
    const uint32_t count = (uint32_t)((self->body.size - sizeof *wanted) / sizeof(wire_tensor));
    return store_open(&self->devices[index], &self->book, wanted, (const wire_tensor *)(wanted + 1),
                      count, error);
}

static snug_status add_segment(module *self, snug_error *error) {
    const wire_segment *head = self->body.data;
    const size_t op_bytes = self->body.size - sizeof *head;
    const uint32_t count = (uint32_t)(op_bytes / sizeof(wire_op));
    runner fresh = {.source = {&self->devices[head->device], *head,
                               ledger_alloc(&self->book, op_bytes), count}};
    bool complete = fresh.source.ops != NULL;
    for (size_t i = 0; i < MODULE_GRAPHS; i++) {
        fresh.graphs[i].values =
            ledger_alloc(&self->book, (OP_MAX_INPUTS + count) * sizeof(struct ggml_tensor *));
        complete &= fresh.graphs[i].values != NULL;
    }
    if (!complete || !buffer_append(&self->runners, &fresh, sizeof fresh)) {
        return FAIL_MEMORY(&self->book, "the device's ops", error);
    }
    memcpy(fresh.source.ops, head + 1, op_bytes);
    return SNUG_OK;
}

static snug_status serve(module *self, const wire_request *request, snug_error *error) {
    const wire_upload *upload = self->body.data;
    switch (request->kind) {
    case REQUEST_PROBE:
        return probe(self, error);
    case REQUEST_OPEN:
        return open_device(self, request->target, error);
    case REQUEST_UPLOAD:
        return store_upload(&self->devices[request->target], &self->book, upload,
                            self->shared + upload->shared_offset, error);
    case REQUEST_SEGMENT:
        return add_segment(self, error);
    case REQUEST_RUN:
        return pass_run((runner *)self->runners.data + request->target, self->body.data,
                        self->shared, self->staging, error);
    case REQUEST_COPY:
        return store_copy(&self->devices[request->target], self->body.data, error);
    case REQUEST_USAGE:
        self->answer.usage = store_usage(&self->devices[request->target]);
        self->answer.usage.host_peak_bytes = size_sub(os_peak_resident_bytes(), self->shared_bytes);
        self->answer_bytes = sizeof(wire_usage);
        break;
    }
    return SNUG_OK;
}

/* True if there is reason to go on. */
static bool reply(module *self, snug_status status, const snug_error *error) {
    const bool done = status == SNUG_OK;
    const wire_reply head = {status,
                             (uint32_t)(done ? self->answer_bytes : strlen(error->message))};
    self->answer_bytes = 0;
    return os_channel_send(OS_PARENT_CHANNEL, &head, sizeof head) == 0 &&
           os_channel_send(OS_PARENT_CHANNEL, done ? (const void *)&self->answer : error->message,
                           head.bytes) == 0 &&
           done;
}

static bool receive(module *self, wire_request *request) {
    self->body.size = 0;
    return os_parent_receive(request, sizeof *request) == 0 &&
           (request->bytes == 0 || (buffer_extend(&self->body, request->bytes) != NULL &&
                                    os_parent_receive(self->body.data, request->bytes) == 0));
}

static snug_status start(module *self, snug_error *error) {
    ledger_init(&self->book, SIZE_HUGE - 1);
    self->body.book = self->runners.book = &self->book;
    self->shared = os_parent_memory(&self->shared_bytes);
    self->staging = ledger_alloc(&self->book, MODULE_COPY_BYTES);
    if (self->staging == NULL) {
        return FAIL_MEMORY(&self->book, "the device module", error);
    }
    self->answer_bytes = sizeof(wire_greeting);
    return backends_greet(&self->answer.greeting, error);
}

int main(int argc, char **argv) {
    const wire_version version = {PROTOCOL_VERSION, sizeof(wire_op)};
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
    module self = {0};
    snug_error error;
    snug_status status = start(&self, &error);
    wire_request request;
    while (reply(&self, status, &error) && receive(&self, &request)) {
        status = serve(&self, &request, &error);
    }
    /* The system frees a device's memory with the process, and drivers' destructors can hang. */
    _Exit((int)status);
}
