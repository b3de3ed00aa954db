/* What the fuzz targets share. */
#ifndef SNUG_FUZZ_HARNESS_H
#define SNUG_FUZZ_HARNESS_H

#include "base/file.h"
#include "base/size.h"
#include "base/utf8.h"

/* No input is large enough to need more, so running out of it is a finding. */
#define FUZZ_MEMORY_BYTES (64 * MIB)

_Noreturn void report_finding(const char *expected, const char *source, int line);
#define EXPECT(condition) ((condition) ? (void)0 : report_finding(#condition, __FILE__, __LINE__))

#define ALLOW(status) (1U << (status))
/* Whether `status` is SNUG_OK. A failure must be among the `allowed`, and have a message. */
bool succeeded(snug_status status, unsigned allowed, const snug_error *error);

/* Returns what comes before `separator`, and leaves what follows it in `rest`. */
TextView cut_at(TextView *rest, TextView separator);
bool is_valid_text(const char *text, size_t length);

/* A file in the fuzzer's own folder, which is never freed. `data` is NULL if it is absent. */
TextView read_fixture(const char *name);

/* A folder from one input, which must outlive it. "\n@@ NAME ZEROS\n" starts each file, and that
 * many zeros follow its bytes. A file that starts with "########" has the number of bytes after
 * those in their place, as safetensors wants. */
Folder *bundle_open(Ledger *ledger, TextView input);

/* snug_model_open for a bundle's tokenizer. */
snug_status open_bundled_model(TextView input, snug_model **model, snug_error *error);

typedef struct ModelWithChat {
    snug_model *model;
    snug_chat *chat;
} ModelWithChat;

/* One of the generated models, which differ in their templates. The input's first byte chooses. */
const ModelWithChat *take_chat_model(TextView *input);

/* Changes one value or member of the JSON within `data`. Returns the new size, or 0 if it failed.
 */
size_t mutate_json(uint8_t *data, size_t size, size_t capacity, TextView dictionary, uint64_t seed);

static inline uint32_t draw(uint64_t *state, uint64_t bound) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)((*state >> 33) % bound);
}

void fuzz_checkpoint(TextView input);
void fuzz_tokenizer(TextView input);
void fuzz_jinja(TextView input);
void fuzz_schema(TextView input);
void fuzz_request(TextView input);
void fuzz_reply(TextView input);

#endif
