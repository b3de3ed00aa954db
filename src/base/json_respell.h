/* Rewrites, in place and at the same length, what other programs write as JSON and YAJL misreads:
 *
 * - Python's NaN and Infinity become numbers. Only NaN's spelling keeps a capital E.
 * - The escape of half a surrogate pair becomes that of U+FFFD, since YAJL would join it with
 *   whatever escape follows. */
#ifndef SNUG_BASE_JSON_RESPELL_H
#define SNUG_BASE_JSON_RESPELL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The two escapes of a surrogate pair. */
#define JSON_PAIR_BYTES 12

/* Starts as zeros. */
typedef struct JsonRespelling {
    bool in_string, escaped;
    const char *expected, *replacement; /* the rest of a word; NULL outside one */
} JsonRespelling;

/* Returns how many bytes are done. The rest, fewer than JSON_PAIR_BYTES and none in the last piece,
 * must start the next piece. */
size_t json_respell(JsonRespelling *at, uint8_t *piece, size_t length, bool is_last);

#endif
