/* UTF-8 as the Unicode standard defines it: no surrogates, no overlong forms. */
#ifndef SNUG_TEXT_UTF8_H
#define SNUG_TEXT_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Bytes that someone else owns. They may hold NULs. */
typedef struct text_view {
    const char *data;
    size_t length;
} text_view;

#define TEXT_LITERAL(literal) ((text_view){(literal), sizeof(literal) - 1})
#define UTF8_REPLACEMENT "\xef\xbf\xbd"

enum { UTF8_BROKEN = -1, UTF8_CUT_OFF = -2 };

typedef struct utf8_char {
    int32_t code;    /* or one of the two above */
    uint32_t length; /* at least 1; if broken, the bytes that one U+FFFD stands for */
} utf8_char;

utf8_char utf8_read_multibyte(const char *text, size_t length);

/* The first character of a text that is not empty. */
static inline utf8_char utf8_read(const char *text, size_t length) {
    const uint8_t lead = (uint8_t)text[0];
    return lead < 0x80 ? (utf8_char){lead, 1} : utf8_read_multibyte(text, length);
}

/* The last character of a text that is not empty. */
utf8_char utf8_read_last(text_view text);
/* The length of the longest start of `text` that is valid. */
size_t utf8_valid_length(text_view text);
/* Writes up to 4 bytes, and returns how many. */
size_t utf8_write(int32_t code, char *out);

text_view text_of(const char *string);
bool text_equals(text_view a, text_view b);
bool text_starts_with(text_view text, text_view start);

static inline text_view text_slice(text_view text, size_t start, size_t end) {
    return (text_view){text.data + start, end - start};
}

#endif
