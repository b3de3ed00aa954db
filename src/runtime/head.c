#include "runtime/head.h"

#include <math.h>
#include <string.h>

#define BLOCKS 64
/* A block starts at a multiple of this, as the kernels' tiles of rows do. */
#define BLOCK_ROW_STEP 256
#define RECENT_TOKENS 2048

/* ---- The output matrix ---- */

static uint32_t block_rows(uint32_t vocabulary) {
    return (uint32_t)size_round_up(size_div_up(vocabulary, BLOCKS), BLOCK_ROW_STEP);
}

uint64_t head_choose_blocks(uint32_t vocabulary, const int32_t *text, uint32_t length) {
    const uint32_t rows = block_rows(vocabulary);
    const uint64_t common = size_div_up(HEAD_COMMON_TOKENS, rows);
    uint64_t blocks = common >= BLOCKS ? UINT64_MAX : (UINT64_C(1) << common) - 1;
    for (uint64_t i = size_sub(length, RECENT_TOKENS); i < length; i++) {
        blocks |= UINT64_C(1) << (uint32_t)text[i] / rows;
    }
    return blocks;
}

static const float *multiply_blocks(Runtime *runtime, uint32_t tokens, uint64_t blocks) {
    const Graph *graph = runtime_graph(runtime);
    const Op *op = &graph->ops[graph->draft_head.output_op];
    const bool is_own = graph->draft_head.output_op >= graph->draft_head.first_op;
    const MatrixId id = op_matrix(op);
    const Weight *weight = &graph->matrices[id];
    const WeightStore *store = &runtime->weights;
    const MatmulInput input = {
        .values = runtime_value(runtime, is_own ? op->in[0]
                                                : graph_output(graph, GRAPH_OUTPUT_DRAFT_HIDDEN)),
        .tokens = tokens,
        .column_order = store->matrices[id].column_order};
    float *logits = runtime_value(runtime, graph_output(graph, GRAPH_OUTPUT_LOGITS));
    cpu_matmul_prepare(&runtime->cpu, &weight->format, &input);
    const uint64_t step = block_rows(weight->rows);
    for (uint64_t first = 0, end; first < weight->rows; first = end) {
        const bool is_read = blocks >> first / step & 1;
        for (end = first; end < weight->rows && (blocks >> end / step & 1) == is_read;) {
            end = size_min(end + step, weight->rows);
        }
        if (is_read) {
            cpu_matmul(&runtime->cpu, &weight->format, &input,
                       store->buffers[id].data + first * weight->format.bytes,
                       (uint32_t)(end - first), logits + first, weight->rows);
        }
        for (uint64_t token = 0; !is_read && token < tokens; token++) {
            for (uint64_t row = first; row < end; row++) {
                logits[token * weight->rows + row] = -INFINITY;
            }
        }
    }
    const VectorId scale = op->matmul.scale, bias = op->matmul.bias;
    if (scale != NO_ID || bias != NO_ID) {
        cpu_scale_and_bias(&runtime->cpu, scale != NO_ID ? store->vectors[scale] : NULL,
                           bias != NO_ID ? store->vectors[bias] : NULL, logits, tokens,
                           weight->rows);
    }
    return logits;
}

/* ---- Drafting ---- */

static bool has_own_cache(const Graph *graph) {
    return graph->draft_head.recall_op < graph->first_output_op;
}

bool head_is_resident(const Runtime *runtime) {
    const WeightStore *store = &runtime->weights;
    const Graph *graph = runtime_graph(runtime);
    bool is_resident = store->plan != NULL && !weight_store_was_shed(store);
    for (uint32_t i = graph->draft_head.recall_op; is_resident && i < graph->op_count; i++) {
        const MatrixId id = op_matrix(&graph->ops[i]);
        is_resident = id == NO_ID || store->matrices[id].loaded_rows == graph->matrices[id].rows;
    }
    return is_resident;
}

bool head_can_answer(Runtime *runtime, const HeadQuery *query) {
    const uint32_t length = runtime->cache.slots[query->sequence].length;
    return query->count > 0 && query->count <= HEAD_MOST_TOKENS &&
           length + query->count <= runtime->plan->context &&
           trail_leads_to(trail_of(runtime, query->sequence), length);
}

/* Makes the trail end where its sequence does, and keeps of the guessed states those that the query
 * goes through before its last token. */
static void trail_follow(Trail *trail, uint32_t length, const HeadQuery *query) {
    uint32_t same = 0;
    while (trail->end == length && same < trail->drafted && same + 1 < query->count &&
           trail->tokens[same] == query->tokens[same]) {
        same++;
    }
    trail->first = length - 1;
    trail->end = length;
    trail->drafted = same;
}

/* One step of the head, which guesses the next hidden state on each of several trails. A head with
 * a KV cache stores the earlier guesses again, which costs little and leaves nothing to take back.
 */
typedef struct HeadStep {
    uint32_t count, token_count;
    Trail *trails[HEAD_MOST_QUERIES];
    Span spans[HEAD_MOST_QUERIES];   /* as the ops see them */
    Span written[HEAD_MOST_QUERIES]; /* as the KV cache does */
    int32_t tokens[HEAD_MOST_QUERIES * HEAD_MOST_TOKENS];
} HeadStep;

static void step_add(HeadStep *step, Runtime *runtime, const HeadQuery *query) {
    Trail *trail = trail_of(runtime, query->sequence);
    const bool stores = has_own_cache(runtime_graph(runtime));
    const uint32_t rows = stores ? trail->drafted + 1 : 1;
    trail->tokens[trail->drafted] = query->tokens[trail->drafted];
    memcpy(step->tokens + step->token_count, trail->tokens + trail->drafted + 1 - rows,
           rows * sizeof *step->tokens);
    step->token_count += rows;
    step->trails[step->count] = trail;
    step->spans[step->count] = (Span){.sequence = query->sequence,
                                      .position = stores ? trail->end : trail->end - 1,
                                      .count = rows,
                                      .outputs = 1};
    step->written[step->count++] =
        (Span){.sequence = query->sequence, .position = trail->end, .count = stores ? rows : 0};
}

static bool step_fits(const HeadStep *step, const Runtime *runtime) {
    uint64_t pages = 0;
    for (const Span *span = step->written; span < step->written + step->count; span++) {
        pages +=
            kv_cache_pages_wanted(&runtime->cache, span->sequence, span->position + span->count);
    }
    return step->token_count <= runtime->plan->batch && step->count <= runtime->plan->output_rows &&
           pages <= kv_cache_pool(&runtime->cache)->available;
}

static snug_status step_compute(const HeadStep *step, Runtime *runtime, snug_error *error) {
    const Graph *graph = runtime_graph(runtime);
    const size_t width = graph->width;
    float *recalled = runtime_value(runtime, graph->ops[graph->draft_head.recall_op].out);
    for (uint32_t i = 0; i < step->count; i++) {
        Trail *trail = step->trails[i];
        for (uint32_t back = step->spans[i].count; back > 0; back--, recalled += width) {
            memcpy(recalled, trail_row(trail, trail->end + trail->drafted - back, width),
                   width * sizeof *recalled);
        }
    }
    const TokenBatch batch = {
        .tokens = step->tokens, .spans = step->spans, .span_count = step->count};
    TRY(runtime_run_head(runtime, &batch, error));
    const float *guessed = runtime_value(runtime, graph_output(graph, GRAPH_OUTPUT_DRAFT_HIDDEN));
    for (uint32_t i = 0; i < step->count; i++, guessed += width) {
        Trail *trail = step->trails[i];
        memcpy(trail_row(trail, trail->end + trail->drafted++, width), guessed,
               width * sizeof *guessed);
    }
    return SNUG_OK;
}

/* Trouble in the KV cache only ends the draft. The model's next pass meets it again if it lasts. */
static snug_status step_run(const HeadStep *step, Runtime *runtime, bool *is_done,
                            snug_error *error) {
    KvCache *cache = &runtime->cache;
    *is_done = false;
    if (!step_fits(step, runtime)) {
        return SNUG_OK;
    }
    snug_error cause;
    snug_status status = kv_pass_begin_draft(cache, step->written, step->count, &cause);
    if (status == SNUG_OK) {
        /* Making room for pages may have moved weights. */
        *is_done = head_is_resident(runtime);
        status = *is_done ? step_compute(step, runtime, &cause) : SNUG_OK;
        kv_pass_end_draft(cache, step->written, step->count);
    } else if (cache->store.trouble != TROUBLE_NONE) {
        status = SNUG_OK;
    }
    *is_done &= cache->store.trouble == TROUBLE_NONE;
    cache->store.trouble = TROUBLE_NONE;
    if (status != SNUG_OK) {
        runtime->fault = cause;
        return FAIL(error, status, "%s", cause.message);
    }
    return SNUG_OK;
}

snug_status head_guess(Runtime *runtime, const HeadQuery *queries, uint32_t count, uint64_t blocks,
                       const float **logits, snug_error *error) {
    *logits = NULL;
    uint32_t steps = 0;
    for (const HeadQuery *query = queries; query < queries + count; query++) {
        Trail *trail = trail_of(runtime, query->sequence);
        trail_follow(trail, runtime->cache.slots[query->sequence].length, query);
        steps = (uint32_t)size_max(steps, query->count - trail->drafted);
    }
    /* Each query joins in so that all end with the last step. */
    bool is_done = runtime->fault.status == SNUG_OK;
    for (; is_done && steps > 0; steps--) {
        HeadStep step = {0};
        for (const HeadQuery *query = queries; query < queries + count; query++) {
            if (query->count - trail_of(runtime, query->sequence)->drafted == steps) {
                step_add(&step, runtime, query);
            }
        }
        TRY(step_run(&step, runtime, &is_done, error));
    }
    *logits = is_done && count > 0 ? multiply_blocks(runtime, count, blocks) : NULL;
    return SNUG_OK;
}
