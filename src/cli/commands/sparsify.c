/* snug sparsify: fits neuron predictors to a ReLU model, and writes a PowerInfer file. */
#include "base/size.h"
#include "cli/commands/commands.h"
#include "cli/input/prompt.h"
#include "cli/output/report.h"
#include "cli/terminal/terminal.h"
#include "os/file.h"

#include <string.h>
#include <strings.h>

enum { AMPLE_FITTED_TOKENS = 8192 };

/* The default output is NAME.powerinfer.gguf, for a model a/b/NAME, NAME.gguf or org/NAME:tag. */
static void name_output(const char *model, char path[OS_PATH_BYTES]) {
    static const char *const extensions[] = {".gguf", ".safetensors", ".bin", ".pt", ".pth"};
    char resolved[OS_PATH_BYTES];
    /* A path such as "." or "../" has no name of its own. */
    const bool is_resolved = !model[strspn(model, "./")] && os_path_resolve(model, resolved) == 0;
    const char *name = setup_base_name(is_resolved ? resolved : model).data;
    size_t length = strcspn(name, ":/");
    for (size_t i = 0; i < COUNT_OF(extensions); i++) {
        const size_t size = strlen(extensions[i]);
        if (length > size && strncasecmp(name + length - size, extensions[i], size) == 0) {
            length -= size;
        }
    }
    snprintf(path, OS_PATH_BYTES, "%.*s.powerinfer.gguf", (int)length, name);
}

typedef struct StepLog {
    Cli *cli;
    char last[64];
} StepLog;

/* Fitting predictors can take hours, so each step is logged if no progress bar can be drawn. */
static bool log_step(void *user, const char *step, uint64_t done, uint64_t total) {
    StepLog *steps = user;
    if (strcmp(step, steps->last) != 0 && !terminal_is_interactive(stderr)) {
        cli_note(steps->cli, "%s", step);
    }
    snprintf(steps->last, sizeof steps->last, "%s", step);
    return progress_update(&steps->cli->bar, step, done, total);
}

static double perplexity_change(double baseline, const snug_sparsification *result) {
    return result->perplexity / baseline - 1;
}

static void warn(Cli *cli, const snug_sparsification *result) {
    if (result->fitted_tokens < AMPLE_FITTED_TOKENS) {
        cli_note(cli,
                 "warning: only %u tokens were fitted, so the figures are rough and the predictors "
                 "may not suit other text; about 300 KB of text is best",
                 result->fitted_tokens);
    }
    const snug_sparsify_options *targets = &cli->options.sparsify;
    if (result->recall < targets->recall ||
        perplexity_change(result->dense_perplexity, result) > targets->perplexity_change) {
        cli_note(cli, "warning: the held-out text misses a target; give more text, or a higher "
                      "--recall");
    }
    if (result->kept + result->predictor_share >= 1) {
        cli_note(cli, "warning: the predictors cost more than they save, so this file will be no "
                      "faster; give more text, or try another --predictor-rank");
    }
    if (!result->wrote_statistics) {
        cli_note(cli, "warning: the output's folder has an 'activation' already, which was kept; "
                      "if that is another model's, give this one a folder of its own");
    }
    if (result->caveat) {
        cli_note(cli, "warning: %s", result->caveat);
    }
}

static void print_result(const snug_sparsification *result) {
    terminal_row("Text", "%u tokens fitted; the figures are for %u others", result->fitted_tokens,
                 result->held_out_tokens);
    terminal_row("Sparsity", "%.1f%% of neurons are silent", 100 * result->sparsity);
    terminal_row("Recall", "%.1f%%; in the worst layer %.1f%%", 100 * result->recall,
                 100 * result->lowest_recall);
    terminal_row("Skipped", "%.1f%% of neurons, at a threshold of %.4g", 100 * (1 - result->kept),
                 result->threshold);
    terminal_row("Predictors", "rank %u, with %.1f%% as many weights as the FFNs", result->rank,
                 100 * result->predictor_share);
    terminal_row("Perplexity", "%.4f: %+.2f%% against %.4f with every neuron", result->perplexity,
                 100 * perplexity_change(result->dense_perplexity, result),
                 result->dense_perplexity);
    terminal_row("", "%+.2f%% against the original's %.4f",
                 100 * perplexity_change(result->source_perplexity, result),
                 result->source_perplexity);
}

static void report_result(JsonWriter *json, const snug_sparsification *result) {
    json_write_bool(json, "wrote_statistics", result->wrote_statistics);
    json_write_count(json, "fitted_tokens", result->fitted_tokens);
    json_write_count(json, "held_out_tokens", result->held_out_tokens);
    report_real(json, "sparsity", result->sparsity);
    report_real(json, "recall", result->recall);
    report_real(json, "lowest_recall", result->lowest_recall);
    report_real(json, "skipped", 1 - result->kept);
    report_real(json, "threshold", result->threshold);
    json_write_count(json, "rank", result->rank);
    report_real(json, "predictor_share", result->predictor_share);
    report_real(json, "perplexity", result->perplexity);
    report_real(json, "dense_perplexity", result->dense_perplexity);
    report_real(json, "source_perplexity", result->source_perplexity);
    report_real(json, "perplexity_change", perplexity_change(result->dense_perplexity, result));
    json_write_string(json, "caveat", result->caveat);
    json_write_count(json, "minimum_bytes", result->minimum_bytes);
    json_write_count(json, "measured_peak_bytes", snug_peak_resident_bytes());
}

snug_status command_sparsify(Cli *cli, snug_error *error) {
    const CliOptions *flags = &cli->options;
    const char *path = flags->output_path;
    char default_path[OS_PATH_BYTES];
    if (!path) {
        name_output(flags->model, default_path);
        path = default_path;
    }
    if (!*path || strcmp(path, "-") == 0) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "sparsify does not write to standard output; name a file");
    }
    TRY(prompt_load(cli, error));
    snug_sparsify_options options = flags->sparsify;
    options.type = flags->output_type;
    options.memory_bytes = flags->memory_bytes;
    options.threads = options_threads(flags);
    options.chunks = flags->chunks > 0 ? (uint32_t)flags->chunks : options.chunks;
    StepLog steps = {.cli = cli};
    options.progress = (snug_progress){log_step, &steps};
    snug_sparsification result = SNUG_SPARSIFICATION_INIT;
    TRY(snug_sparsify(cli->model, cli->tokens, cli->token_count, path, &options, &result, error));
    warn(cli, &result);
    report_written(cli, path, result.type, result.file_bytes);
    if (cli->json) {
        report_result(cli->json, &result);
    } else {
        print_result(&result);
    }
    return SNUG_OK;
}
