/* Most tokens are letters and the like, and most strings take any run of those. Knowing that, a
 * mask need not read such tokens. */
#ifndef SNUG_GRAMMAR_FREE_RUN_H
#define SNUG_GRAMMAR_FREE_RUN_H

#include <stdint.h>

#define EVERY_SORT 0xff
#define PUNCTUATION_SORT 64

/* Up to `length` characters of these sorts surely may follow. */
typedef struct FreeRun {
    uint32_t length;
    uint8_t sorts;
} FreeRun;

/* A bit for each sort of plain character. It is 0 for one that may end a string, a line or a text
 * before a marker, and for a broken one. */
static inline uint8_t plain_sort(int32_t code) {
    if (code < ' ' || code == '"' || code == '\\' || code == '<' || code == '[' || code == 0x2028 ||
        code == 0x2029) {
        return 0;
    }
    if ((code | 0x20) >= 'a' && (code | 0x20) <= 'z') {
        return code >= 'a' ? 1 : 2;
    }
    if (code >= '0' && code <= '9') {
        return 4;
    }
    return code == ' '   ? 8
           : code == '_' ? 16
           : code == '-' ? 32
           : code < 0x80 ? PUNCTUATION_SORT
                         : 128;
}

#endif
