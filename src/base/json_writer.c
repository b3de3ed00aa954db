#include "base/json_writer.h"

#include "base/utf8.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void put(const JsonWriter *writer, const char *text) {
    writer->write(writer->sink, text, strlen(text));
}

static void begin_value(JsonWriter *writer, const char *key) {
    if (writer->needs_comma) {
        put(writer, ",");
    }
    if (key != NULL) {
        put(writer, "\"");
        json_append_string(writer, text_of(key));
        put(writer, "\":");
    }
    writer->needs_comma = true;
}

static void open_container(JsonWriter *writer, const char *key, const char *bracket) {
    begin_value(writer, key);
    put(writer, bracket);
    writer->needs_comma = false;
}

static void close_container(JsonWriter *writer, const char *bracket) {
    put(writer, bracket);
    writer->needs_comma = true;
}

void json_open_object(JsonWriter *writer, const char *key) {
    open_container(writer, key, "{");
}

void json_close_object(JsonWriter *writer) {
    close_container(writer, "}");
}

void json_open_array(JsonWriter *writer, const char *key) {
    open_container(writer, key, "[");
}

void json_close_array(JsonWriter *writer) {
    close_container(writer, "]");
}

void json_open_string(JsonWriter *writer, const char *key) {
    open_container(writer, key, "\"");
}

void json_close_string(JsonWriter *writer) {
    close_container(writer, "\"");
}

static bool needs_escape(const JsonWriter *writer, int32_t code) {
    return code < ' ' || code == '"' || code == '\\' ||
           (writer->escapes_line_breaks && (code == 0x85 || code == 0x2028 || code == 0x2029));
}

/* `code` is negative if `first_byte` does not start a valid character. */
static void put_escape(const JsonWriter *writer, int32_t code, uint8_t first_byte) {
    static const char characters[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *known = code > 0 && code < 0x80 ? strchr(characters, code) : NULL;
    char escape[16] = "\\ufffd";
    if (known != NULL) {
        (void)snprintf(escape, sizeof escape, "\\%c", letters[known - characters]);
    } else if (code >= 0) {
        (void)snprintf(escape, sizeof escape, "\\u%04X", (unsigned)code);
    } else if (writer->spells_invalid_bytes) {
        (void)snprintf(escape, sizeof escape, "\\\\x%02x", first_byte);
    }
    put(writer, escape);
}

void json_append_string(JsonWriter *writer, TextView part) {
    size_t written = 0;
    for (size_t at = 0; at < part.length;) {
        const Utf8Char next = utf8_read(part.data + at, part.length - at);
        const size_t end = at + (next.code < 0 ? 1 : next.length);
        if (needs_escape(writer, next.code)) {
            writer->write(writer->sink, part.data + written, at - written);
            put_escape(writer, next.code, (uint8_t)part.data[at]);
            written = end;
        }
        at = end;
    }
    if (written < part.length) {
        writer->write(writer->sink, part.data + written, part.length - written);
    }
}

void json_write_text(JsonWriter *writer, const char *key, TextView value) {
    json_open_string(writer, key);
    json_append_string(writer, value);
    json_close_string(writer);
}

void json_write_string(JsonWriter *writer, const char *key, const char *value) {
    if (value != NULL) {
        json_write_text(writer, key, text_of(value));
    } else {
        json_write_null(writer, key);
    }
}

void json_write_formatted(JsonWriter *writer, const char *key, const char *format, ...) {
    char value[256];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    begin_value(writer, key);
    put(writer, value);
}

void json_write_null(JsonWriter *writer, const char *key) {
    json_write_formatted(writer, key, "null");
}

void json_write_bool(JsonWriter *writer, const char *key, bool value) {
    json_write_formatted(writer, key, "%s", value ? "true" : "false");
}

void json_write_count(JsonWriter *writer, const char *key, uint64_t value) {
    json_write_formatted(writer, key, "%" PRIu64, value);
}

void json_write_integer(JsonWriter *writer, const char *key, int64_t value) {
    json_write_formatted(writer, key, "%" PRId64, value);
}

void json_write_real(JsonWriter *writer, const char *key, double value, int digits) {
    if (isfinite(value)) {
        json_write_formatted(writer, key, "%.*g", digits, value);
    } else {
        json_write_null(writer, key);
    }
}
