#include "engine/sequence.h"

#include "base/progress.h"
#include "base/size.h"
#include "runtime/relay.h"

#include <string.h>

MatmulPath sequence_prompt_path(const Plan *plan, uint32_t tokens) {
    return size_min(tokens, plan->batch) >= MATMUL_PANEL_TOKENS ? MATMUL_PANEL : MATMUL_FUSED;
}

bool sequence_is_long_path(const Plan *plan, MatmulPath path) {
    return path == sequence_prompt_path(plan, UINT32_MAX);
}

snug_status check_token_ids(const Graph *graph, const int32_t *tokens, size_t count,
                            snug_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (tokens[i] < 0 || (uint32_t)tokens[i] >= graph->vocabulary) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "token id %d is outside the model's vocabulary, which runs from 0 to %u",
                        tokens[i], graph->vocabulary - 1);
        }
    }
    return SNUG_OK;
}

bool sequence_is_extended(const Sequence *sequence, uint64_t length) {
    const uint32_t switches_after = sequence->runtime->plan->request.graph->extended_after;
    return switches_after != 0 && length > switches_after;
}

uint32_t sequence_match(const Sequence *sequence, const int32_t *tokens, uint32_t count,
                        bool extended) {
    const uint64_t most = extended == sequence->extended ? size_min(sequence->length, count) : 0;
    uint32_t shared = 0;
    while (shared < most && sequence->tokens[shared] == tokens[shared]) {
        shared++;
    }
    return shared;
}

void sequence_rewind(Sequence *sequence, uint32_t position) {
    sequence->length = kv_cache_rewind(&sequence->runtime->cache, sequence->index, position);
    sequence->exact_length = (uint32_t)size_min(sequence->exact_length, sequence->length);
}

void sequence_fork(Sequence *sequence, const Sequence *source, uint32_t position) {
    sequence->length =
        kv_cache_fork(&sequence->runtime->cache, sequence->index, source->index, position);
    sequence->exact_length = (uint32_t)size_min(source->exact_length, sequence->length);
}

void sequence_claim(Sequence *sequence, CacheOwner owner) {
    if (!cache_owner_equals(sequence->owner, owner)) {
        sequence_rewind(sequence, 0);
        sequence->owner = owner;
    }
}

Span sequence_span(const Sequence *sequence, uint32_t count, uint32_t outputs) {
    return (Span){sequence->index, sequence->length, count, outputs, sequence->extended};
}

void sequence_advance(Sequence *sequence, uint32_t count, MatmulPath path) {
    if (sequence_is_long_path(sequence->runtime->plan, path) &&
        sequence->exact_length == sequence->length) {
        sequence->exact_length += count;
    }
    sequence->length += count;
}

void sequence_save_for_guesses(const Sequence *sequence) {
    KvCache *cache = &sequence->runtime->cache;
    if (cache->is_recurrent) {
        kv_cache_save(cache, sequence->index, cache->snapshots - 1);
    }
}

snug_status sequence_reach(Sequence *sequence, const SequenceGoal *goal, const float **logits,
                           snug_error *error) {
    const Plan *plan = sequence->runtime->plan;
    const bool extended =
        sequence_is_extended(sequence, size_max(goal->count, goal->scored_length));
    sequence_rewind(sequence,
                    sequence_match(sequence, goal->tokens, goal->count - goal->outputs, extended));
    sequence->extended = extended;
    const uint32_t fresh = goal->count - sequence->length;
    memcpy(sequence->tokens + sequence->length, goal->tokens + sequence->length,
           fresh * sizeof *sequence->tokens);

    const bool scoring = goal->scored_length != 0;
    const MatmulPath path = sequence_prompt_path(plan, scoring ? goal->scored_length : fresh);
    while (sequence->length < goal->count) {
        const uint32_t left = goal->count - sequence->length;
        const Span span =
            left <= plan->batch
                ? sequence_span(sequence, left, goal->outputs)
                : sequence_span(sequence, (uint32_t)size_min(plan->batch, left - goal->outputs), 0);
        const TokenBatch batch = {sequence->tokens + sequence->length, &span, 1, path,
                                  scoring ? path : MATMUL_FUSED};
        TRY(relay_run(sequence->runtime, &batch, logits, error));
        sequence_advance(sequence, span.count, path);
        TRY(progress_report(goal->progress, "scoring", sequence->length, goal->scored_length,
                            error));
    }
    return SNUG_OK;
}
