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
static int open_file(spill_buffer *store) {
    const char *const folders[] = {getenv("TMPDIR"), "/var/tmp", "/tmp", "/dev/shm"};
    int code = ENOENT;
    for (size_t i = 0; i < COUNT_OF(folders) && code != 0; i++)
        if (folders[i] && *folders[i])
            code = output_file_open_temporary(folders[i], &store->descriptor);
    store->has_file = code == 0;
    return code;
}

static snug_status spill(spill_buffer *store, snug_error *error) {
    int code = store->has_file ? 0 : open_file(store);
    if (code == 0)
        code = fs_write(store->descriptor, store->spilled, store->tail, SPILL_BUFFER_BYTES);
    if (code != 0)
        return CLI_FAIL(error, SNUG_FAILED,
                        "cannot keep the conversation in a temporary file: %s. Free some disk "
                        "space, or start again with TMPDIR set to a folder that has room",
                        strerror(code));
    store->spilled += SPILL_BUFFER_BYTES;
    return SNUG_OK;
}

snug_status spill_buffer_append(spill_buffer *store, const void *bytes, size_t count,
                                snug_error *error) {
    if (!store->tail && !(store->tail = malloc(SPILL_BUFFER_BYTES)))
        return CLI_FAIL_MEMORY(error);
    for (size_t done = 0, step; done < count; done += step) {
        if (store->size - store->spilled == SPILL_BUFFER_BYTES)
            TRY(spill(store, error));
        size_t held = store->size - store->spilled;
        step = size_min(count - done, SPILL_BUFFER_BYTES - held);
        memcpy(store->tail + held, (const char *)bytes + done, step);
        store->size += step;
    }
    return SNUG_OK;
}

snug_status spill_buffer_read(const spill_buffer *store, uint64_t offset, void *out, size_t count,
                              snug_error *error) {
    size_t done = 0;
    while (done < count && offset + done < store->spilled) {
        ssize_t got =
            pread(store->descriptor, (char *)out + done,
                  size_min(count - done, store->spilled - offset - done), (off_t)(offset + done));
        if (got <= 0)
            return CLI_FAIL(error, SNUG_FAILED,
                            "cannot read the conversation back from its temporary file: %s",
                            strerror(got < 0 ? errno : EIO));
        done += (size_t)got;
    }
    if (done < count)
        memcpy((char *)out + done, store->tail + (offset + done - store->spilled), count - done);
    return SNUG_OK;
}

void spill_buffer_truncate(spill_buffer *store, uint64_t size) {
    store->size = size;
    store->spilled = size_min(store->spilled, size);
}

void spill_buffer_release(spill_buffer *store) {
    if (store->has_file)
        close(store->descriptor);
    free(store->tail);
    *store = (spill_buffer){0};
}
