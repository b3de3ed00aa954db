/* snug run: continues a prompt. */
#include "base/size.h"
#include "cli/commands/commands.h"
#include "cli/input/prompt.h"
#include "cli/output/logits_file.h"
#include "cli/output/report.h"
#include "cli/terminal/terminal.h"
#include "os/interrupt.h"
#include "os/thread.h"

#include <errno.h>

typedef struct Generation {
    Cli *cli;
    LogitsFile logits;
    uint64_t seed;
    int32_t *tokens; /* the new ones, which only --json needs */
    size_t token_count, token_capacity;
    FILE *text_stream;
    bool has_printed;
    double load_seconds;
    snug_result result;
} Generation;

static void print_token(Generation *generation, const snug_token *token) {
    Cli *cli = generation->cli;
    FILE *stream = generation->text_stream;
    if (!snug_model_describe(cli->model)->tokenizer) {
        if (token->id >= 0) {
            fprintf(stream, "%s%d", generation->has_printed ? "," : "", token->id);
            generation->has_printed = true;
            cli->open_line = stream;
        }
    } else if (token->text_length > 0) {
        terminal_print_output(stream, (TextView){token->text, token->text_length});
        cli->open_line = token->text[token->text_length - 1] != '\n' ? stream : NULL;
    }
    fflush(stream);
}

/* Returns whether to keep generating. Once standard output is closed, a run goes on only to finish
 * a regular --logits file, and only with -n, since an endless run would fill the disk. */
static bool should_continue(Generation *generation) {
    Cli *cli = generation->cli;
    if (cli_flush(cli)) {
        return true;
    }
    if (generation->logits.is_regular && cli->output_errno == EBADF) {
        cli->output_errno = EPIPE;
    }
    return generation->logits.is_regular && cli->output_errno == EPIPE &&
           cli->options.new_tokens >= 0;
}

static bool on_token(void *user, const snug_token *token) {
    Generation *generation = user;
    Cli *cli = generation->cli;
    progress_clear(&cli->bar);
    if (token->id >= 0) {
        if (generation->token_count < generation->token_capacity) {
            generation->tokens[generation->token_count++] = token->id;
        }
        if (!logits_file_write(&generation->logits, token->logits,
                               snug_model_describe(cli->model)->vocabulary)) {
            return false;
        }
    }
    if (cli->json) {
        json_append_string(cli->json, (TextView){token->text, token->text_length});
    } else {
        print_token(generation, token);
    }
    return should_continue(generation) && !os_interrupt_signal();
}

/* Tokens that came from the prompt cache do not count, since they were not evaluated. */
static double prefill_rate(const Generation *generation) {
    const double seconds = generation->result.prompt_seconds;
    const size_t evaluated = generation->cli->token_count - generation->result.reused_tokens;
    return seconds > 0 ? (double)evaluated / seconds : 0;
}

static void report_run(const Generation *generation) {
    const Cli *cli = generation->cli;
    JsonWriter *json = cli->json;
    report_tokens(json, "tokens", generation->tokens, generation->token_count);
    report_finish_reason(json, generation->result.finish);
    json_write_count(json, "prompt_tokens", cli->token_count);
    json_write_count(json, "cached_tokens", generation->result.reused_tokens);
    report_tokens(json, "prompt_token_ids", cli->tokens, cli->token_count);
    json_write_count(json, "seed", generation->seed);
    plan_json_write_session(cli->json, cli->session);
    json_write_count(json, "drafted_tokens", generation->result.drafted_tokens);
    json_write_count(json, "accepted_tokens", generation->result.accepted_tokens);
    json_write_count(json, "disk_read_bytes", generation->result.disk_read_bytes);
    report_real(json, "load_seconds", generation->load_seconds);
    report_real(json, "prompt_tokens_per_second", prefill_rate(generation));
    report_real(json, "tokens_per_second", report_decode_rate(&generation->result));
}

static void print_summary(const Generation *generation) {
    Cli *cli = generation->cli;
    const snug_plan_info *plan = cli_plan_info(cli);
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
    const double rate = report_decode_rate(&generation->result);
    char cached[48] = "";
    if (generation->result.reused_tokens > 0) {
        snprintf(cached, sizeof cached, ", %u from the cache and the rest",
                 generation->result.reused_tokens);
    }
    cli_note(cli, "prompt %zu%s at %s, generated %u%s%s, peak memory %s", cli->token_count, cached,
             figure_speed(prefill_rate(generation)).text, generation->result.new_tokens,
             rate > 0 ? " at " : "", rate > 0 ? figure_speed(rate).text : "",
             figure_bytes(snug_session_peak_bytes(cli->session)).text);
}

static snug_status load_and_generate(Generation *generation, double started, snug_error *error) {
    Cli *cli = generation->cli;
    TRY(setup_start_session(cli, error));
    generation->load_seconds = os_seconds() - started;
    generation->text_stream = generation->logits.is_standard_output ? stderr : stdout;
    generation->token_capacity =
        cli->json ? size_sub(cli_plan_info(cli)->context, cli->token_count) + 1 : 0;
    generation->tokens =
        ledger_alloc(&cli->ledger, (generation->token_capacity + 1) * sizeof *generation->tokens);
    if (!generation->tokens) {
        return FAIL_OUT_OF_MEMORY(error);
    }
    if (cli->json) {
        os_interrupt_resume_calls();
        json_open_string(cli->json, "text");
    } else if (!snug_model_describe(cli->model)->tokenizer) {
        cli_note(cli, "this checkpoint has no tokenizer, so the output is token ids");
    }
    snug_generate_options options = setup_generate_options(cli);
    generation->seed = options.seed;
    options.on_token = on_token;
    options.user = generation;
    options.progress = cli->progress;
    const snug_status status = snug_generate(cli->session, cli->tokens, cli->token_count, &options,
                                             &generation->result, error);
    progress_clear(&cli->bar);
    if (cli->json) {
        json_close_string(cli->json);
    } else if (cli->open_line) { /* a pipe gets the text without an added newline */
        fputc('\n', terminal_is_attached(cli->open_line) ? cli->open_line : stderr);
        cli->open_line = NULL;
    }
    return status;
}

/* Loads the prompt and plans the run. Only `snug plan` may go without a prompt. */
static snug_status make_plan(Cli *cli, snug_error *error) {
    if (!cli_only_plans(cli) || options_have_prompt(&cli->options)) {
        TRY(prompt_load(cli, error));
        if (cli->token_count == 0) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "the prompt is empty; give one with -p TEXT, with -f FILE or on "
                        "standard input");
        }
    } else {
        TRY(setup_open_model(cli, error));
    }
    TRY(setup_open_draft_model(cli, error));
    /* The token ids of the prompt and the output need no `options.host_bytes`: every plan already
     * leaves its caller 8 bytes per token of context. */
    snug_plan_options options = setup_plan_options(cli);
    options.prompt_tokens = (uint32_t)cli->token_count;
    options.new_tokens = cli->options.new_tokens > 0 ? (uint32_t)cli->options.new_tokens : 0;
    return snug_plan_create(cli->model, &options, &cli->plan, error);
}

snug_status command_run(Cli *cli, snug_error *error) {
    const double started = os_seconds();
    Generation generation = {.cli = cli, .result = SNUG_RESULT_INIT};
    TRY(make_plan(cli, error));
    if (cli_only_plans(cli)) {
        return SNUG_OK;
    }
    TRY(logits_file_open(&generation.logits, cli, error));
    snug_status status = load_and_generate(&generation, started, error);
    const bool is_complete =
        generation.result.finish != SNUG_FINISH_CANCELLED && !os_interrupt_signal();
    if (status == SNUG_OK && !is_complete && generation.logits.is_regular &&
        cli->output_errno == EPIPE) {
        status =
            FAIL_VERBATIM(error, SNUG_FAILED,
                          "the reader of the text left before the run had ended, so its logits are "
                          "not written to %.800s. Say with -n how many tokens they are wanted for",
                          generation.logits.path);
    }
    status = logits_file_close(&generation.logits, cli, status, is_complete, error);
    /* With --json no summary is printed, since a terminal would show it inside the JSON object. */
    if (status == SNUG_OK && cli->json) {
        report_run(&generation);
    } else if (status == SNUG_OK && cli_flush(cli)) {
        print_summary(&generation);
    }
    ledger_free(generation.tokens);
    return status;
}
