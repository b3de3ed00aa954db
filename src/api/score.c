/* How likely the model finds each token of a text. */
#include "base/size.h"
#include "engine/admission.h"
#include "engine/session.h"
#include "runtime/cache_range.h"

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

snug_status snug_score(snug_session *session, const int32_t *tokens, size_t count, size_t first,
                       double *log_probabilities, snug_error *error) {
    return snug_score_with_progress(session, tokens, count, first, NULL, log_probabilities, error);
}

snug_status snug_score_with_progress(snug_session *session, const int32_t *tokens, size_t count,
                                     size_t first, const snug_progress *progress,
                                     double *log_probabilities, snug_error *error) {
    const snug_plan *plan = session->plan;
    if (!plan->all_logits || first < 1 || first > count) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "scoring needs a plan with all_logits, and a first token from 1 to %zu", count);
    }
    TRY(session_check_length(session, "text", count, error));
    TRY(check_token_ids(plan->model->ops, tokens, count, error));
    TRY(admission_clear(session, error));
    for (size_t next = first; next < count;) {
        const uint32_t rows = (uint32_t)size_min(plan->plan->output_rows, count - next);
        const SequenceGoal goal = {.tokens = tokens,
                                   .count = (uint32_t)next + rows - 1,
                                   .outputs = rows,
                                   .scored_length = (uint32_t)count,
                                   .progress = progress};
        const float *logits;
        TRY(sequence_reach(&session->jobs->sequence, &goal, &logits, error));
        ScoreJob job = {logits, plan->model->ops->vocabulary, tokens + next,
                        log_probabilities + (next - first)};
        pool_run(session->pool, rows, score_row, &job);
        next += rows;
    }
    for (size_t i = first; i < count; i++) {
        if (!isfinite(log_probabilities[i - first])) {
            return cache_range_explain_logits(session->runtime, i, error);
        }
    }
    return SNUG_OK;
}
