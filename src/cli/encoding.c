#include "encoding.h"

#include <stdlib.h>
#include <string.h>

#include "cli.h"

enum { HIGH_SURROGATE = 0xd800, LOW_SURROGATE = 0xdc00, SURROGATE_END = 0xe000 };

static bool is_character(uint32_t code) {
    return code <= 0x10ffff && (code < HIGH_SURROGATE || code >= SURROGATE_END);
}

static size_t encoded_length(uint32_t code) {
    return code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
}

/* Returns 0 where no valid character starts. */
static size_t character_length(const unsigned char *bytes, size_t available) {
    if (bytes[0] < 0x80)
        return 1;
    size_t length = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
    if (bytes[0] < 0xc0 || bytes[0] > 0xf7 || length > available)
        return 0;
    uint32_t code = bytes[0] & (0x7fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (bytes[i] & 0x3fu);
    }
    return is_character(code) && encoded_length(code) == length ? length : 0;
}

size_t encoding_valid_length(const char *text, size_t length) {
    size_t valid = 0;
    while (valid < length) {
        size_t step = character_length((const unsigned char *)text + valid, length - valid);
        if (step == 0)
            break;
        valid += step;
    }
    return valid;
}

static size_t put_character(char *out, uint32_t code) {
    static const unsigned char leads[] = {0, 0, 0xc0, 0xe0, 0xf0};
    size_t length = encoded_length(code);
    for (size_t i = length - 1; i > 0; i--, code >>= 6)
        out[i] = (char)(0x80 | (code & 0x3f));
    out[0] = (char)(leads[length] | code);
    return length;
}

typedef struct encoding {
    const char *mark;
    size_t mark_length, unit;
    bool big_endian;
} encoding;

/* UTF-16 without a mark shows in mostly ASCII text, where every other byte is zero. */
static bool has_zero_high_bytes(const owned_text *text, size_t high) {
    size_t zeros[2] = {0, 0};
    for (size_t i = 0; i < text->length; i++)
        zeros[i % 2] += text->bytes[i] == '\0';
    return text->length >= 4 && text->length % 2 == 0 && zeros[high] > text->length / 4 &&
           zeros[!high] <= zeros[high] / 16;
}

static encoding detect(const owned_text *text) {
    static const encoding marked[] = {
        {"\xef\xbb\xbf", 3, 1, false}, {"\xff\xfe\0\0", 4, 4, false}, {"\0\0\xfe\xff", 4, 4, true},
        {"\xff\xfe", 2, 2, false},     {"\xfe\xff", 2, 2, true},
    };
    for (size_t i = 0; i < sizeof marked / sizeof *marked; i++)
        if (text->length >= marked[i].mark_length &&
            memcmp(text->bytes, marked[i].mark, marked[i].mark_length) == 0)
            return marked[i];
    bool big_endian = has_zero_high_bytes(text, 0);
    return (encoding){"", 0, big_endian || has_zero_high_bytes(text, 1) ? 2 : 1, big_endian};
}

/* Past the end of the text, gives a value that is no character. */
static uint32_t take_unit(const owned_text *text, const encoding *from, size_t *position) {
    if (text->length - *position < from->unit)
        return UINT32_MAX;
    const unsigned char *bytes = (const unsigned char *)text->bytes + *position;
    uint32_t unit = 0;
    for (size_t i = 0; i < from->unit; i++)
        unit = unit << 8 | bytes[from->big_endian ? i : from->unit - 1 - i];
    *position += from->unit;
    return unit;
}

static uint32_t take_character(const owned_text *text, const encoding *from, size_t *position) {
    uint32_t code = take_unit(text, from, position);
    if (from->unit != 2 || code < HIGH_SURROGATE || code >= LOW_SURROGATE)
        return code;
    uint32_t low = take_unit(text, from, position);
    if (low < LOW_SURROGATE || low >= SURROGATE_END)
        return UINT32_MAX;
    return 0x10000 + ((code - HIGH_SURROGATE) << 10) + (low - LOW_SURROGATE);
}

snug_status encoding_to_utf8(owned_text *text, const char *source, snug_error *error) {
    encoding from = detect(text);
    if (from.unit == 1) {
        text->length -= from.mark_length;
        memmove(text->bytes, text->bytes + from.mark_length, text->length);
        return SNUG_OK;
    }
    owned_text converted = {malloc(text->length / 2 * 3 + 1), 0};
    if (!converted.bytes)
        return CLI_FAIL(error, SNUG_NO_FIT, "out of memory while reading %s", source);
    for (size_t position = from.mark_length; position < text->length;) {
        size_t start = position;
        uint32_t code = take_character(text, &from, &position);
        if (!is_character(code)) {
            free(converted.bytes);
            return CLI_FAIL(error, SNUG_BAD_USAGE,
                            "%s starts as UTF-%zu but is damaged at byte %zu; save it as UTF-8",
                            source, 8 * from.unit, start);
        }
        converted.length += put_character(converted.bytes + converted.length, code);
    }
    free(text->bytes);
    *text = converted;
    return SNUG_OK;
}
