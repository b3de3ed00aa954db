/* The fields that several commands have in their --json object. */
#ifndef SNUG_CLI_OUTPUT_REPORT_H
#define SNUG_CLI_OUTPUT_REPORT_H

#include "cli/cli.h"

static inline void report_real(JsonWriter *json, const char *key, double value) {
    json_write_real(json, key, value, 10);
}

void report_tokens(JsonWriter *json, const char *key, const int32_t *tokens, size_t count);
void report_finish_reason(JsonWriter *json, snug_finish finish);
/* Every figure of `cli->plan`. */
void report_plan(const Cli *cli);
/* The planned and the measured figures of `cli->session`. */
void report_session(const Cli *cli);

#endif
