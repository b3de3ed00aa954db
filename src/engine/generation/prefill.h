/* What all prefills have in common, and a plain prefill for callers that need no scheduler: a draft
 * model and scoring. Jobs are prefilled in chunks by scheduler.c. */
#ifndef SNUG_ENGINE_GENERATION_PREFILL_H
#define SNUG_ENGINE_GENERATION_PREFILL_H

#include "kv/prefix_cache.h"
#include "runtime/runtime.h"

/* Whether a text of this length takes LongRoPE's second set of angles, at every position. */
static inline bool length_is_extended(const Graph *graph, uint64_t length) {
    return graph->extended_after != 0 && length > graph->extended_after;
}

/* The span for a sequence's next `count` tokens, with logits for the last `outputs` of them. */
static inline Span sequence_span(const Sequence *sequence, uint32_t count, uint32_t outputs) {
    return (Span){sequence->index, sequence->length, count, outputs, sequence->extended};
}

snug_status check_token_ids(const Graph *graph, const int32_t *tokens, size_t count,
                            snug_error *error);

typedef struct PrefillRequest {
    const int32_t *tokens;
    uint32_t count; /* at least `outputs`, and at most the context */
    uint32_t
        outputs; /* logits are wanted for this many last tokens: up to the plan's output_rows */
    /* For a text that is scored in several calls: its total tokens, and the progress callback. */
    uint32_t scored_length;
    const snug_progress *progress;
} PrefillRequest;

/* Makes a sequence hold the request's tokens, evaluating only those after the prefix that it has
 * already. No other sequence of the runtime may be in use. */
snug_status prefill_sequence(Runtime *runtime, Sequence *sequence, const PrefillRequest *request,
                             const float **logits, snug_error *error);

#endif
