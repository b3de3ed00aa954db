/* Writes compact JSON to a callback as it is built. A writer allocates nothing and holds no text,
 * so a copy of the struct can resume from the same place. Start one as
 * (JsonWriter){.write = callback, .sink = its_context}. */
#ifndef SNUG_BASE_JSON_WRITER_H
#define SNUG_BASE_JSON_WRITER_H

#include "base/error.h"
#include "base/text_view.h"

typedef struct JsonWriter {
    void (*write)(void *sink, const char *bytes, size_t length);
    void *sink;
    /* A byte that is not UTF-8 becomes the four characters \xNN, instead of U+FFFD. */
    bool spells_invalid_bytes;
    /* U+0085, U+2028 and U+2029 are escaped, since some clients split lines there. */
    bool escapes_line_breaks;
    bool needs_comma; /* a value has just ended; clear this to start another document */
} JsonWriter;

/* In every call below, `key` names a member of an object. It is NULL in an array and at the top. */
void json_open_object(JsonWriter *writer, const char *key);
void json_close_object(JsonWriter *writer);
void json_open_array(JsonWriter *writer, const char *key);
void json_close_array(JsonWriter *writer);

void json_write_null(JsonWriter *writer, const char *key);
void json_write_bool(JsonWriter *writer, const char *key, bool value);
void json_write_count(JsonWriter *writer, const char *key, uint64_t value);
void json_write_integer(JsonWriter *writer, const char *key, int64_t value);
/* Writes `digits` significant digits, at most 17. Infinities and NaN become null. */
void json_write_real(JsonWriter *writer, const char *key, double value, int digits);
/* A NULL `value` is written as JSON's null. */
void json_write_string(JsonWriter *writer, const char *key, const char *value);
void json_write_text(JsonWriter *writer, const char *key, TextView value);
/* Writes a value of up to 255 bytes that the format spells as JSON, such as "%.3f" or "[]". */
void json_write_formatted(JsonWriter *writer, const char *key, const char *format, ...)
    PRINTF_LIKE(3);

/* These three calls write one string in parts. A part must not end inside a character. */
void json_open_string(JsonWriter *writer, const char *key);
void json_append_string(JsonWriter *writer, TextView part);
void json_close_string(JsonWriter *writer);

#endif
