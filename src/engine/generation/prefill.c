#include "engine/generation/prefill.h"

#include "base/error.h"

#include <string.h>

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

snug_status prefill_sequence(Runtime *runtime, Sequence *sequence, const PrefillRequest *request,
                             const float **logits, snug_error *error) {
    const uint32_t count = request->count, outputs = request->outputs;
    const bool extended =
        length_is_extended(runtime->plan->request.graph, size_max(count, request->scored_length));
    sequence_trim(sequence, sequence_match(sequence, request->tokens, count - outputs, extended));
    sequence->extended = extended;
    const uint32_t uncached = count - sequence->length;
    memcpy(sequence->tokens + sequence->length, request->tokens + sequence->length,
           uncached * sizeof *sequence->tokens);

    const uint32_t batch_size = runtime->plan->batch;
    while (sequence->length < count) {
        const uint32_t left = count - sequence->length;
        const Span span =
            left <= batch_size
                ? sequence_span(sequence, left, outputs)
                : sequence_span(sequence, (uint32_t)size_min(batch_size, left - outputs), 0);
        TokenBatch batch = {
            .tokens = sequence->tokens + sequence->length, .spans = &span, .span_count = 1};
        runtime_submit(runtime, &batch);
        TRY(runtime_complete(runtime, &batch, logits, error));
        sequence->length += span.count;
        TRY(progress_report(request->progress, "scoring", sequence->length, request->scored_length,
                            error));
    }
    return SNUG_OK;
}
