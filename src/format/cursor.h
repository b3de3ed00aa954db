/* Reads a header front to back, in large pieces. The first failure sticks and later reads give
 * zeros, so a parser checks `status` once for each record. */
#ifndef SNUG_FORMAT_CURSOR_H
#define SNUG_FORMAT_CURSOR_H

#include "base/file.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "weights are used as they are stored");

typedef struct Cursor {
    File *file;
    uint64_t position; /* of the next byte */
    uint64_t limit;    /* a header that goes past this is refused */
    uint64_t allowance;
    uint8_t *window; /* holds the file's bytes [window_start, window_end) */
    uint64_t window_start, window_end;
    size_t capacity, piece;
    snug_status status;
    snug_error *error;
} Cursor;

/* The header starts at `offset` and may be `allowance` bytes long. Close it also on failure. */
snug_status cursor_open(Ledger *ledger, File *file, uint64_t offset, uint64_t allowance,
                        Cursor *cursor, snug_error *error);
void cursor_close(Cursor *cursor);

void cursor_read(Cursor *cursor, void *out, size_t bytes);
void cursor_skip(Cursor *cursor, uint64_t bytes);

/* An unsigned little-endian integer of at most 8 bytes. */
static inline uint64_t cursor_integer(Cursor *cursor, size_t bytes) {
    uint64_t number = 0;
    if (cursor->position + bytes <= cursor->window_end) {
        memcpy(&number, cursor->window + (cursor->position - cursor->window_start), bytes);
        cursor->position += bytes;
    } else {
        cursor_read(cursor, &number, bytes);
    }
    return number;
}

/* Fails with "<file> is damaged: <cause>" and the fix, unless it has already failed. Returns the
 * cursor's status. */
snug_status cursor_reject(Cursor *cursor, const char *format, ...) PRINTF_LIKE(2);

#endif
