/* snug run */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/terminal/figure.h"
#include "cli/terminal/interrupt.h"
#include "cli/logits_file.h"
#include "os/thread.h"
#include "cli/terminal/terminal.h"

typedef struct generation {
    cli *app;
    logits_file logits;
    uint64_t seed;
    int32_t *tokens;
    size_t token_count, token_capacity;
    FILE *text_stream;
    bool to_terminal;
    bool text_started, line_open;
    double load_seconds;
    snug_result result;
} generation;

static void start_text(generation *run) {
    if (run->text_started)
        return;
    run->text_started = true;
    progress_clear(&run->app->bar);
    if (run->app->json)
        report_open_string(run->app->json, "text");
}

static void print_token(generation *run, const snug_token *token) {
    if (!snug_model_describe(run->app->model)->tokenizer) {
        if (token->id >= 0)
            fprintf(run->text_stream, "%s%d", run->line_open ? "," : "", token->id);
        run->line_open |= token->id >= 0;
    } else if (token->text_length > 0) {
        if (run->to_terminal)
            terminal_print_prose(run->text_stream, token->text, token->text_length);
        else
            fwrite(token->text, 1, token->text_length, run->text_stream);
        run->line_open = token->text[token->text_length - 1] != '\n';
    }
    fflush(run->text_stream);
}

/* The logits of -n tokens are still wanted when nobody reads the text. Without -n, the run might
 * go on for hours and fill the disk. */
static bool output_is_wanted(generation *run) {
    cli *app = run->app;
    if (cli_flush(app))
        return true;
    if (run->logits.is_plain && app->output_errno == EBADF)
        app->output_errno = EPIPE;
    return run->logits.is_plain && app->output_errno == EPIPE && app->options.new_tokens >= 0;
}

static bool on_token(void *user, const snug_token *token) {
    generation *run = user;
    cli *app = run->app;
    start_text(run);
    if (token->id >= 0) {
        if (run->token_count < run->token_capacity)
            run->tokens[run->token_count++] = token->id;
        if (!logits_file_write(&run->logits, token->logits,
                               snug_model_describe(app->model)->vocabulary))
            return false;
    }
    if (app->json)
        report_piece(app->json, token->text, token->text_length);
    else
        print_token(run, token);
    return output_is_wanted(run) && !interrupt_signal();
}

static snug_status generate(generation *run) {
    cli *app = run->app;
    snug_generate_options options = cli_generate_options(app);
    run->seed = options.seed;
    options.on_token = on_token;
    options.user = run;
    options.progress = progress_hook(&app->bar);
    snug_status status = snug_generate(app->session, app->tokens, app->token_count, &options,
                                       &run->result, &app->error);
    start_text(run);
    if (app->json)
        report_close_string();
    else if (run->line_open) /* a pipe gets the text alone */
        fputc('\n', run->to_terminal ? run->text_stream : stderr);
    return status;
}

static double rate(double tokens, double seconds) {
    return tokens > 0 && seconds > 0 ? tokens / seconds : 0;
}

static double prompt_rate(const generation *run) {
    return rate((double)run->app->token_count, run->result.prompt_seconds);
}

/* The first new token comes from the prompt's pass. */
static double decode_rate(const generation *run) {
    return rate((double)run->result.new_tokens - 1, run->result.decode_seconds);
}

static void report_run(const generation *run) {
    const cli *app = run->app;
    report *json = app->json;
    report_tokens(json, "tokens", run->tokens, run->token_count);
    cli_report_finish(app, run->result.finish);
    report_count(json, "prompt_tokens", app->token_count);
    report_tokens(json, "prompt_token_ids", app->tokens, app->token_count);
    report_count(json, "seed", run->seed);
    cli_report_session(app);
    report_count(json, "drafted_tokens", run->result.drafted_tokens);
    report_count(json, "accepted_tokens", run->result.accepted_tokens);
    report_count(json, "disk_read_bytes", run->result.disk_read_bytes);
    report_real(json, "load_seconds", run->load_seconds);
    report_real(json, "prompt_tokens_per_second", prompt_rate(run));
    report_real(json, "tokens_per_second", decode_rate(run));
}

static void print_summary(const generation *run) {
    cli *app = run->app;
    const snug_plan_info *plan = snug_plan_describe(cli_plan(app));
    if (run->result.finish == SNUG_FINISH_CONTEXT_FULL)
        cli_note(app, "stopped because the context of %u tokens is full%s", plan->context,
                 plan->context < snug_model_describe(app->model)->trained_context
                     ? "; raise it with -c"
                     : "");
    if (run->result.drafted_tokens > 0)
        cli_note(app, "%u of %u guessed tokens were right", run->result.accepted_tokens,
                 run->result.drafted_tokens);
    bool timed = decode_rate(run) > 0;
    cli_note(app, "prompt %zu at %s, generated %u%s%s, peak memory %s", app->token_count,
             figure_speed(prompt_rate(run)).text, run->result.new_tokens, timed ? " at " : "",
             timed ? figure_speed(decode_rate(run)).text : "",
             figure_bytes(snug_session_peak_bytes(app->session)).text);
}

static snug_status load_and_generate(generation *run, double started) {
    cli *app = run->app;
    TRY(cli_start_session(app));
    run->load_seconds = os_seconds() - started;
    run->text_stream = run->logits.is_standard_output ? stderr : stdout;
    run->to_terminal = terminal_is_attached(run->text_stream);
    run->token_capacity = (size_t)snug_plan_describe(cli_plan(app))->context + 1;
    run->tokens = malloc(run->token_capacity * sizeof *run->tokens);
    if (!run->tokens)
        return CLI_FAIL_MEMORY(&app->error);
    if (!app->json && !snug_model_describe(app->model)->tokenizer)
        cli_note(app, "this checkpoint has no tokenizer, so the output is token ids");
    if (app->json)
        interrupt_resume_calls();
    return generate(run);
}

snug_status command_run(cli *app) {
    double started = os_seconds();
    generation run = {.app = app, .result = SNUG_RESULT_INIT};
    TRY(cli_plan_generation(app, USE_WEIGHTS));
    TRY(logits_file_open(&run.logits, app));
    snug_status status = load_and_generate(&run, started);
    bool is_whole = run.result.finish != SNUG_FINISH_CANCELLED && !interrupt_signal();
    if (status == SNUG_OK && !is_whole && run.logits.is_plain && app->output_errno == EPIPE)
        status = CLI_FAIL(&app->error, SNUG_FAILED,
                          "the reader of the text left before the run had ended, so its logits are "
                          "not written to %.800s. Say with -n how many tokens they are wanted for",
                          run.logits.path);
    status = logits_file_close(&run.logits, status, is_whole, app);
    /* Where the two streams meet, a summary would land inside the JSON, which has its figures. */
    if (status == SNUG_OK && app->json)
        report_run(&run);
    else if (status == SNUG_OK && cli_flush(app))
        print_summary(&run);
    free(run.tokens);
    return status;
}
