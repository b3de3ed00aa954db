/* UTF-8 as the Unicode standard defines it: no surrogates, no overlong forms. */
#ifndef SNUG_BASE_UTF8_H
#define SNUG_BASE_UTF8_H

#include "base/text_view.h"

#include <stdint.h>

#define UTF8_REPLACEMENT "\xef\xbf\xbd"

enum { UTF8_BROKEN = -1, UTF8_CUT_OFF = -2 };

typedef struct Utf8Char {
    int32_t code;    /* a code point, UTF8_BROKEN or UTF8_CUT_OFF */
    uint32_t length; /* at least 1; if broken, the bytes that one U+FFFD stands for */
} Utf8Char;

Utf8Char utf8_read_multibyte(const char *text, size_t length);

/* The first character of a text that is not empty. */
static inline Utf8Char utf8_read(const char *text, size_t length) {
    const uint8_t lead = (uint8_t)text[0];
    return lead < 0x80 ? (Utf8Char){lead, 1} : utf8_read_multibyte(text, length);
}

/* Whether `byte` is a continuation byte, which cannot start a character. */
static inline bool utf8_continues(char byte) {
    return ((uint8_t)byte & 0xc0) == 0x80;
}

/* The last character of a text that is not empty. */
Utf8Char utf8_read_last(TextView text);
/* The length of the longest prefix of `text` that is valid. */
size_t utf8_valid_length(TextView text);
bool utf8_is_valid(TextView text);
/* How many characters start in `text`. */
size_t utf8_count(TextView text);
/* Encodes a code point in up to 4 bytes, and returns their number. */
size_t utf8_write(int32_t code, char *out);

#endif
