#include "engine/sequence.h"

#include "base/progress.h"
#include "base/size.h"
#include "runtime/relay.h"

#include <string.h>

matmul_path sequence_prompt_path(const plan *chosen, uint32_t tokens) {
    return size_min(tokens, chosen->batch) >= MATMUL_PANEL_TOKENS ? MATMUL_PANEL : MATMUL_FUSED;
}

bool sequence_is_long_path(const plan *chosen, matmul_path path) {
    return path == sequence_prompt_path(chosen, UINT32_MAX);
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

bool sequence_is_extended(const sequence *state, uint64_t length) {
    const uint32_t switches_after = state->machine->chosen->request.model->extended_after;
    return switches_after != 0 && length > switches_after;
}

uint32_t sequence_match(const sequence *state, const int32_t *tokens, uint32_t count,
                        bool extended) {
    const uint64_t most = extended == state->extended ? size_min(state->length, count) : 0;
    uint32_t shared = 0;
    while (shared < most && state->tokens[shared] == tokens[shared]) {
        shared++;
    }
    return shared;
}

void sequence_rewind(sequence *state, uint32_t position) {
    state->length = kv_cache_rewind(&state->machine->cache, state->index, position);
    state->exact_length = (uint32_t)size_min(state->exact_length, state->length);
}

void sequence_fork(sequence *state, const sequence *source, uint32_t position) {
    state->length = kv_cache_fork(&state->machine->cache, state->index, source->index, position);
    state->exact_length = (uint32_t)size_min(source->exact_length, state->length);
}

void sequence_claim(sequence *state, cache_owner owner) {
    if (!cache_owner_equals(state->owner, owner)) {
        sequence_rewind(state, 0);
        state->owner = owner;
    }
}

span sequence_span(const sequence *state, uint32_t count, uint32_t outputs) {
    return (span){state->index, state->length, count, outputs, state->extended};
}

void sequence_advance(sequence *state, uint32_t count, matmul_path path) {
    if (sequence_is_long_path(state->machine->chosen, path) &&
        state->exact_length == state->length) {
        state->exact_length += count;
    }
    state->length += count;
}

void sequence_save_for_guesses(const sequence *state) {
    kv_cache *cache = &state->machine->cache;
    if (cache->is_recurrent) {
        kv_cache_save(cache, state->index, cache->snapshots - 1);
    }
}

snug_status sequence_reach(sequence *state, const sequence_goal *goal, const float **logits,
                           snug_error *error) {
    const plan *chosen = state->machine->chosen;
    const bool extended = sequence_is_extended(state, size_max(goal->count, goal->scored_length));
    sequence_rewind(state,
                    sequence_match(state, goal->tokens, goal->count - goal->outputs, extended));
    state->extended = extended;
    const uint32_t fresh = goal->count - state->length;
    memcpy(state->tokens + state->length, goal->tokens + state->length,
           fresh * sizeof *state->tokens);

    const bool scoring = goal->scored_length != 0;
    const matmul_path path = sequence_prompt_path(chosen, scoring ? goal->scored_length : fresh);
    while (state->length < goal->count) {
        const uint32_t left = goal->count - state->length;
        const span part =
            left <= chosen->batch
                ? sequence_span(state, left, goal->outputs)
                : sequence_span(state, (uint32_t)size_min(chosen->batch, left - goal->outputs), 0);
        const token_batch work = {state->tokens + state->length, &part, 1, path,
                                  scoring ? path : MATMUL_FUSED};
        TRY(relay_run(state->machine, &work, logits, error));
        sequence_advance(state, part.count, path);
        TRY(progress_report(goal->progress, "scoring", state->length, goal->scored_length, error));
    }
    return SNUG_OK;
}
