#include "base/utf8.h"

#include <utf8proc.h>

Utf8Char utf8_read_multibyte(const char *text, size_t length) {
    const uint8_t lead = (uint8_t)text[0];
    if (lead < 0xc2 || lead > 0xf4) {
        return (Utf8Char){UTF8_BROKEN, 1};
    }
    const uint32_t needed = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    uint8_t lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    int32_t code = lead & (0x7f >> needed);
    for (uint32_t i = 1; i < needed; i++) {
        if (i == length) {
            return (Utf8Char){UTF8_CUT_OFF, i};
        }
        const uint8_t next = (uint8_t)text[i];
        if (next < lowest || next > highest) {
            return (Utf8Char){UTF8_BROKEN, i};
        }
        code = code << 6 | (next & 0x3f);
        lowest = 0x80;
        highest = 0xbf;
    }
    return (Utf8Char){code, needed};
}

Utf8Char utf8_read_last(TextView text) {
    size_t length = 1;
    while (length < 4 && length < text.length && utf8_continues(text.data[text.length - length])) {
        length++;
    }
    const Utf8Char last = utf8_read(text.data + text.length - length, length);
    return last.length == length ? last : (Utf8Char){UTF8_BROKEN, 1};
}

size_t utf8_valid_length(TextView text) {
    size_t at = 0;
    while (at < text.length) {
        const Utf8Char next = utf8_read(text.data + at, text.length - at);
        if (next.code < 0) {
            break;
        }
        at += next.length;
    }
    return at;
}

bool utf8_is_valid(TextView text) {
    return utf8_valid_length(text) == text.length;
}

size_t utf8_count(TextView text) {
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++) {
        count += !utf8_continues(text.data[i]);
    }
    return count;
}

size_t utf8_write(int32_t code, char *out) {
    return (size_t)utf8proc_encode_char(code, (utf8proc_uint8_t *)out);
}
