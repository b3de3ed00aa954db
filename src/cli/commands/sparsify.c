/* snug sparsify */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/size.h"
#include "cli/prompt.h"
#include "cli/terminal/figure.h"
#include "cli/terminal/terminal.h"

enum { AMPLE_FITTED_TOKENS = 8192 };

/* NAME.powerinfer.gguf in the current folder, for the model a/b/NAME, NAME.gguf or org/NAME:tag. */
static void name_output(const char *model, char path[PATH_MAX]) {
    static const char *const extensions[] = {".gguf", ".safetensors", ".bin", ".pt", ".pth"};
    char resolved[PATH_MAX];
    size_t end = strlen(model);
    if (!model[strspn(model, "./")] && realpath(model, resolved)) {
        end = strlen(model = resolved);
    }
    while (end > 0 && model[end - 1] == '/') {
        end--;
    }
    const char *slash = memrchr(model, '/', end), *name = slash ? slash + 1 : model;
    size_t length = strcspn(name, ":/");
    for (size_t i = 0; i < COUNT_OF(extensions); i++) {
        size_t size = strlen(extensions[i]);
        if (length > size && strncasecmp(name + length - size, extensions[i], size) == 0) {
            length -= size;
        }
    }
    snprintf(path, PATH_MAX, "%.*s.powerinfer.gguf", (int)length, name);
}

/* The predictors should not depend on which system saved the text. */
static void unify_line_ends(OwnedText *text) {
    size_t kept = 0;
    for (size_t i = 0; i < text->length; i++) {
        if (text->bytes[i] != '\r') {
            text->bytes[kept++] = text->bytes[i];
        } else if (i + 1 == text->length || text->bytes[i + 1] != '\n') {
            text->bytes[kept++] = '\n';
        }
    }
    text->length = kept;
}

static snug_status load_text(Cli *cli) {
    OwnedText text = {0};
    snug_status status = prompt_read(cli, &text);
    if (status == SNUG_OK) {
        status = cli_open_model(cli, USE_WEIGHTS);
    }
    if (status == SNUG_OK) {
        unify_line_ends(&text);
        status = prompt_tokenize(cli, &text, SNUG_TOKENIZE_NO_SPECIAL);
    }
    free(text.bytes);
    return status;
}

typedef struct StepLog {
    Cli *cli;
    char last[64];
} StepLog;

/* The work can take hours, so where no bar can be drawn each step gets a line. */
static bool log_step(void *user, const char *step, uint64_t done, uint64_t total) {
    StepLog *steps = user;
    if (strcmp(step, steps->last) != 0 && !terminal_is_interactive(stderr)) {
        cli_note(steps->cli, "%s", step);
    }
    snprintf(steps->last, sizeof steps->last, "%s", step);
    return progress_update(&steps->cli->bar, step, done, total);
}

static snug_sparsify_options read_options(const Cli *cli) {
    const CliOptions *flags = &cli->options;
    snug_sparsify_options options = SNUG_SPARSIFY_OPTIONS_INIT;
    options.type = flags->output_type;
    options.memory_bytes = flags->memory_bytes;
    options.threads = flags->threads > 0 ? (uint32_t)flags->threads : 0;
    options.rank = (uint32_t)flags->predictor_rank;
    options.epochs = (uint32_t)flags->epochs;
    options.chunks = flags->chunks > 0 ? (uint32_t)flags->chunks : options.chunks;
    options.recall = flags->recall;
    options.perplexity_change = flags->perplexity_change;
    return options;
}

static double change_from(double before, const snug_sparsification *made) {
    return made->perplexity / before - 1;
}

static void warn(Cli *cli, const snug_sparsification *made) {
    if (made->fitted_tokens < AMPLE_FITTED_TOKENS) {
        cli_note(cli,
                 "warning: only %u tokens were fitted, so the figures are rough and the predictors "
                 "may not suit other text; about 300 KB of text is best",
                 made->fitted_tokens);
    }
    if (made->recall < cli->options.recall ||
        change_from(made->dense_perplexity, made) > cli->options.perplexity_change) {
        cli_note(cli, "warning: the held-out text misses a target; give more text, or a higher "
                      "--recall");
    }
    if (made->kept + made->predictor_share >= 1) {
        cli_note(cli, "warning: the predictors cost more than they save, so this file will be no "
                      "faster; give more text, or try another --predictor-rank");
    }
    if (!made->wrote_statistics) {
        cli_note(cli, "warning: the output's folder has an 'activation' already, which was kept; "
                      "if that is another model's, give this one a folder of its own");
    }
    if (made->caveat) {
        cli_note(cli, "warning: %s", made->caveat);
    }
}

static void print_result(const snug_sparsification *made) {
    terminal_row("Text", "%u tokens fitted; the figures are for %u others", made->fitted_tokens,
                 made->held_out_tokens);
    terminal_row("Sparsity", "%.1f%% of neurons are silent", 100 * made->sparsity);
    terminal_row("Recall", "%.1f%%; in the worst layer %.1f%%", 100 * made->recall,
                 100 * made->lowest_recall);
    terminal_row("Skipped", "%.1f%% of neurons, at a threshold of %.4g", 100 * (1 - made->kept),
                 made->threshold);
    terminal_row("Predictors", "rank %u, with %.1f%% as many weights as the FFNs", made->rank,
                 100 * made->predictor_share);
    terminal_row("Perplexity", "%.4f: %+.2f%% against %.4f with every neuron", made->perplexity,
                 100 * change_from(made->dense_perplexity, made), made->dense_perplexity);
    terminal_row("", "%+.2f%% against the original's %.4f",
                 100 * change_from(made->source_perplexity, made), made->source_perplexity);
}

static void report_result(Report *report, const char *path, const snug_sparsification *made) {
    report_string(report, "path", path);
    report_string(report, "type", made->type);
    report_count(report, "file_bytes", made->file_bytes);
    report_bool(report, "wrote_statistics", made->wrote_statistics);
    report_count(report, "fitted_tokens", made->fitted_tokens);
    report_count(report, "held_out_tokens", made->held_out_tokens);
    report_real(report, "sparsity", made->sparsity);
    report_real(report, "recall", made->recall);
    report_real(report, "lowest_recall", made->lowest_recall);
    report_real(report, "skipped", 1 - made->kept);
    report_real(report, "threshold", made->threshold);
    report_count(report, "rank", made->rank);
    report_real(report, "predictor_share", made->predictor_share);
    report_real(report, "perplexity", made->perplexity);
    report_real(report, "dense_perplexity", made->dense_perplexity);
    report_real(report, "source_perplexity", made->source_perplexity);
    report_real(report, "perplexity_change", change_from(made->dense_perplexity, made));
    report_string(report, "caveat", made->caveat);
    report_count(report, "minimum_bytes", made->minimum_bytes);
    report_count(report, "measured_peak_bytes", snug_peak_resident_bytes());
}

snug_status command_sparsify(Cli *cli) {
    const char *path = cli->options.output_path;
    char usual_path[PATH_MAX];
    if (!path) {
        name_output(cli->options.model, usual_path);
        path = usual_path;
    }
    if (!*path || strcmp(path, "-") == 0) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                        "sparsify does not write to standard output; name a file");
    }
    TRY(load_text(cli));
    snug_sparsify_options options = read_options(cli);
    StepLog steps = {.cli = cli};
    options.progress = (snug_progress){log_step, &steps};
    snug_sparsification made = SNUG_SPARSIFICATION_INIT;
    TRY(snug_sparsify(cli->model, cli->tokens, cli->token_count, path, &options, &made,
                      &cli->error));
    warn(cli, &made);
    cli_note(cli, "wrote %.800s: %s, %s, peak memory %s", path, made.type,
             figure_bytes(made.file_bytes).text, figure_bytes(snug_peak_resident_bytes()).text);
    if (cli->report) {
        report_result(cli->report, path, &made);
    } else {
        print_result(&made);
    }
    return SNUG_OK;
}
