/* What several commands report: the plan as text, and common values of the --json object. */
#ifndef SNUG_CLI_OUTPUT_REPORT_H
#define SNUG_CLI_OUTPUT_REPORT_H

#include "cli/cli.h"
#include "cli/terminal/terminal.h"
#include "server/plan_json.h"

/* Sums up cli_plan(cli) on standard error: one line, and one more for each MPI rank. */
void plan_announce(Cli *cli);

enum { DEPTH_EMPTY, DEPTH_MIDDLING, DEPTH_FULL, DEPTH_COUNT };

/* How a plan fares as its context fills. */
typedef struct Forecast {
    bool has_depths, has_speed;
    snug_residency depths[DEPTH_COUNT];
    snug_speed speed; /* its `depths` are those above */
} Forecast;

/* Prints the whole of `cli->plan`, as `snug plan` shows it. */
void plan_print(const Cli *cli, const Forecast *forecast);

static inline void report_real(JsonWriter *json, const char *key, double value) {
    json_write_real(json, key, value, 10);
}

static inline void report_tokens(JsonWriter *json, const char *key, const int32_t *tokens,
                                 size_t count) {
    json_open_array(json, key);
    for (size_t i = 0; i < count; i++) {
        json_write_integer(json, NULL, tokens[i]);
    }
    json_close_array(json);
}

static inline void report_finish_reason(JsonWriter *json, snug_finish finish) {
    static const char *const details[] = {[SNUG_FINISH_END_TOKEN] = "end_token",
                                          [SNUG_FINISH_STOP_STRING] = "stop_string",
                                          [SNUG_FINISH_MAX_TOKENS] = "max_tokens",
                                          [SNUG_FINISH_CONTEXT_FULL] = "context_full",
                                          [SNUG_FINISH_CANCELLED] = "cancelled"};
    const bool hit_limit = finish == SNUG_FINISH_MAX_TOKENS || finish == SNUG_FINISH_CONTEXT_FULL;
    json_write_string(json, "finish_reason", hit_limit ? "length" : "stop");
    json_write_string(json, "finish_detail", details[finish]);
}

/* Tells the user about the model file that `convert` or `sparsify` has written. */
static inline void report_written(Cli *cli, const char *path, const char *type, uint64_t bytes) {
    cli_note(cli, "wrote %.800s: %s, %s, peak memory %s", path, type, figure_bytes(bytes).text,
             figure_bytes(snug_peak_resident_bytes()).text);
    if (cli->json) {
        json_write_string(cli->json, "path", path);
        json_write_string(cli->json, "type", type);
        json_write_count(cli->json, "file_bytes", bytes);
    }
}

/* Tokens a second in decode. The first new token does not count, because prefill produces it. */
static inline double report_decode_rate(const snug_result *result) {
    const bool has_rate = result->new_tokens > 1 && result->decode_seconds > 0;
    return has_rate ? (result->new_tokens - 1) / result->decode_seconds : 0;
}

#endif
