#include "cli/report.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <yajl/yajl_gen.h>

#include "base/utf8.h"

enum { PIECE_BYTES = 4096 };

/* Writes what the generator holds, less `head` bytes at its start and `tail` at its end. */
static void drain(yajl_gen generator, size_t head, size_t tail) {
    const unsigned char *bytes;
    size_t length;
    if (yajl_gen_get_buf(generator, &bytes, &length) == yajl_gen_status_ok && length > head + tail)
        fwrite(bytes + head, 1, length - head - tail, stdout);
    yajl_gen_clear(generator);
}

/* Every value starts here, which is what keeps the generator's buffer short. */
static yajl_gen begin_value(report *json, const char *key) {
    drain(json->structure, 0, 0);
    if (key)
        yajl_gen_string(json->structure, (const unsigned char *)key, strlen(key));
    return json->structure;
}

bool report_start(report *json) {
    json->structure = yajl_gen_alloc(NULL);
    json->piece = yajl_gen_alloc(NULL);
    return json->structure && json->piece &&
           yajl_gen_map_open(json->structure) == yajl_gen_status_ok;
}

void report_finish(report *json) {
    report_close_object(json);
    drain(json->structure, 0, 0);
    putchar('\n');
    report_discard(json);
}

void report_discard(report *json) {
    yajl_gen_free(json->structure);
    yajl_gen_free(json->piece);
}

void report_open_object(report *json, const char *key) {
    yajl_gen_map_open(begin_value(json, key));
}

void report_close_object(report *json) {
    yajl_gen_map_close(json->structure);
}

void report_open_array(report *json, const char *key) {
    yajl_gen_array_open(begin_value(json, key));
}

void report_close_array(report *json) {
    yajl_gen_array_close(json->structure);
}

void report_bool(report *json, const char *key, bool value) {
    yajl_gen_bool(begin_value(json, key), value);
}

void report_count(report *json, const char *key, uint64_t value) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, value);
    yajl_gen_number(begin_value(json, key), digits, strlen(digits));
}

void report_real(report *json, const char *key, double value) {
    char digits[32] = "null";
    if (isfinite(value))
        snprintf(digits, sizeof digits, "%.10g", value);
    yajl_gen_number(begin_value(json, key), digits, strlen(digits));
}

void report_string(report *json, const char *key, const char *value) {
    if (!value) {
        yajl_gen_null(begin_value(json, key));
        return;
    }
    report_open_string(json, key);
    report_piece(json, value, strlen(value));
    report_close_string();
}

void report_tokens(report *json, const char *key, const int32_t *tokens, size_t count) {
    report_open_array(json, key);
    for (size_t i = 0; i < count; i++)
        yajl_gen_integer(begin_value(json, NULL), tokens[i]);
    report_close_array(json);
}

void report_open_string(report *json, const char *key) {
    yajl_gen_string(begin_value(json, key), (const unsigned char *)"", 0);
    drain(json->structure, 0, 1); /* all but the closing quote */
}

void report_piece(report *json, const char *text, size_t length) {
    while (length > 0) {
        size_t valid =
            utf8_valid_length((text_view){text, length < PIECE_BYTES ? length : PIECE_BYTES});
        if (valid > 0) {
            yajl_gen_string(json->piece, (const unsigned char *)text, valid);
            drain(json->piece, 1, 1);
            yajl_gen_reset(json->piece, NULL);
        } else {
            fputs("\\ufffd", stdout);
            valid = 1;
        }
        text += valid;
        length -= valid;
    }
}

void report_close_string(void) {
    putchar('"');
}
