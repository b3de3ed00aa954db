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
    if (yajl_gen_get_buf(generator, &bytes, &length) == yajl_gen_status_ok &&
        length > head + tail) {
        fwrite(bytes + head, 1, length - head - tail, stdout);
    }
    yajl_gen_clear(generator);
}

/* Every value starts here, which is what keeps the generator's buffer short. */
static yajl_gen begin_value(Report *report, const char *key) {
    drain(report->structure, 0, 0);
    if (key) {
        yajl_gen_string(report->structure, (const unsigned char *)key, strlen(key));
    }
    return report->structure;
}

bool report_start(Report *report) {
    report->structure = yajl_gen_alloc(NULL);
    report->piece = yajl_gen_alloc(NULL);
    return report->structure && report->piece &&
           yajl_gen_map_open(report->structure) == yajl_gen_status_ok;
}

void report_finish(Report *report) {
    report_close_object(report);
    drain(report->structure, 0, 0);
    putchar('\n');
    report_discard(report);
}

void report_discard(Report *report) {
    yajl_gen_free(report->structure);
    yajl_gen_free(report->piece);
}

void report_open_object(Report *report, const char *key) {
    yajl_gen_map_open(begin_value(report, key));
}

void report_close_object(Report *report) {
    yajl_gen_map_close(report->structure);
}

void report_open_array(Report *report, const char *key) {
    yajl_gen_array_open(begin_value(report, key));
}

void report_close_array(Report *report) {
    yajl_gen_array_close(report->structure);
}

void report_bool(Report *report, const char *key, bool value) {
    yajl_gen_bool(begin_value(report, key), value);
}

void report_count(Report *report, const char *key, uint64_t value) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, value);
    yajl_gen_number(begin_value(report, key), digits, strlen(digits));
}

void report_real(Report *report, const char *key, double value) {
    char digits[32] = "null";
    if (isfinite(value)) {
        snprintf(digits, sizeof digits, "%.10g", value);
    }
    yajl_gen_number(begin_value(report, key), digits, strlen(digits));
}

void report_string(Report *report, const char *key, const char *value) {
    if (!value) {
        yajl_gen_null(begin_value(report, key));
        return;
    }
    report_open_string(report, key);
    report_piece(report, value, strlen(value));
    report_close_string();
}

void report_tokens(Report *report, const char *key, const int32_t *tokens, size_t count) {
    report_open_array(report, key);
    for (size_t i = 0; i < count; i++) {
        yajl_gen_integer(begin_value(report, NULL), tokens[i]);
    }
    report_close_array(report);
}

void report_open_string(Report *report, const char *key) {
    yajl_gen_string(begin_value(report, key), (const unsigned char *)"", 0);
    drain(report->structure, 0, 1); /* all but the closing quote */
}

void report_piece(Report *report, const char *text, size_t length) {
    while (length > 0) {
        size_t valid =
            utf8_valid_length((TextView){text, length < PIECE_BYTES ? length : PIECE_BYTES});
        if (valid > 0) {
            yajl_gen_string(report->piece, (const unsigned char *)text, valid);
            drain(report->piece, 1, 1);
            yajl_gen_reset(report->piece, NULL);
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
