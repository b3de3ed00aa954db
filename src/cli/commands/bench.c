/* snug bench: llama-bench's two tests, of prefill (pp) and decode (tg), on random tokens. With a
 * drafter, decoding continues a text instead, since nothing could guess random tokens. */
#include "base/error.h"
#include "base/size.h"
#include "base/text_view.h"
#include "cli/commands/commands.h"
#include "cli/commands/tally.h"
#include "cli/output/report.h"

#include <stdio.h>
#include <string.h>

static const char opening[] =
    "Tides are harder to predict than they seem. The Moon and the Sun explain why the sea rises, "
    "but the shape of each coast decides when and by how much. This essay explains how harbours "
    "came to print their tide tables a year ahead.\n\n";

typedef struct BenchTest {
    char name[64];
    const char *json_key; /* the key under which `run --json` reports the same speed */
    snug_bench request;
    bool speculates;
    uint64_t drafted_tokens, accepted_tokens;
    Tally speeds;
    double samples[OPTIONS_MAX_REPETITIONS];
} BenchTest;

static bool asks_for_drafts(const CliOptions *flags) {
    return flags->draft_tokens > 0 || flags->draft_model || flags->plan.least_draft_tokens > 0 ||
           (flags->plan.drafter && !same_caseless(flags->plan.drafter, "none"));
}

static void define_test(BenchTest *test, const CliOptions *flags, bool is_decode) {
    const uint32_t tokens = is_decode ? flags->bench_decode : flags->bench_prompt;
    *test = (BenchTest){.request = SNUG_BENCH_INIT};
    test->json_key = is_decode ? "tokens_per_second" : "prompt_tokens_per_second";
    test->speculates = is_decode && asks_for_drafts(flags);
    test->request.progress = progress_silent;
    test->request.depth = flags->bench_depth;
    *(is_decode ? &test->request.new_tokens : &test->request.prompt_tokens) = tokens;

    char sequences[16] = "", depth[16] = "";
    if (flags->plan.sequences > 1) {
        snprintf(sequences, sizeof sequences, " x %u", flags->plan.sequences);
    }
    if (test->request.depth > 0) {
        snprintf(depth, sizeof depth, " @ d%u", test->request.depth);
    }
    snprintf(test->name, sizeof test->name, "%s%u%s%s", is_decode ? "tg" : "pp", tokens, sequences,
             test->speculates ? " drafted" : depth);
}

static snug_status tokenize_opening(Cli *cli, snug_error *error) {
    int32_t *tokens;
    TRY(snug_tokenize(cli->model, opening, strlen(opening), 0, &tokens, &cli->token_count, error));
    cli->tokens = ledger_alloc(&cli->ledger, cli->token_count * sizeof *tokens);
    if (cli->tokens) {
        memcpy(cli->tokens, tokens, cli->token_count * sizeof *tokens);
    }
    snug_free(tokens);
    return cli->tokens ? SNUG_OK : FAIL_MEMORY(&cli->ledger, "the prompt", error);
}

static snug_status load_and_warm_up(Cli *cli, snug_error *error) {
    const CliOptions *flags = &cli->options;
    TRY(setup_open_model(cli, error));

    TRY(setup_open_draft_model(cli, error));
    TRY(asks_for_drafts(flags) ? tokenize_opening(cli, error) : SNUG_OK);

    snug_plan_options options = setup_plan_options(cli);
    options.drafter = asks_for_drafts(flags) ? options.drafter : "none";
    /* The text's first new token comes from its prefill, and is not timed. */
    const uint64_t decoded = flags->bench_decode + (cli->tokens ? cli->token_count + 1 : 0);
    options.prompt_tokens = (uint32_t)(flags->bench_depth + size_max(flags->bench_prompt, decoded));
    if (options.context == 0) {
        options.context = options.prompt_tokens;
    }
    TRY(snug_plan_create(cli->model, &options, &cli->plan, error));
    TRY(setup_start_session(cli, error));

    snug_bench warm_up = SNUG_BENCH_INIT;
    warm_up.depth = flags->bench_depth;
    warm_up.progress = cli->progress;
    /* A whole batch touches all the scratch, so that no timed pass pays for its page faults. */
    warm_up.prompt_tokens = (uint32_t)size_min(flags->bench_prompt, cli_plan_info(cli)->batch);
    warm_up.new_tokens = warm_up.prompt_tokens == 0;
    return snug_bench_run(cli->session, &warm_up, error);
}

/* Each repetition samples a new text, and none is kept for the next to guess from. */
static snug_status generate(Cli *cli, BenchTest *test, snug_bench *run, snug_error *error) {
    snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
    snug_result result = SNUG_RESULT_INIT;
    options.max_tokens = (int64_t)run->new_tokens + 1;
    options.seed = test->speeds.count;
    options.ignore_end_tokens = options.no_prefix_cache = true;
    options.progress = progress_silent;
    TRY(snug_generate(cli->session, cli->tokens, cli->token_count, &options, &result, error));
    run->new_tokens = result.new_tokens - 1;
    run->decode_seconds = result.decode_seconds;
    test->drafted_tokens += result.drafted_tokens;
    test->accepted_tokens += result.accepted_tokens;
    return SNUG_OK;
}

static snug_status measure(Cli *cli, BenchTest *test, snug_error *error) {
    const uint64_t repetitions = cli->options.repetitions;
    for (uint64_t i = 0; i < repetitions; i++) {
        TRY(progress_report(&cli->progress, test->name, i, repetitions, error));
        snug_bench run = test->request;
        TRY(test->speculates ? generate(cli, test, &run, error)
                             : snug_bench_run(cli->session, &run, error));
        const double tokens =
            (double)cli_plan_info(cli)->sequences * (run.prompt_tokens + run.new_tokens);
        test->samples[i] = tokens / (run.new_tokens ? run.decode_seconds : run.prompt_seconds);
        tally_add(&test->speeds, test->samples[i]);
    }
    return SNUG_OK;
}

static void report_tests(const Cli *cli, const BenchTest *tests, size_t count) {
    JsonWriter *json = cli->json;
    for (const BenchTest *test = tests; test < tests + count; test++) {
        report_real(json, test->json_key, test->speeds.mean);
    }
    json_open_array(json, "tests");
    for (const BenchTest *test = tests; test < tests + count; test++) {
        json_open_object(json, NULL);
        json_write_string(json, "name", test->name);
        report_real(json, "tokens_per_second", test->speeds.mean);
        report_real(json, "deviation", tally_deviation(&test->speeds));
        if (test->speculates) {
            json_write_count(json, "drafted_tokens", test->drafted_tokens);
            json_write_count(json, "accepted_tokens", test->accepted_tokens);
        }
        json_open_array(json, "samples");
        for (uint64_t i = 0; i < test->speeds.count; i++) {
            report_real(json, NULL, test->samples[i]);
        }
        json_close_array(json);
        json_close_object(json);
    }
    json_close_array(json);
    plan_json_write_session(cli->json, cli->session);
}

snug_status command_bench(Cli *cli, snug_error *error) {
    BenchTest tests[2];
    size_t count = 0;
    if (cli->options.bench_prompt > 0) {
        define_test(&tests[count++], &cli->options, false);
    }
    if (cli->options.bench_decode > 0) {
        define_test(&tests[count++], &cli->options, true);
    }
    if (count == 0) {
        return FAIL(error, SNUG_BAD_USAGE, "-p 0 and -n 0 leave nothing to time");
    }
    if (asks_for_drafts(&cli->options) &&
        (cli->options.plan.sequences > 1 || cli->options.bench_depth > 0)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "speculation is timed on one short text. Leave out -np and -d");
    }
    TRY(load_and_warm_up(cli, error));
    for (BenchTest *test = tests; test < tests + count; test++) {
        TRY(measure(cli, test, error));
        progress_clear(&cli->bar);
        if (!cli->json) {
            printf("%-22s %9.2f +/- %.2f tokens/s\n", test->name, test->speeds.mean,
                   tally_deviation(&test->speeds));
            if (!cli_flush(cli)) {
                break;
            }
        }
    }
    if (cli->json) {
        report_tests(cli, tests, count);
    }
    return SNUG_OK;
}
