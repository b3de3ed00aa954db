#include "base/encoding.h"

#include "base/size.h"
#include "base/utf8.h"

#include <errno.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* UTF-32LE is tested first, because its byte order mark starts with that of UTF-16LE. */
enum { UTF32_LITTLE, UTF32_BIG, UTF16_LITTLE, UTF16_BIG, UTF8, ENCODING_COUNT };

static const struct {
    TextEncoding encoding;
    const char *mark;
} marked[ENCODING_COUNT] = {
    [UTF32_LITTLE] = {{"UTF-32LE", 4, 4}, "\xff\xfe\0\0"},
    [UTF32_BIG] = {{"UTF-32BE", 4, 4}, "\0\0\xfe\xff"},
    [UTF16_LITTLE] = {{"UTF-16LE", 2, 2}, "\xff\xfe"},
    [UTF16_BIG] = {{"UTF-16BE", 2, 2}, "\xfe\xff"},
    [UTF8] = {{"UTF-8", 1, 3}, "\xef\xbb\xbf"},
};

TextEncoding encoding_detect(TextView text, bool is_whole) {
    for (size_t i = 0; i < ENCODING_COUNT; i++) {
        if (text_starts_with(text, (TextView){marked[i].mark, marked[i].encoding.mark_bytes})) {
            return marked[i].encoding;
        }
    }
    /* In UTF-16 that is mostly ASCII, most high bytes are zero and few low bytes are. */
    const size_t length = is_whole ? text.length : size_min(text.length, 2);
    size_t zeros[2] = {0, 0};
    for (size_t i = 0; i < length; i++) {
        zeros[i % 2] += text.data[i] == '\0';
    }
    const size_t high = zeros[1] > zeros[0];
    const bool is_utf16 =
        length % 2 == 0 && zeros[high] > length / 4 && zeros[!high] <= zeros[high] / 4;
    return is_utf16 ? (TextEncoding){marked[high ? UTF16_LITTLE : UTF16_BIG].encoding.name, 2, 0}
                    : ENCODING_UTF8;
}

/* UTF-8 does not go through iconv, whose glibc version accepts code points above U+10FFFF. */
static Decoded copy_utf8(TextView text, char *out, size_t capacity) {
    const size_t valid = utf8_valid_length(text_slice(text, 0, size_min(text.length, capacity)));
    memmove(out, text.data, valid);
    const Utf8Char next =
        valid < text.length ? utf8_read(text.data + valid, text.length - valid) : (Utf8Char){0};
    return (Decoded){valid, valid, next.code < 0 ? next.length : 0, next.code == UTF8_CUT_OFF};
}

snug_status encoding_decode(TextEncoding encoding, TextView text, char *out, size_t capacity,
                            Decoded *decoded, snug_error *error) {
    *decoded = (Decoded){0};
    if (text.length == 0) {
        return SNUG_OK;
    }
    if (encoding.unit_bytes == 1) {
        *decoded = copy_utf8(text, out, capacity);
        return SNUG_OK;
    }
    iconv_t converter = iconv_open("UTF-8", encoding.name);
    if ((intptr_t)converter == -1) {
        return FAIL(error, SNUG_FAILED,
                    "this system cannot convert %s (%s). Save the text as UTF-8", encoding.name,
                    strerror(errno));
    }
    char *in = (char *)text.data;
    size_t in_left = text.length, out_left = capacity;
    const int code = iconv(converter, &in, &in_left, &out, &out_left) == (size_t)-1 ? errno : 0;
    (void)iconv_close(converter);
    *decoded = (Decoded){text.length - in_left, capacity - out_left, .is_cut_off = code == EINVAL};
    decoded->invalid_bytes = code == EINVAL ? in_left : code == EILSEQ ? encoding.unit_bytes : 0;
    return SNUG_OK;
}

void text_position_advance(TextPosition *position, TextView passed) {
    for (const char *end; (end = memchr(passed.data, '\n', passed.length)) != NULL;) {
        *position = (TextPosition){position->line + 1, 0};
        passed = text_slice(passed, (size_t)(end - passed.data) + 1, passed.length);
    }
    position->column += utf8_count(passed);
}

ByteExplanation text_explain_byte(TextPosition position, uint8_t byte) {
    ByteExplanation explanation;
    (void)snprintf(explanation.text, sizeof explanation.text,
                   "line %" PRIu64 " has the byte 0x%02x at column %" PRIu64
                   ". Convert the text to UTF-8 from the encoding that it has, for example with "
                   "`iconv -f WINDOWS-1252 -t UTF-8`",
                   position.line + 1, byte, position.column + 1);
    return explanation;
}
