/* Scoring: the log-probability of each token of a text, given the tokens before it. */
#include "engine/session.h"
#include "runtime/runtime.h"

#include <math.h>

typedef struct ScoreJob {
    const float *logits;
    uint32_t vocabulary;
    const int32_t *targets;
    double *out;
} ScoreJob;

static void score_row(void *argument, uint32_t row, uint32_t thread) {
    (void)thread;
    const ScoreJob *job = argument;
    const float *logits = job->logits + (size_t)row * job->vocabulary;
    float highest = logits[0];
    for (uint32_t i = 1; i < job->vocabulary; i++) {
        highest = logits[i] > highest ? logits[i] : highest;
    }
    double total = 0;
    for (uint32_t i = 0; i < job->vocabulary; i++) {
        total += expf(logits[i] - highest);
    }
    job->out[row] = (double)logits[job->targets[row]] - highest - log(total);
}

static snug_status score_text(snug_session *session, const int32_t *tokens, uint32_t count,
                              uint32_t first, const snug_progress *progress,
                              double *log_probabilities, snug_error *error) {
    Runtime *runtime = session_runtime(session);
    session_clear_cache(session);
    for (uint32_t next = first; next < count;) {
        const uint32_t rows = (uint32_t)size_min(runtime->plan->output_rows, count - next);
        const PrefillRequest request = {tokens, next + rows - 1, rows, count, progress};
        const float *logits;
        TRY(prefill_sequence(runtime, session_prefixes(session)->sequences, &request, &logits,
                             error));
        ScoreJob job = {logits, session->plan->model->graph->vocabulary, tokens + next,
                        log_probabilities + (next - first)};
        pool_run(session->engine->pool, rows, score_row, &job);
        next += rows;
    }
    for (uint32_t i = first; i < count; i++) {
        if (!isfinite(log_probabilities[i - first])) {
            return cache_range_explain_logits(runtime, i, error);
        }
    }
    return SNUG_OK;
}

snug_status snug_score_with_progress(snug_session *session, const int32_t *tokens, size_t count,
                                     size_t first, const snug_progress *progress,
                                     double *log_probabilities, snug_error *error) {
    if (!session->plan->all_logits || first < 1 || first > count) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "scoring needs a plan with all_logits, and a first token from 1 to %zu", count);
    }
    TRY(session_check_length(session, "text", count, error));
    TRY(check_token_ids(session->plan->model->graph, tokens, count, error));
    TRY(session_check_idle(session, error));
    TRY(session_begin_use(session, progress, error));
    const snug_status status = score_text(session, tokens, (uint32_t)count, (uint32_t)first,
                                          progress, log_probabilities, error);
    session_end_use(session);
    return status;
}
