/* snug bench: llama-bench's two tests, on random tokens. */
#include <stdio.h>

#include "cli/cli.h"
#include "cli/tally.h"

typedef struct Trial {
    char name[64];
    const char *headline; /* the key that `run` has for the same figure */
    snug_bench request;
    Tally speeds;
    double samples[OPTIONS_MAX_REPETITIONS];
} Trial;

static void describe(Trial *test, const CliOptions *flags, bool decoding) {
    uint32_t tokens = (uint32_t)(decoding ? flags->bench_decode : flags->bench_prompt);
    *test = (Trial){.request = SNUG_BENCH_INIT};
    test->headline = decoding ? "tokens_per_second" : "prompt_tokens_per_second";
    test->request.progress = progress_unshown;
    test->request.depth = (uint32_t)flags->bench_depth;
    *(decoding ? &test->request.new_tokens : &test->request.prompt_tokens) = tokens;

    char sequences[16] = "", depth[16] = "";
    if (flags->sequences > 1) {
        snprintf(sequences, sizeof sequences, " x %u", (uint32_t)flags->sequences);
    }
    if (test->request.depth > 0) {
        snprintf(depth, sizeof depth, " @ d%u", test->request.depth);
    }
    snprintf(test->name, sizeof test->name, "%s%u%s%s", decoding ? "tg" : "pp", tokens, sequences,
             depth);
}

static snug_status start(Cli *cli) {
    const CliOptions *flags = &cli->options;
    TRY(cli_open_model(cli, USE_WEIGHTS));
    int64_t longest =
        flags->bench_prompt > flags->bench_decode ? flags->bench_prompt : flags->bench_decode;
    snug_plan_options options = cli_plan_options(cli);
    options.prompt_tokens = (uint32_t)(flags->bench_depth + longest);
    if (options.context == 0) {
        options.context = options.prompt_tokens;
    }
    TRY(snug_plan_create(cli->model, &options, &cli->plan, &cli->error));
    TRY(cli_start_session(cli));

    snug_bench warm_up = SNUG_BENCH_INIT;
    warm_up.depth = (uint32_t)flags->bench_depth;
    warm_up.progress = progress_hook(&cli->bar);
    warm_up.new_tokens = 1;
    return snug_bench_run(cli->session, &warm_up, &cli->error);
}

static snug_status measure(Cli *cli, Trial *test) {
    uint64_t repetitions = (uint64_t)cli->options.repetitions;
    for (uint64_t i = 0; i < repetitions; i++) {
        if (!progress_update(&cli->bar, test->name, i, repetitions)) {
            return CLI_FAIL(&cli->error, SNUG_FAILED, "interrupted");
        }
        snug_bench run = test->request;
        TRY(snug_bench_run(cli->session, &run, &cli->error));
        double tokens = (double)snug_plan_describe(cli_plan(cli))->sequences *
                        (run.prompt_tokens + run.new_tokens);
        test->samples[i] = tokens / (run.new_tokens ? run.decode_seconds : run.prompt_seconds);
        tally_add(&test->speeds, test->samples[i]);
    }
    return SNUG_OK;
}

static void report_trials(const Cli *cli, const Trial *tests, size_t count) {
    Report *report = cli->report;
    for (const Trial *test = tests; test < tests + count; test++) {
        report_real(report, test->headline, test->speeds.mean);
    }
    report_open_array(report, "tests");
    for (const Trial *test = tests; test < tests + count; test++) {
        report_open_object(report, NULL);
        report_string(report, "name", test->name);
        report_real(report, "tokens_per_second", test->speeds.mean);
        report_real(report, "deviation", tally_deviation(&test->speeds));
        report_open_array(report, "samples");
        for (uint64_t i = 0; i < test->speeds.count; i++) {
            report_real(report, NULL, test->samples[i]);
        }
        report_close_array(report);
        report_close_object(report);
    }
    report_close_array(report);
    cli_report_session(cli);
}

snug_status command_bench(Cli *cli) {
    Trial tests[2];
    size_t count = 0;
    if (cli->options.bench_prompt > 0) {
        describe(&tests[count++], &cli->options, false);
    }
    if (cli->options.bench_decode > 0) {
        describe(&tests[count++], &cli->options, true);
    }
    if (count == 0) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE, "-p 0 and -n 0 leave nothing to time");
    }
    TRY(start(cli));
    for (Trial *test = tests; test < tests + count; test++) {
        TRY(measure(cli, test));
        progress_clear(&cli->bar);
        if (!cli->report) {
            printf("%-22s %9.2f +/- %.2f tokens/s\n", test->name, test->speeds.mean,
                   tally_deviation(&test->speeds));
            if (!cli_flush(cli)) {
                break;
            }
        }
    }
    if (cli->report) {
        report_trials(cli, tests, count);
    }
    return SNUG_OK;
}
