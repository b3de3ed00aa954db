#include "format/parsing.h"

#include "base/size.h"
#include "format/diagnosis.h"

#include <stdarg.h>
#include <stdio.h>

/* A cursor's reads start small and grow to the local or the remote size, because most headers are
 * short and each read of a remote file is an HTTP request. */
#define FIRST_READ_BYTES (32 * KIB)
#define LOCAL_READ_BYTES (128 * KIB)
#define REMOTE_READ_BYTES (4 * MIB)

Cursor cursor_open(Ledger *ledger, File *file, uint64_t offset, uint64_t max_bytes,
                   snug_error *error) {
    Cursor cursor = {.file = file,
                     .position = offset,
                     .limit = size_min(file->size, size_add(offset, max_bytes)),
                     .max_bytes = max_bytes,
                     .capacity = file_is_local(file) ? LOCAL_READ_BYTES : REMOTE_READ_BYTES,
                     .read_bytes = FIRST_READ_BYTES,
                     .error = error};
    cursor.window = ledger_alloc(ledger, cursor.capacity);
    cursor.status = cursor.window ? SNUG_OK : FAIL_MEMORY(ledger, "reading a header", error);
    return cursor;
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
                      size_format(cursor->max_bytes).text);
    }
    return false;
}

static void refill(Cursor *cursor) {
    const size_t bytes = size_min(cursor->read_bytes, cursor->limit - cursor->position);
    cursor->read_bytes = size_min(cursor->read_bytes * 4, cursor->capacity);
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

#define QUOTA_BYTES (40 * MIB)

static bool note_refusal(Ledger *ledger, uint64_t total) {
    (void)total;
    ((Quota *)ledger)->is_exhausted = true;
    return false;
}

void quota_open(Quota *quota, Ledger *parent) {
    const uint64_t limit = size_min(QUOTA_BYTES, size_sub(parent->limit, parent->used));
    *quota = (Quota){{.limit = limit, .raise_limit = note_refusal}, .parent = parent};
}

snug_status quota_close(Quota *quota, const File *file, snug_status status, snug_error *error) {
    if (status != SNUG_OK && (status != SNUG_NO_FIT || !quota->is_exhausted)) {
        return status;
    }
    if (status != SNUG_OK && quota->ledger.limit == QUOTA_BYTES) {
        return FAIL_DAMAGED(file, error, "parsing it takes more than the limit of %s",
                            size_format(QUOTA_BYTES).text);
    }
    if (status != SNUG_OK || !ledger_charge(quota->parent, quota->ledger.peak)) {
        return FAIL_MEMORY(quota->parent, file->path, error);
    }
    /* The charge served only to raise the parent's recorded peak. */
    ledger_refund(quota->parent, quota->ledger.peak);
    return status;
}

snug_status quota_visit_json(Ledger *ledger, File *file, uint64_t offset, uint64_t bytes,
                             const JsonVisitor *visitor, snug_error *error) {
    Quota quota;
    quota_open(&quota, ledger);
    Arena tree = {.ledger = &quota.ledger};
    const Value *root;
    const snug_status status = json_read(&tree, file, offset, bytes, visitor, &root, error);
    arena_release(&tree);
    return quota_close(&quota, file, status, error);
}
