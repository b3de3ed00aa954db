/* snug bench: llama-bench's two tests, of prefill (pp) and decode (tg), on random tokens. */
#include "base/error.h"
#include "base/size.h"
#include "cli/commands/commands.h"
#include "cli/commands/tally.h"
#include "cli/output/report.h"

#include <stdio.h>

typedef struct BenchTest {
    char name[64];
    const char *json_key; /* the key under which `run --json` reports the same speed */
    snug_bench request;
    Tally speeds;
    double samples[OPTIONS_MAX_REPETITIONS];
} BenchTest;

static void define_test(BenchTest *test, const CliOptions *flags, bool is_decode) {
    const uint32_t tokens = is_decode ? flags->bench_decode : flags->bench_prompt;
    *test = (BenchTest){.request = SNUG_BENCH_INIT};
    test->json_key = is_decode ? "tokens_per_second" : "prompt_tokens_per_second";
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
             depth);
}

static snug_status load_and_warm_up(Cli *cli, snug_error *error) {
    const CliOptions *flags = &cli->options;
    TRY(setup_open_model(cli, error));

    snug_plan_options options = setup_plan_options(cli);
    options.prompt_tokens =
        (uint32_t)(flags->bench_depth + size_max(flags->bench_prompt, flags->bench_decode));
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

static snug_status measure(Cli *cli, BenchTest *test, snug_error *error) {
    const uint64_t repetitions = cli->options.repetitions;
    for (uint64_t i = 0; i < repetitions; i++) {
        TRY(progress_report(&cli->progress, test->name, i, repetitions, error));
        snug_bench run = test->request;
        TRY(snug_bench_run(cli->session, &run, error));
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
