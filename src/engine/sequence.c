#include "engine/sequence.h"

#include "base/progress.h"
#include "base/size.h"

#include <string.h>

matmul_path sequence_prompt_path(const plan *chosen, uint32_t tokens) {
    return size_min(tokens, chosen->batch) >= MATMUL_PANEL_TOKENS ? MATMUL_PANEL : MATMUL_FUSED;
}

snug_status check_token_ids(const graph *model, const int32_t *tokens, size_t count,
                            snug_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (tokens[i] < 0 || (uint32_t)tokens[i] >= model->vocabulary) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "token id %d is outside the model's vocabulary, which runs from 0 to %u",
                        tokens[i], model->vocabulary - 1);
        }
    }
    return SNUG_OK;
}

static void keep_shared_prefix(sequence *state, const sequence_goal *goal) {
    const uint32_t switches_after = state->machine->chosen->request.model->extended_after;
    const bool extended =
        switches_after != 0 && size_max(goal->count, goal->scored_length) > switches_after;
    /* LongRoPE changes the angles of every position at once, which makes the cache stale. */
    const uint64_t most =
        extended == state->extended ? size_min(state->length, goal->count - goal->outputs) : 0;
    uint32_t shared = 0;
    while (shared < most && state->tokens[shared] == goal->tokens[shared]) {
        shared++;
    }
    state->length = kv_cache_rewind(&state->machine->cache, 0, shared);
    state->extended = extended;
}

snug_status sequence_reach(sequence *state, const sequence_goal *goal, sequence_result *result,
                           snug_error *error) {
    const plan *chosen = state->machine->chosen;
    keep_shared_prefix(state, goal);
    result->reused = state->length;
    const uint32_t fresh = goal->count - state->length;
    TRY(check_token_ids(chosen->request.model, goal->tokens + state->length, fresh, error));

    /* Drafted tokens take the path of decoding, so checking them gives decoding's very logits. */
    const bool scoring = goal->scored_length != 0;
    const matmul_path path =
        sequence_prompt_path(chosen, scoring ? goal->scored_length : fresh - goal->outputs + 1);
    while (state->length < goal->count) {
        TRY(progress_report(goal->progress, "prompt", state->length - result->reused, fresh,
                            error));
        const uint32_t left = goal->count - state->length;
        const bool last = left <= chosen->batch;
        const span part = {.position = state->length,
                           .count = last ? left
                                         : (uint32_t)size_min(chosen->batch, left - goal->outputs),
                           .outputs = last ? goal->outputs : 0,
                           .extended = state->extended};
        const token_batch work = {goal->tokens + state->length, &part, 1, path,
                                  scoring ? path : MATMUL_FUSED};
        TRY(runtime_forward(state->machine, &work, &result->logits, error));
        memcpy(state->tokens + state->length, work.tokens, part.count * sizeof *state->tokens);
        state->length += part.count;
    }
    return progress_report(goal->progress, "prompt", fresh, fresh, error);
}
