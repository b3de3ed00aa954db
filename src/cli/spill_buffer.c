#include "cli/spill_buffer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "cli/cli.h"
#include "os/fs.h"
#include "os/output_file.h"

/* Those on a disk come first: /tmp is often kept in memory, and a read-only container has only
 * /dev/shm. Returns an errno value. */
static int open_file(SpillBuffer *buffer) {
    const char *const folders[] = {getenv("TMPDIR"), "/var/tmp", "/tmp", "/dev/shm"};
    int code = ENOENT;
    for (size_t i = 0; i < COUNT_OF(folders) && code != 0; i++) {
        if (folders[i] && *folders[i]) {
            code = output_file_open_temporary(folders[i], &buffer->descriptor);
        }
    }
    buffer->has_file = code == 0;
    return code;
}

static snug_status spill(SpillBuffer *buffer, snug_error *error) {
    int code = buffer->has_file ? 0 : open_file(buffer);
    if (code == 0) {
        code = fs_write(buffer->descriptor, buffer->spilled, buffer->tail, SPILL_BUFFER_BYTES);
    }
    if (code != 0) {
        return CLI_FAIL(error, SNUG_FAILED,
                        "cannot keep the conversation in a temporary file: %s. Free some disk "
                        "space, or start again with TMPDIR set to a folder that has room",
                        strerror(code));
    }
    buffer->spilled += SPILL_BUFFER_BYTES;
    return SNUG_OK;
}

snug_status spill_buffer_append(SpillBuffer *buffer, const void *bytes, size_t count,
                                snug_error *error) {
    if (!buffer->tail && !(buffer->tail = malloc(SPILL_BUFFER_BYTES))) {
        return CLI_FAIL_MEMORY(error);
    }
    for (size_t done = 0, step; done < count; done += step) {
        if (buffer->size - buffer->spilled == SPILL_BUFFER_BYTES) {
            TRY(spill(buffer, error));
        }
        size_t held = buffer->size - buffer->spilled;
        step = size_min(count - done, SPILL_BUFFER_BYTES - held);
        memcpy(buffer->tail + held, (const char *)bytes + done, step);
        buffer->size += step;
    }
    return SNUG_OK;
}

snug_status spill_buffer_read(const SpillBuffer *buffer, uint64_t offset, void *out, size_t count,
                              snug_error *error) {
    size_t done = 0;
    while (done < count && offset + done < buffer->spilled) {
        ssize_t got =
            pread(buffer->descriptor, (char *)out + done,
                  size_min(count - done, buffer->spilled - offset - done), (off_t)(offset + done));
        if (got <= 0) {
            return CLI_FAIL(error, SNUG_FAILED,
                            "cannot read the conversation back from its temporary file: %s",
                            strerror(got < 0 ? errno : EIO));
        }
        done += (size_t)got;
    }
    if (done < count) {
        memcpy((char *)out + done, buffer->tail + (offset + done - buffer->spilled), count - done);
    }
    return SNUG_OK;
}

void spill_buffer_truncate(SpillBuffer *buffer, uint64_t size) {
    buffer->size = size;
    buffer->spilled = size_min(buffer->spilled, size);
}

void spill_buffer_release(SpillBuffer *buffer) {
    if (buffer->has_file) {
        close(buffer->descriptor);
    }
    free(buffer->tail);
    *buffer = (SpillBuffer){0};
}
