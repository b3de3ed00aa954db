/* snug bench: llama-bench's two tests, on random tokens. */
#include <stdio.h>

#include "cli/cli.h"
#include "cli/tally.h"

typedef struct trial {
    char name[64];
    const char *headline; /* the key that `run` has for the same figure */
    snug_bench request;
    tally speeds;
    double samples[OPTIONS_MAX_REPETITIONS];
} trial;

static void describe(trial *test, const cli_options *flags, bool decoding) {
    uint32_t tokens = (uint32_t)(decoding ? flags->bench_decode : flags->bench_prompt);
    *test = (trial){.request = SNUG_BENCH_INIT};
    test->headline = decoding ? "tokens_per_second" : "prompt_tokens_per_second";
    test->request.progress = progress_unshown;
    test->request.depth = (uint32_t)flags->bench_depth;
    *(decoding ? &test->request.new_tokens : &test->request.prompt_tokens) = tokens;

    char sequences[16] = "", depth[16] = "";
    if (flags->sequences > 1)
        snprintf(sequences, sizeof sequences, " x %u", (uint32_t)flags->sequences);
    if (test->request.depth > 0)
        snprintf(depth, sizeof depth, " @ d%u", test->request.depth);
    snprintf(test->name, sizeof test->name, "%s%u%s%s", decoding ? "tg" : "pp", tokens, sequences,
             depth);
}

static snug_status start(cli *app) {
    const cli_options *flags = &app->options;
    TRY(cli_open_model(app, USE_WEIGHTS));
    int64_t longest =
        flags->bench_prompt > flags->bench_decode ? flags->bench_prompt : flags->bench_decode;
    snug_plan_options options = cli_plan_options(app);
    options.prompt_tokens = (uint32_t)(flags->bench_depth + longest);
    if (options.context == 0)
        options.context = options.prompt_tokens;
    TRY(snug_plan_create(app->model, &options, &app->plan, &app->error));
    TRY(cli_start_session(app));

    snug_bench warm_up = SNUG_BENCH_INIT;
    warm_up.depth = (uint32_t)flags->bench_depth;
    warm_up.progress = progress_hook(&app->bar);
    warm_up.new_tokens = 1;
    return snug_bench_run(app->session, &warm_up, &app->error);
}

static snug_status measure(cli *app, trial *test) {
    uint64_t repetitions = (uint64_t)app->options.repetitions;
    for (uint64_t i = 0; i < repetitions; i++) {
        if (!progress_update(&app->bar, test->name, i, repetitions))
            return CLI_FAIL(&app->error, SNUG_FAILED, "interrupted");
        snug_bench run = test->request;
        TRY(snug_bench_run(app->session, &run, &app->error));
        double tokens = (double)snug_plan_describe(cli_plan(app))->sequences *
                        (run.prompt_tokens + run.new_tokens);
        test->samples[i] = tokens / (run.new_tokens ? run.decode_seconds : run.prompt_seconds);
        tally_add(&test->speeds, test->samples[i]);
    }
    return SNUG_OK;
}

static void report_trials(const cli *app, const trial *tests, size_t count) {
    report *json = app->json;
    for (const trial *test = tests; test < tests + count; test++)
        report_real(json, test->headline, test->speeds.mean);
    report_open_array(json, "tests");
    for (const trial *test = tests; test < tests + count; test++) {
        report_open_object(json, NULL);
        report_string(json, "name", test->name);
        report_real(json, "tokens_per_second", test->speeds.mean);
        report_real(json, "deviation", tally_deviation(&test->speeds));
        report_open_array(json, "samples");
        for (uint64_t i = 0; i < test->speeds.count; i++)
            report_real(json, NULL, test->samples[i]);
        report_close_array(json);
        report_close_object(json);
    }
    report_close_array(json);
    cli_report_session(app);
}

snug_status command_bench(cli *app) {
    trial tests[2];
    size_t count = 0;
    if (app->options.bench_prompt > 0)
        describe(&tests[count++], &app->options, false);
    if (app->options.bench_decode > 0)
        describe(&tests[count++], &app->options, true);
    if (count == 0)
        return CLI_FAIL(&app->error, SNUG_BAD_USAGE, "-p 0 and -n 0 leave nothing to time");
    TRY(start(app));
    for (trial *test = tests; test < tests + count; test++) {
        TRY(measure(app, test));
        progress_clear(&app->bar);
        if (!app->json) {
            printf("%-22s %9.2f +/- %.2f tokens/s\n", test->name, test->speeds.mean,
                   tally_deviation(&test->speeds));
            if (!cli_flush(app))
                break;
        }
    }
    if (app->json)
        report_trials(app, tests, count);
    return SNUG_OK;
}
