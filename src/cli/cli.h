/* The state that every command works on, and the calls that show notes and errors to the user. */
#ifndef SNUG_CLI_CLI_H
#define SNUG_CLI_CLI_H

#include "base/json_writer.h"
#include "base/ledger.h"
#include "cli/args/options.h"
#include "cli/terminal/line_input.h"
#include "cli/terminal/terminal.h"

/* The program's state. A command fills it in as it runs, and main releases it. */
struct Cli {
    CliOptions options;
    Ledger ledger; /* counts allocations, but has no limit: callers keep to the budget themselves */
    JsonWriter *json; /* writes members of the --json output object; NULL without --json */
    ProgressBar bar;
    snug_progress progress; /* draws `bar`, and cancels the step after a signal */
    int output_errno;       /* from the first failed write to standard output; 0 if none failed */
    FILE *open_line;        /* the stream whose last line lacks its newline, or NULL */
    LineInput *line_input;  /* set while `snug chat` waits for a message */

    snug_cluster *cluster; /* NULL unless mpirun started several ranks */
    snug_model *model, *draft_model;
    snug_chat *chat;
    int32_t *tokens; /* the prompt */
    size_t token_count;
    snug_plan *plan;
    snug_session *session;
};

/* Like FAIL, for a message that quotes what the user typed. The message keeps control characters
 * and broken UTF-8, which cli_note and --json then spell out exactly. */
#define FAIL_VERBATIM(error, status, ...)                                                          \
    (error_set_verbatim((error), (status), __VA_ARGS__), (status))
void error_set_verbatim(snug_error *error, snug_status status, const char *format, ...)
    PRINTF_LIKE(3);

/* For an allocation on Cli's ledger, which has no limit, so that only the system can refuse it. */
#define FAIL_OUT_OF_MEMORY(error) FAIL((error), SNUG_FAILED, "out of memory")

typedef struct ErrorText {
    char text[sizeof((snug_error *)0)->message];
} ErrorText;

/* Returns a copy of the error's message, for showing on standard error or in JSON. */
ErrorText error_for_user(const snug_error *error);

/* Writes a line to standard error, after erasing the progress bar. */
void cli_note(Cli *cli, const char *format, ...) PRINTF_LIKE(2);
/* Flushes standard output. Returns false once any write to it has failed. */
bool cli_flush(Cli *cli);

/* Whether the command is `snug plan`. It reuses the code of run, chat or serve, which must then
 * return as soon as `cli->plan` is set. */
static inline bool cli_only_plans(const Cli *cli) {
    return cli->options.command->bit == FOR_PLAN;
}

/* Returns the session's plan, or else `cli->plan`. They differ if a device ran short of memory. */
const snug_plan *cli_plan(const Cli *cli);
const snug_plan_info *cli_plan_info(const Cli *cli);
void cli_unload(Cli *cli);

#endif
