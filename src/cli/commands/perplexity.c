/* snug perplexity, by llama-perplexity's method so that the two figures compare: the text is cut
 * into chunks of one context, and each chunk's second half is scored given its first. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/prompt.h"
#include "cli/tally.h"

enum { DEFAULT_CHUNK_TOKENS = 512 };

typedef struct scoring {
    size_t chunk_tokens, chunks;
    int32_t start_token; /* replaces the first of each chunk; -1 if the model adds none */
    tally losses;
} scoring;

static snug_status find_start_token(cli *app, int32_t *start_token) {
    const snug_model_info *model = snug_model_describe(app->model);
    *start_token = -1;
    if (!model->tokenizer || app->options.no_bos)
        return SNUG_OK;
    int32_t *added;
    size_t count;
    TRY(snug_tokenize(app->model, "", 0, 0, &added, &count, &app->error));
    if (count > 0 && added[0] == model->bos_token)
        *start_token = added[0];
    snug_free(added);
    return SNUG_OK;
}

static snug_status plan_scoring(cli *app, scoring *work) {
    const cli_options *flags = &app->options;
    uint32_t trained = snug_model_describe(app->model)->trained_context;
    work->chunk_tokens = (size_t)flags->context;
    if (work->chunk_tokens == 0)
        work->chunk_tokens =
            trained >= 4 && trained < DEFAULT_CHUNK_TOKENS ? trained : DEFAULT_CHUNK_TOKENS;
    work->chunks = app->token_count / work->chunk_tokens;
    if (work->chunks == 0)
        return CLI_FAIL(&app->error, SNUG_BAD_USAGE,
                        "the text has %zu tokens and one chunk takes %zu; give a longer text or a "
                        "smaller -c",
                        app->token_count, work->chunk_tokens);
    if (flags->chunks > 0 && (size_t)flags->chunks < work->chunks)
        work->chunks = (size_t)flags->chunks;
    TRY(find_start_token(app, &work->start_token));

    snug_plan_options options = cli_plan_options(app);
    options.context = (uint32_t)work->chunk_tokens;
    options.all_logits = true;
    options.host_bytes = app->token_count * sizeof *app->tokens;
    return snug_plan_create(app->model, &options, &app->plan, &app->error);
}

static snug_status score_chunks(cli *app, scoring *work, double *log_probabilities) {
    size_t first = work->chunk_tokens / 2 + 1;
    for (size_t chunk = 0; chunk < work->chunks; chunk++) {
        char step[64] = "scoring";
        if (chunk > 0)
            snprintf(step, sizeof step, "perplexity so far %.4f", exp(work->losses.mean));
        if (!progress_update(&app->bar, step, chunk, work->chunks))
            return CLI_FAIL(&app->error, SNUG_FAILED, "interrupted");
        int32_t *tokens = app->tokens + chunk * work->chunk_tokens;
        if (work->start_token >= 0)
            tokens[0] = work->start_token;
        TRY(snug_score_with_progress(app->session, tokens, work->chunk_tokens, first,
                                     &progress_unshown, log_probabilities, &app->error));
        for (size_t i = 0; i < work->chunk_tokens - first; i++)
            tally_add(&work->losses, -log_probabilities[i]);
    }
    return SNUG_OK;
}

static void show_result(cli *app, const scoring *work) {
    double perplexity = exp(work->losses.mean);
    double standard_error =
        perplexity * tally_deviation(&work->losses) / sqrt((double)work->losses.count);
    progress_clear(&app->bar);
    if (!app->json) {
        printf("perplexity %.4f +/- %.4f (%" PRIu64 " tokens scored, %zu x %zu read)\n", perplexity,
               standard_error, work->losses.count, work->chunks, work->chunk_tokens);
        return;
    }
    report_real(app->json, "perplexity", perplexity);
    report_real(app->json, "standard_error", standard_error);
    report_count(app->json, "chunks", work->chunks);
    report_count(app->json, "scored_tokens", work->losses.count);
    cli_report_session(app);
}

snug_status command_perplexity(cli *app) {
    scoring work = {0};
    if (app->options.chunks == 0)
        return CLI_FAIL(&app->error, SNUG_BAD_USAGE, "--chunks takes 1 or more, or -1 for all");
    TRY(prompt_load(app, USE_WEIGHTS, SNUG_TOKENIZE_NO_SPECIAL));
    TRY(plan_scoring(app, &work));
    TRY(cli_start_session(app));
    double *log_probabilities = malloc(work.chunk_tokens * sizeof *log_probabilities);
    if (!log_probabilities)
        return CLI_FAIL_MEMORY(&app->error);
    snug_status status = score_chunks(app, &work, log_probabilities);
    free(log_probabilities);
    if (status == SNUG_OK)
        show_result(app, &work);
    return status;
}
