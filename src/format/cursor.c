#include "format/cursor.h"

#include "base/size.h"
#include "format/diagnosis.h"

#include <stdarg.h>
#include <stdio.h>

/* Pieces grow, because most headers are short and each read of a remote file is a request. */
#define FIRST_PIECE (32 * KIB)
#define LOCAL_PIECE (128 * KIB)
#define REMOTE_PIECE (4 * MIB)

snug_status cursor_open(Ledger *ledger, File *file, uint64_t offset, uint64_t allowance,
                        Cursor *cursor, snug_error *error) {
    *cursor = (Cursor){.file = file,
                       .position = offset,
                       .limit = size_min(file->size, size_add(offset, allowance)),
                       .allowance = allowance,
                       .capacity = file->descriptor < 0 ? REMOTE_PIECE : LOCAL_PIECE,
                       .piece = FIRST_PIECE,
                       .error = error};
    cursor->window = ledger_alloc(ledger, cursor->capacity);
    if (!cursor->window) {
        cursor->status = FAIL_MEMORY(ledger, "reading a header", error);
    }
    return cursor->status;
}

void cursor_close(Cursor *cursor) {
    ledger_free(cursor->window);
    cursor->window = NULL;
}

static void stop(Cursor *cursor, snug_status status) {
    cursor->status = status;
    cursor->window_end = 0;
}

static bool has_room(Cursor *cursor, uint64_t bytes) {
    const uint64_t end = size_add(cursor->position, bytes);
    if (cursor->status != SNUG_OK || end <= cursor->limit) {
        return cursor->status == SNUG_OK;
    }
    if (end > cursor->file->size) {
        stop(cursor, FAIL_CUT_OFF(cursor->file, "its header", end, cursor->error));
    } else {
        cursor_reject(cursor, "its header is longer than the limit of %s",
                      size_format(cursor->allowance).text);
    }
    return false;
}

static void refill(Cursor *cursor) {
    const size_t bytes = size_min(cursor->piece, cursor->limit - cursor->position);
    cursor->piece = size_min(cursor->piece * 4, cursor->capacity);
    cursor->window_start = cursor->position;
    cursor->window_end = cursor->position + bytes;
    const snug_status status =
        file_read(cursor->file, cursor->position, cursor->window, bytes, cursor->error);
    if (status != SNUG_OK) {
        stop(cursor, status);
    }
}

void cursor_read(Cursor *cursor, void *out, size_t bytes) {
    uint8_t *next = out;
    while (bytes > 0 && has_room(cursor, bytes)) {
        if (cursor->position >= cursor->window_end) {
            refill(cursor);
            continue;
        }
        const size_t taken = size_min(bytes, cursor->window_end - cursor->position);
        memcpy(next, cursor->window + (cursor->position - cursor->window_start), taken);
        cursor->position += taken;
        next += taken;
        bytes -= taken;
    }
    memset(next, 0, bytes);
}

void cursor_skip(Cursor *cursor, uint64_t bytes) {
    if (has_room(cursor, bytes)) {
        cursor->position += bytes;
    }
}

snug_status cursor_reject(Cursor *cursor, const char *format, ...) {
    if (cursor->status == SNUG_OK) {
        char cause[512];
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(cause, sizeof cause, format, arguments);
        va_end(arguments);
        stop(cursor, FAIL_DAMAGED(cursor->file, cursor->error, "%s", cause));
    }
    return cursor->status;
}
