/* A growing array of bytes in a fixed amount of memory. Older bytes spill to a nameless file, which
 * only this process can read and which vanishes with it. Start one as {.ledger = ledger}. */
#ifndef SNUG_CLI_CHAT_SPILL_BUFFER_H
#define SNUG_CLI_CHAT_SPILL_BUFFER_H

#include "base/json_writer.h"
#include "base/ledger.h"
#include "os/file.h"

#define SPILL_BUFFER_BYTES (128 << 10)

typedef struct SpillBuffer {
    Ledger *ledger;
    uint64_t size;
    uint64_t spilled; /* the bytes before this offset are in `file`, and the rest are in `tail` */
    char *tail;
    bool has_file;
    OsFile file;
} SpillBuffer;

/* A failure leaves the buffer's contents as they were. */
snug_status spill_buffer_append(SpillBuffer *buffer, const void *bytes, size_t count,
                                snug_error *error);
snug_status spill_buffer_read(const SpillBuffer *buffer, uint64_t offset, void *out, size_t count,
                              snug_error *error);
/* Writes the contents, which are UTF-8, as one JSON string. A failure cuts the string short. */
snug_status spill_buffer_write_json(const SpillBuffer *buffer, JsonWriter *json, const char *key,
                                    snug_error *error);
void spill_buffer_truncate(SpillBuffer *buffer, uint64_t size);
/* Frees the memory and closes the file. The buffer is then empty, and can be used again. */
void spill_buffer_release(SpillBuffer *buffer);

#endif
