/* libFuzzer's entry points: fuzzer --target=NAME [its own flags] CORPUS_OR_INPUT... */
#include "harness.h"

#include <libgen.h>
#include <sanitizer/common_interface_defs.h>
#include <sanitizer/lsan_interface.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>

/* Of CPU time: libFuzzer's own timeout is by the clock, which a busy machine sets off. */
#define HANG_SECONDS 10

int LLVMFuzzerInitialize(int *count, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);

static const struct Target {
    const char *name;
    void (*run)(TextView input);
    bool has_json;
} targets[] = {
    {"gguf", fuzz_checkpoint, false},
    {"safetensors", fuzz_checkpoint, true},
    {"zip", fuzz_checkpoint, false},
    {"pickle", fuzz_checkpoint, false},
    {"config", fuzz_checkpoint, true},
    {"tokenizer_json", fuzz_tokenizer, true},
    {"sentencepiece", fuzz_tokenizer, false},
    {"gguf_vocabulary", fuzz_tokenizer, false},
    {"jinja", fuzz_jinja, false},
    {"schema", fuzz_schema, true},
    {"request", fuzz_request, true},
    {"reply", fuzz_reply, false},
};

static const struct Target *chosen;
static const char *own_folder;
static TextView dictionary;

void report_finding(const char *expected, const char *source, int line) {
    (void)fprintf(stderr, "FINDING at %s:%d: expected %s\n", source, line, expected);
    abort();
}

bool succeeded(snug_status status, unsigned allowed, const snug_error *error) {
    if (status != SNUG_OK) {
        if (!(allowed & ALLOW(status))) {
            (void)fprintf(stderr, "Status %d: %s\n", status, error->message);
        }
        EXPECT(allowed & ALLOW(status));
        EXPECT(error->status == status && error->message[0] != '\0');
        EXPECT(is_valid_text(error->message, strlen(error->message)));
    }
    return status == SNUG_OK;
}

TextView cut_at(TextView *rest, TextView separator) {
    const char *found = memmem(rest->data, rest->length, separator.data, separator.length);
    const TextView before = {rest->data, found ? (size_t)(found - rest->data) : rest->length};
    *rest = text_slice(*rest, before.length + (found ? separator.length : 0), rest->length);
    return before;
}

bool is_valid_text(const char *text, size_t length) {
    return utf8_valid_length((TextView){text, length}) == length;
}

TextView read_fixture(const char *name) {
    static Ledger ledger = {.limit = SIZE_HUGE};
    char path[4096];
    (void)snprintf(path, sizeof path, "%s/%s", own_folder, name);
    File *file;
    if (file_open(&ledger, path, &file, NULL) != SNUG_OK) {
        return (TextView){0};
    }
    char *bytes = ledger_alloc(&ledger, file->size + 1);
    __lsan_ignore_object(bytes);
    EXPECT(bytes != NULL && file_read(file, 0, bytes, file->size, NULL) == SNUG_OK);
    const TextView contents = {bytes, file->size};
    file_close(file);
    return contents;
}

static void report_hang(int signal_number) {
    (void)signal_number;
    abort(); /* libFuzzer prints the stack, which has this function's name, and saves the input */
}

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    static const char flag[] = "--target=";
    const char *given = *count > 1 ? (*arguments)[1] : "";
    for (size_t i = 0; i < COUNT_OF(targets) && !strncmp(given, flag, strlen(flag)); i++) {
        chosen = strcmp(given + strlen(flag), targets[i].name) == 0 ? &targets[i] : chosen;
    }
    if (chosen == NULL) {
        (void)fputs("The first argument must be --target=NAME: see docs/internals/development.md\n",
                    stderr);
        _Exit(SNUG_BAD_USAGE);
    }
    own_folder = dirname(strdup((*arguments)[0]));
    char name[64];
    (void)snprintf(name, sizeof name, "dictionaries/%s", chosen->name);
    dictionary = read_fixture(name);
    EXPECT(dictionary.length > 0);
    (void)signal(SIGPROF, report_hang);
    return 0;
}

static void set_watchdog(time_t seconds) {
    (void)setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = seconds}, NULL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    set_watchdog(HANG_SECONDS);
    chosen->run((TextView){(const char *)data, size});
    set_watchdog(0);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    const size_t changed =
        chosen->has_json && seed % 4 != 0 ? mutate_json(data, size, capacity, dictionary, seed) : 0;
    return changed > 0 ? changed : LLVMFuzzerMutate(data, size, capacity);
}

const char *__ubsan_default_options(void) { // NOLINT: the sanitizer looks for this name
    return "print_stacktrace=1";
}

/* Few inputs free more than this quarantine holds, and a larger one costs page faults. */
const char *__asan_default_options(void) { // NOLINT: likewise
    return "quarantine_size_mb=16:malloc_context_size=10:allocator_release_to_os_interval_ms=-1";
}
