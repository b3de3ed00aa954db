/* snug perplexity. It follows llama-perplexity's method, so that the two figures are comparable:
 * the text is cut into chunks of one context, and each chunk's second half is scored. */
#include "base/error.h"
#include "cli/commands/commands.h"
#include "cli/commands/tally.h"
#include "cli/input/prompt.h"
#include "cli/output/report.h"

#include <inttypes.h>
#include <stdio.h>

enum { DEFAULT_CHUNK_TOKENS = 512 };

typedef struct Scoring {
    size_t chunk_tokens, chunks;
    int32_t start_token; /* the BOS that replaces each chunk's first token; -1 for none */
    Tally losses;
} Scoring;

static snug_status find_start_token(Cli *cli, int32_t *start_token, snug_error *error) {
    const snug_model_info *model = snug_model_describe(cli->model);
    *start_token = -1;
    if (!model->tokenizer || cli->options.no_bos) {
        return SNUG_OK;
    }
    int32_t *added;
    size_t count;
    TRY(snug_tokenize(cli->model, "", 0, 0, &added, &count, error));
    if (count > 0 && added[0] == model->bos_token) {
        *start_token = added[0];
    }
    snug_free(added);
    return SNUG_OK;
}

static snug_status plan_scoring(Cli *cli, Scoring *scoring, snug_error *error) {
    const CliOptions *flags = &cli->options;
    const uint32_t trained = snug_model_describe(cli->model)->trained_context;
    scoring->chunk_tokens = flags->plan.context;
    if (scoring->chunk_tokens == 0) {
        scoring->chunk_tokens =
            trained >= 4 && trained < DEFAULT_CHUNK_TOKENS ? trained : DEFAULT_CHUNK_TOKENS;
    }
    scoring->chunks = cli->token_count / scoring->chunk_tokens;
    if (scoring->chunks == 0) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "the text has %zu tokens and one chunk takes %zu; give a longer text or a "
                    "smaller -c",
                    cli->token_count, scoring->chunk_tokens);
    }
    if (flags->chunks > 0 && (size_t)flags->chunks < scoring->chunks) {
        scoring->chunks = (size_t)flags->chunks;
    }
    TRY(find_start_token(cli, &scoring->start_token, error));

    snug_plan_options options = setup_plan_options(cli);
    options.context = (uint32_t)scoring->chunk_tokens;
    options.all_logits = true;
    options.host_bytes = cli->token_count * sizeof *cli->tokens;
    return snug_plan_create(cli->model, &options, &cli->plan, error);
}

static snug_status score_chunks(Cli *cli, Scoring *scoring, double *log_probabilities,
                                snug_error *error) {
    const size_t first = scoring->chunk_tokens / 2 + 1;
    for (size_t chunk = 0; chunk < scoring->chunks; chunk++) {
        char step[64] = "scoring";
        if (chunk > 0) {
            snprintf(step, sizeof step, "perplexity so far %.4f", exp(scoring->losses.mean));
        }
        TRY(progress_report(&cli->progress, step, chunk, scoring->chunks, error));
        int32_t *tokens = cli->tokens + chunk * scoring->chunk_tokens;
        if (scoring->start_token >= 0) {
            tokens[0] = scoring->start_token;
        }
        TRY(snug_score_with_progress(cli->session, tokens, scoring->chunk_tokens, first,
                                     &progress_silent, log_probabilities, error));
        for (size_t i = 0; i < scoring->chunk_tokens - first; i++) {
            tally_add(&scoring->losses, -log_probabilities[i]);
        }
    }
    return SNUG_OK;
}

static void show_result(Cli *cli, const Scoring *scoring) {
    const double perplexity = exp(scoring->losses.mean);
    const double standard_error =
        perplexity * tally_deviation(&scoring->losses) / sqrt((double)scoring->losses.count);
    progress_clear(&cli->bar);
    if (!cli->json) {
        printf("perplexity %.4f +/- %.4f (%" PRIu64 " tokens scored, %zu x %zu read)\n", perplexity,
               standard_error, scoring->losses.count, scoring->chunks, scoring->chunk_tokens);
        return;
    }
    report_real(cli->json, "perplexity", perplexity);
    report_real(cli->json, "standard_error", standard_error);
    json_write_count(cli->json, "chunks", scoring->chunks);
    json_write_count(cli->json, "scored_tokens", scoring->losses.count);
    plan_json_write_session(cli->json, cli->session);
}

snug_status command_perplexity(Cli *cli, snug_error *error) {
    Scoring scoring = {0};
    if (cli->options.chunks == 0) {
        return FAIL(error, SNUG_BAD_USAGE, "--chunks takes 1 or more, or -1 for all");
    }
    TRY(prompt_load(cli, error));
    TRY(plan_scoring(cli, &scoring, error));
    TRY(setup_start_session(cli, error));
    double *log_probabilities =
        ledger_alloc(&cli->ledger, scoring.chunk_tokens * sizeof *log_probabilities);
    if (!log_probabilities) {
        return FAIL_OUT_OF_MEMORY(error);
    }
    const snug_status status = score_chunks(cli, &scoring, log_probabilities, error);
    ledger_free(log_probabilities);
    if (status == SNUG_OK) {
        show_result(cli, &scoring);
    }
    return status;
}
