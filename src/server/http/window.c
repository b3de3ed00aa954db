#include "server/http/window.h"

#include "base/size.h"
#include "base/utf8.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void put_bytes(Window *out, const char *bytes, size_t length) {
    const size_t from = size_max(out->length, out->start);
    const size_t to = size_min(out->length + length, out->start + out->capacity);
    if (from < to) {
        memcpy(out->data + (from - out->start), bytes + (from - out->length), to - from);
    }
    out->length += length;
}

void put(Window *out, const char *text) {
    put_bytes(out, text, strlen(text));
}

void put_format(Window *out, const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    put(out, text);
}

/* Some clients split a stream at every character that Unicode calls a line's end. */
static bool may_end_line(int32_t code) {
    return code < ' ' || code == 0x85 || code == 0x2028 || code == 0x2029;
}

void put_escaped(Window *out, const char *text, size_t length) {
    for (size_t at = 0; at < length;) {
        const Utf8Char next = utf8_read(text + at, length - at);
        const int32_t code = next.code;
        if (code < 0) {
            put_format(out, "\\\\x%02x", (uint8_t)text[at]);
        } else if (code == '"' || code == '\\' || code == '\n') {
            put_bytes(out, (char[]){'\\', code == '\n' ? 'n' : (char)code}, 2);
        } else if (may_end_line(code)) {
            put_format(out, "\\u%04x", (unsigned)code);
        } else {
            put_bytes(out, text + at, next.length);
        }
        at += code < 0 ? 1 : next.length;
    }
}

void put_string(Window *out, const char *text) {
    if (text == NULL) {
        put(out, "null");
        return;
    }
    put(out, "\"");
    put_escaped(out, text, strlen(text));
    put(out, "\"");
}
