#include "cli/chat/spill_buffer.h"

#include "base/size.h"
#include "base/utf8.h"
#include "cli/cli.h"
#include "os/output_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Opens the buffer's temporary file, and returns 0 or an errno value. /var/tmp comes before /tmp,
 * which is often in memory. /dev/shm is for a read-only container. */
static int open_file(SpillBuffer *buffer) {
    const char *const folders[] = {getenv("TMPDIR"), "/var/tmp", "/tmp", "/dev/shm"};
    int code = ENOENT;
    for (size_t i = 0; i < COUNT_OF(folders) && code != 0; i++) {
        if (folders[i] && *folders[i]) {
            code = os_output_open_temporary(folders[i], &buffer->file);
        }
    }
    buffer->has_file = code == 0;
    return code;
}

static snug_status spill(SpillBuffer *buffer, snug_error *error) {
    int code = buffer->has_file ? 0 : open_file(buffer);
    if (code == 0) {
        code = os_file_write(buffer->file, buffer->spilled, buffer->tail, SPILL_BUFFER_BYTES);
    }
    if (code != 0) {
        return FAIL(error, SNUG_FAILED,
                    "cannot keep the conversation in a temporary file: %s. Free some disk "
                    "space, or start again with TMPDIR set to a folder that has room",
                    strerror(code));
    }
    buffer->spilled += SPILL_BUFFER_BYTES;
    return SNUG_OK;
}

snug_status spill_buffer_append(SpillBuffer *buffer, const void *bytes, size_t count,
                                snug_error *error) {
    if (!buffer->tail && !(buffer->tail = ledger_alloc(buffer->ledger, SPILL_BUFFER_BYTES))) {
        return FAIL_OUT_OF_MEMORY(error);
    }
    for (size_t done = 0, step; done < count; done += step) {
        if (buffer->size - buffer->spilled == SPILL_BUFFER_BYTES &&
            spill(buffer, error) != SNUG_OK) {
            spill_buffer_truncate(buffer, buffer->size - done);
            return SNUG_FAILED;
        }
        const size_t held = buffer->size - buffer->spilled;
        step = size_min(count - done, SPILL_BUFFER_BYTES - held);
        memcpy(buffer->tail + held, (const char *)bytes + done, step);
        buffer->size += step;
    }
    return SNUG_OK;
}

snug_status spill_buffer_read(const SpillBuffer *buffer, uint64_t offset, void *out, size_t count,
                              snug_error *error) {
    const size_t in_file = size_min(count, size_sub(buffer->spilled, offset));
    size_t got = 0;
    const int code =
        in_file > 0 ? os_file_read(buffer->file, offset, out, in_file, in_file, &got) : 0;
    if (got < in_file) {
        return FAIL(error, SNUG_FAILED,
                    "cannot read the conversation back from its temporary file: %s",
                    strerror(code != 0 ? code : EIO));
    }
    if (in_file < count) {
        memcpy((char *)out + in_file, buffer->tail + (offset + in_file - buffer->spilled),
               count - in_file);
    }
    return SNUG_OK;
}

snug_status spill_buffer_write_json(const SpillBuffer *buffer, JsonWriter *json, const char *key,
                                    snug_error *error) {
    char bytes[4096];
    snug_status status = SNUG_OK;
    json_open_string(json, key);
    for (uint64_t offset = 0; offset < buffer->size;) {
        TextView chunk = {bytes, size_min(buffer->size - offset, sizeof bytes)};
        status = spill_buffer_read(buffer, offset, bytes, chunk.length, error);
        if (status != SNUG_OK) {
            break;
        }
        /* A character that the chunk's end cuts in two starts the next chunk. */
        chunk.length = size_max(utf8_valid_length(chunk), 1);
        json_append_string(json, chunk);
        offset += chunk.length;
    }
    json_close_string(json);
    return status;
}

void spill_buffer_truncate(SpillBuffer *buffer, uint64_t size) {
    buffer->size = size;
    buffer->spilled = size_min(buffer->spilled, size);
}

void spill_buffer_release(SpillBuffer *buffer) {
    if (buffer->has_file) {
        (void)os_file_close(buffer->file);
    }
    ledger_free(buffer->tail);
    *buffer = (SpillBuffer){.ledger = buffer->ledger};
}
