/* Reads a header front to back, in large pieces. The first failure sticks and later reads give
 * zeros, so a parser checks `status` once for each record. */
#ifndef SNUG_FORMAT_CURSOR_H
#define SNUG_FORMAT_CURSOR_H

#include "base/file.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "weights are used as they are stored");

typedef struct cursor {
    file *source;
    uint64_t position; /* of the next byte */
    uint64_t limit;    /* a header that goes past this is refused */
    uint64_t allowance;
    uint8_t *window; /* holds the file's bytes [window_start, window_end) */
    uint64_t window_start, window_end;
    size_t capacity, piece;
    snug_status status;
    snug_error *error;
} cursor;

/* The header starts at `offset` and may be `allowance` bytes long. Close it also on failure. */
snug_status cursor_open(ledger *book, file *source, uint64_t offset, uint64_t allowance,
                        cursor *input, snug_error *error);
void cursor_close(cursor *input);

void cursor_read(cursor *input, void *out, size_t bytes);
void cursor_skip(cursor *input, uint64_t bytes);

/* An unsigned little-endian integer of at most 8 bytes. */
static inline uint64_t cursor_integer(cursor *input, size_t bytes) {
    uint64_t number = 0;
    if (input->position + bytes <= input->window_end) {
        memcpy(&number, input->window + (input->position - input->window_start), bytes);
        input->position += bytes;
    } else {
        cursor_read(input, &number, bytes);
    }
    return number;
}

/* Fails with "<file> is damaged: <cause>" and the fix, unless it has already failed. Returns the
 * cursor's status. */
snug_status cursor_reject(cursor *input, const char *format, ...) PRINTF_LIKE(2);

#endif
