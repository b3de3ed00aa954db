#include "runtime/trail.h"

#include <string.h>

snug_status trails_init(Runtime *runtime, Ledger *ledger, snug_error *error) {
    const PlanRequest *request = &runtime->plan->request;
    if (!graph_has_draft_head(request->graph)) {
        return SNUG_OK;
    }
    runtime->head_trails =
        ledger_alloc(ledger, head_trail_bytes(request->graph) * request->sequences);
    return runtime->head_trails != NULL ? SNUG_OK : FAIL_MEMORY(ledger, "the drafting head", error);
}

Trail *trail_of(Runtime *runtime, uint32_t sequence) {
    Trail *trail =
        (Trail *)(runtime->head_trails + sequence * head_trail_bytes(runtime_graph(runtime)));
    if (runtime->cache.is_replaced[sequence]) {
        runtime->cache.is_replaced[sequence] = false;
        trail->first = trail->end = trail->drafted = 0;
    }
    return trail;
}

void trail_recall(Runtime *runtime, const TokenBatch *batch, const float *hidden, float *out) {
    const size_t width = runtime_graph(runtime)->width;
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        Trail *trail = trail_of(runtime, span->sequence);
        /* Without the state, this one key of the head is poor, which can only cost guesses. */
        if (trail_leads_to(trail, span->position)) {
            memcpy(out, trail_row(trail, span->position - 1, width), width * sizeof *out);
        } else {
            memset(out, 0, width * sizeof *out);
        }
        memcpy(out + width, hidden, (span->count - 1) * width * sizeof *out);
        hidden += span->count * width;
        out += span->count * width;
    }
}

void trail_remember(Runtime *runtime, const TokenBatch *batch) {
    const Graph *graph = runtime_graph(runtime);
    if (!graph_has_draft_head(graph)) {
        return;
    }
    const size_t width = graph->width;
    const ValueId id = graph_output(graph, GRAPH_OUTPUT_HIDDEN);
    const float *span_end = runtime_value(runtime, id);
    for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        const uint32_t rows = graph->values[id].outputs_only ? span->outputs : span->count;
        const uint32_t kept = (uint32_t)size_min(rows, HEAD_TRAIL_ROWS);
        const uint32_t end = span->position + span->count;
        Trail *trail = trail_of(runtime, span->sequence);
        span_end += rows * width;
        for (uint32_t back = 1; back <= kept; back++) {
            memcpy(trail_row(trail, end - back, width), span_end - back * width,
                   width * sizeof(float));
        }
        trail->first = trail_leads_to(trail, end - kept) && kept == span->count
                           ? (uint32_t)size_max(trail->first, size_sub(end, HEAD_TRAIL_ROWS))
                           : end - kept;
        trail->end = end;
        trail->drafted = 0;
    }
}
