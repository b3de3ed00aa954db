/* What the commands share. */
#ifndef SNUG_CLI_CLI_H
#define SNUG_CLI_CLI_H

#include "base/error.h"
#include "cli/args/options.h"
#include "cli/report.h"
#include "cli/terminal/progress.h"
#include "snug.h"

/* A command fills this in as it goes; main reports the error and releases the rest. */
struct Cli {
    CliOptions options;
    snug_error error;
    Report *report; /* NULL without --json */
    ProgressBar bar;
    int output_errno; /* of the first write to standard output that failed */

    snug_cluster *cluster; /* NULL unless mpirun started several ranks */
    snug_model *model, *draft_model;
    snug_chat *chat;
    int32_t *tokens; /* the prompt */
    size_t token_count;
    snug_plan *plan;
    snug_session *session;
};

snug_status command_run(Cli *cli);
snug_status command_chat(Cli *cli);
snug_status command_serve(Cli *cli);
snug_status command_plan(Cli *cli);
snug_status command_inspect(Cli *cli);
snug_status command_devices(Cli *cli);
snug_status command_tokenize(Cli *cli);
snug_status command_perplexity(Cli *cli);
snug_status command_pull(Cli *cli);
snug_status command_convert(Cli *cli);
snug_status command_sparsify(Cli *cli);
snug_status command_bench(Cli *cli);

void cli_set_error(snug_error *error, snug_status status, const char *format, ...) PRINTF_LIKE(3);
#define CLI_FAIL(error, status, ...) (cli_set_error(error, status, __VA_ARGS__), status)
#define CLI_FAIL_MEMORY(error) CLI_FAIL(error, SNUG_FAILED, "out of memory")

/* Returns false once standard output has stopped taking what is written. */
bool cli_flush(Cli *cli);
/* Writes a line to standard error, clear of the progress bar. */
void cli_note(Cli *cli, const char *format, ...) PRINTF_LIKE(2);

typedef enum ModelUse { USE_WEIGHTS, USE_HEADERS, USE_TOKENIZER } ModelUse;

snug_status cli_open_model(Cli *cli, ModelUse use);
/* Opens the model of -md, if there is one. */
snug_status cli_open_draft_model(Cli *cli, ModelUse use);
/* Opens app->chat, with the template of --chat-template-file if there is one. */
snug_status cli_open_chat(Cli *cli);
/* The sampler's options: the flags, then the model's, then ours. Without --seed, each call draws
 * one. */
snug_generate_options cli_generate_options(const Cli *cli);
/* The planner's options as far as the flags decide them. */
snug_plan_options cli_plan_options(const Cli *cli);
/* Opens the model, reads the prompt and plans for it: all that `run` and `plan` have in common. */
snug_status cli_plan_generation(Cli *cli, ModelUse use);
/* All that `chat` and `serve` do up to their plans. */
snug_status chat_plan(Cli *cli, ModelUse use);
snug_status serve_plan(Cli *cli, ModelUse use);
/* Gives the refusal of a plan that does not fit. */
snug_status cli_require_fit(Cli *cli);
/* Announces the plan in one line and carries it out. */
snug_status cli_start_session(Cli *cli);
/* The plan in force, which a session may have made anew. */
const snug_plan *cli_plan(const Cli *cli);
void cli_report_plan(const Cli *cli);
void cli_report_finish(const Cli *cli, snug_finish finish);
/* What a finished session was planned to take, and took. */
void cli_report_session(const Cli *cli);

#endif
