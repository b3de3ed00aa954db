/* snug run */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/logits_file.h"
#include "cli/terminal/figure.h"
#include "cli/terminal/interrupt.h"
#include "cli/terminal/terminal.h"
#include "os/thread.h"

typedef struct Generation {
    Cli *cli;
    LogitsFile logits;
    uint64_t seed;
    int32_t *tokens;
    size_t token_count, token_capacity;
    FILE *text_stream;
    bool to_terminal;
    bool text_started, line_open;
    double load_seconds;
    snug_result result;
} Generation;

static void start_text(Generation *generation) {
    if (generation->text_started) {
        return;
    }
    generation->text_started = true;
    progress_clear(&generation->cli->bar);
    if (generation->cli->report) {
        report_open_string(generation->cli->report, "text");
    }
}

static void print_token(Generation *generation, const snug_token *token) {
    if (!snug_model_describe(generation->cli->model)->tokenizer) {
        if (token->id >= 0) {
            fprintf(generation->text_stream, "%s%d", generation->line_open ? "," : "", token->id);
        }
        generation->line_open |= token->id >= 0;
    } else if (token->text_length > 0) {
        if (generation->to_terminal) {
            terminal_print_prose(generation->text_stream, token->text, token->text_length);
        } else {
            fwrite(token->text, 1, token->text_length, generation->text_stream);
        }
        generation->line_open = token->text[token->text_length - 1] != '\n';
    }
    fflush(generation->text_stream);
}

/* The logits of -n tokens are still wanted when nobody reads the text. Without -n, the run might
 * go on for hours and fill the disk. */
static bool output_is_wanted(Generation *generation) {
    Cli *cli = generation->cli;
    if (cli_flush(cli)) {
        return true;
    }
    if (generation->logits.is_plain && cli->output_errno == EBADF) {
        cli->output_errno = EPIPE;
    }
    return generation->logits.is_plain && cli->output_errno == EPIPE &&
           cli->options.new_tokens >= 0;
}

static bool on_token(void *user, const snug_token *token) {
    Generation *generation = user;
    Cli *cli = generation->cli;
    start_text(generation);
    if (token->id >= 0) {
        if (generation->token_count < generation->token_capacity) {
            generation->tokens[generation->token_count++] = token->id;
        }
        if (!logits_file_write(&generation->logits, token->logits,
                               snug_model_describe(cli->model)->vocabulary)) {
            return false;
        }
    }
    if (cli->report) {
        report_piece(cli->report, token->text, token->text_length);
    } else {
        print_token(generation, token);
    }
    return output_is_wanted(generation) && !interrupt_signal();
}

static snug_status generate(Generation *generation) {
    Cli *cli = generation->cli;
    snug_generate_options options = cli_generate_options(cli);
    generation->seed = options.seed;
    options.on_token = on_token;
    options.user = generation;
    options.progress = progress_hook(&cli->bar);
    snug_status status = snug_generate(cli->session, cli->tokens, cli->token_count, &options,
                                       &generation->result, &cli->error);
    start_text(generation);
    if (cli->report) {
        report_close_string();
    } else if (generation->line_open) { /* a pipe gets the text alone */
        fputc('\n', generation->to_terminal ? generation->text_stream : stderr);
    }
    return status;
}

static double rate(double tokens, double seconds) {
    return tokens > 0 && seconds > 0 ? tokens / seconds : 0;
}

static double prompt_rate(const Generation *generation) {
    return rate((double)generation->cli->token_count, generation->result.prompt_seconds);
}

/* The first new token comes from the prompt's pass. */
static double decode_rate(const Generation *generation) {
    return rate((double)generation->result.new_tokens - 1, generation->result.decode_seconds);
}

static void report_run(const Generation *generation) {
    const Cli *cli = generation->cli;
    Report *report = cli->report;
    report_tokens(report, "tokens", generation->tokens, generation->token_count);
    cli_report_finish(cli, generation->result.finish);
    report_count(report, "prompt_tokens", cli->token_count);
    report_tokens(report, "prompt_token_ids", cli->tokens, cli->token_count);
    report_count(report, "seed", generation->seed);
    cli_report_session(cli);
    report_count(report, "drafted_tokens", generation->result.drafted_tokens);
    report_count(report, "accepted_tokens", generation->result.accepted_tokens);
    report_count(report, "disk_read_bytes", generation->result.disk_read_bytes);
    report_real(report, "load_seconds", generation->load_seconds);
    report_real(report, "prompt_tokens_per_second", prompt_rate(generation));
    report_real(report, "tokens_per_second", decode_rate(generation));
}

static void print_summary(const Generation *generation) {
    Cli *cli = generation->cli;
    const snug_plan_info *plan = snug_plan_describe(cli_plan(cli));
    if (generation->result.finish == SNUG_FINISH_CONTEXT_FULL) {
        cli_note(cli, "stopped because the context of %u tokens is full%s", plan->context,
                 plan->context < snug_model_describe(cli->model)->trained_context
                     ? "; raise it with -c"
                     : "");
    }
    if (generation->result.drafted_tokens > 0) {
        cli_note(cli, "%u of %u guessed tokens were right", generation->result.accepted_tokens,
                 generation->result.drafted_tokens);
    }
    bool timed = decode_rate(generation) > 0;
    cli_note(cli, "prompt %zu at %s, generated %u%s%s, peak memory %s", cli->token_count,
             figure_speed(prompt_rate(generation)).text, generation->result.new_tokens,
             timed ? " at " : "", timed ? figure_speed(decode_rate(generation)).text : "",
             figure_bytes(snug_session_peak_bytes(cli->session)).text);
}

static snug_status load_and_generate(Generation *generation, double started) {
    Cli *cli = generation->cli;
    TRY(cli_start_session(cli));
    generation->load_seconds = os_seconds() - started;
    generation->text_stream = generation->logits.is_standard_output ? stderr : stdout;
    generation->to_terminal = terminal_is_attached(generation->text_stream);
    generation->token_capacity = (size_t)snug_plan_describe(cli_plan(cli))->context + 1;
    generation->tokens = malloc(generation->token_capacity * sizeof *generation->tokens);
    if (!generation->tokens) {
        return CLI_FAIL_MEMORY(&cli->error);
    }
    if (!cli->report && !snug_model_describe(cli->model)->tokenizer) {
        cli_note(cli, "this checkpoint has no tokenizer, so the output is token ids");
    }
    if (cli->report) {
        interrupt_resume_calls();
    }
    return generate(generation);
}

snug_status command_run(Cli *cli) {
    double started = os_seconds();
    Generation generation = {.cli = cli, .result = SNUG_RESULT_INIT};
    TRY(cli_plan_generation(cli, USE_WEIGHTS));
    TRY(logits_file_open(&generation.logits, cli));
    snug_status status = load_and_generate(&generation, started);
    bool is_whole = generation.result.finish != SNUG_FINISH_CANCELLED && !interrupt_signal();
    if (status == SNUG_OK && !is_whole && generation.logits.is_plain &&
        cli->output_errno == EPIPE) {
        status = CLI_FAIL(&cli->error, SNUG_FAILED,
                          "the reader of the text left before the run had ended, so its logits are "
                          "not written to %.800s. Say with -n how many tokens they are wanted for",
                          generation.logits.path);
    }
    status = logits_file_close(&generation.logits, status, is_whole, cli);
    /* Where the two streams meet, a summary would land inside the JSON, which has its figures. */
    if (status == SNUG_OK && cli->report) {
        report_run(&generation);
    } else if (status == SNUG_OK && cli_flush(cli)) {
        print_summary(&generation);
    }
    free(generation.tokens);
    return status;
}
