/* What every parser of an untrusted header needs: bounded reads and bounded memory. */
#ifndef SNUG_FORMAT_PARSING_H
#define SNUG_FORMAT_PARSING_H

#include "base/file.h"
#include "base/json.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "weights are used as they are stored");

/* Reads a header front to back through a buffer. The first failure sticks and later reads give
 * zeros, so a parser checks `status` once for each record. */
typedef struct Cursor {
    File *file;
    uint64_t position; /* the offset in the file of the next byte to read */
    uint64_t limit;    /* a header that goes past this offset is refused */
    uint64_t max_bytes;
    uint8_t *window; /* holds the file's bytes [window_start, window_end) */
    uint64_t window_start, window_end;
    size_t capacity, read_bytes; /* the sizes of `window` and of the next read */
    snug_status status;
    snug_error *error;
} Cursor;

/* The header starts at `offset`, and has at most `max_bytes`. Errors go to Cursor.status. */
Cursor cursor_open(Ledger *ledger, File *file, uint64_t offset, uint64_t max_bytes,
                   snug_error *error);
void cursor_close(Cursor *cursor);

void cursor_read(Cursor *cursor, void *out, size_t bytes);
void cursor_skip(Cursor *cursor, uint64_t bytes);

/* Reads an unsigned little-endian integer of at most 8 bytes. */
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

/* Sets and returns `cursor->status`: "<file> is damaged: <cause>", unless it has failed before. */
snug_status cursor_reject(Cursor *cursor, const char *format, ...) PRINTF_LIKE(2);

/* Working memory for parsing one header. The cap is far below any budget, so an absurd header is
 * refused early, and as damaged rather than as too large for the machine. */
typedef struct Quota {
    Ledger ledger; /* the parser allocates from this ledger, which comes first for a cast */
    Ledger *parent;
    bool is_exhausted; /* the ledger has refused an allocation */
} Quota;

void quota_open(Quota *quota, Ledger *parent);

/* Returns the parse's `status`, but reports a parse that exceeded the cap as a damaged file. */
snug_status quota_close(Quota *quota, const File *file, snug_status status, snug_error *error);

/* Runs json_read with a Quota's memory cap. Only `visitor` sees the values; no tree is kept. */
snug_status quota_visit_json(Ledger *ledger, File *file, uint64_t offset, uint64_t bytes,
                             const JsonVisitor *visitor, snug_error *error);

/* For qsort and bsearch over strings, or over structs whose first member is a string. */
static inline int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

#endif
