/* The JSON object of --json. It goes to standard output as it is built, so it takes no memory.
 * `key` is NULL inside an array. */
#ifndef SNUG_CLI_REPORT_H
#define SNUG_CLI_REPORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Report {
    struct yajl_gen_t *structure;
    struct yajl_gen_t *piece; /* escapes one piece of a string at a time */
} Report;

bool report_start(Report *report);
void report_finish(Report *report);
/* Instead of finishing one to which nothing was added. */
void report_discard(Report *report);

void report_open_object(Report *report, const char *key);
void report_close_object(Report *report);
void report_open_array(Report *report, const char *key);
void report_close_array(Report *report);

void report_bool(Report *report, const char *key, bool value);
void report_count(Report *report, const char *key, uint64_t value);
/* Infinities and NaN become null. */
void report_real(Report *report, const char *key, double value);
/* NULL becomes null, and invalid UTF-8 becomes U+FFFD. */
void report_string(Report *report, const char *key, const char *value);
void report_tokens(Report *report, const char *key, const int32_t *tokens, size_t count);

/* A string written in pieces, each of whole characters. */
void report_open_string(Report *report, const char *key);
void report_piece(Report *report, const char *text, size_t length);
void report_close_string(void);

#endif
