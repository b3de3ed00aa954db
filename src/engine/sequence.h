/* A runtime's first sequence, together with the tokens that its cache holds. */
#ifndef SNUG_ENGINE_SEQUENCE_H
#define SNUG_ENGINE_SEQUENCE_H

#include "runtime/runtime.h"

typedef struct sequence {
    runtime *machine;
    int32_t *tokens; /* room for the context */
    uint32_t length;
    bool extended;
} sequence;

typedef struct sequence_goal {
    const int32_t *tokens;
    uint32_t count;         /* at least `outputs`, and at most the context */
    uint32_t outputs;       /* from 1 to the plan's output_rows */
    uint32_t scored_length; /* where this is a step in scoring a text, that text's length */
    const snug_progress *progress;
} sequence_goal;

typedef struct sequence_result {
    const float *logits; /* for the goal's last `outputs` tokens */
    uint32_t reused;
} sequence_result;

/* Makes the cache hold the goal's tokens, evaluating only those after the part that it shares. */
snug_status sequence_reach(sequence *state, const sequence_goal *goal, sequence_result *result,
                           snug_error *error);

/* The path for `tokens` new tokens of a prompt. It depends on their number and not on the batch
 * that the budget allows, so that the answers do not either. */
matmul_path sequence_prompt_path(const plan *chosen, uint32_t tokens);

snug_status check_token_ids(const graph *model, const int32_t *tokens, size_t count,
                            snug_error *error);

#endif
