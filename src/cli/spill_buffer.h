/* A growing array of bytes in a fixed amount of memory: what does not fit goes to a file without a
 * name, which only this process can read and which vanishes with it. Start one zeroed. */
#ifndef SNUG_CLI_SPILL_BUFFER_H
#define SNUG_CLI_SPILL_BUFFER_H

#include <stdint.h>

#include "snug.h"

#define SPILL_BUFFER_BYTES (128 << 10)

typedef struct SpillBuffer {
    uint64_t size;
    uint64_t spilled; /* the first so many bytes are in the file, and the rest in `tail` */
    char *tail;
    bool has_file;
    int descriptor;
} SpillBuffer;

/* A failure may have added a part of `bytes`. */
snug_status spill_buffer_append(SpillBuffer *buffer, const void *bytes, size_t count,
                                snug_error *error);
snug_status spill_buffer_read(const SpillBuffer *buffer, uint64_t offset, void *out, size_t count,
                              snug_error *error);
void spill_buffer_truncate(SpillBuffer *buffer, uint64_t size);
void spill_buffer_release(SpillBuffer *buffer);

#endif
