/* The drafter that runs a model's MTP head or assistant, inside the target's own runtime. */
#include "engine/speculation/drafter.h"

#include "engine/session.h"
#include "runtime/head.h"

#include <string.h>

_Static_assert(MOST_DRAFTING_JOBS <= HEAD_MOST_QUERIES, "a step has a query for each job");

static DraftLimits head_limits(const Drafter *drafter) {
    const Runtime *runtime = session_runtime(drafter->session);
    return (DraftLimits){.jobs = head_is_resident(runtime) ? MOST_DRAFTING_JOBS : 0,
                         .rows = runtime->plan->output_rows,
                         .vocabulary = runtime->plan->request.graph->vocabulary,
                         .starts_alone = true,
                         .chain_guesses = HEAD_MOST_TOKENS - 1};
}

static PassCost head_cost(const Drafter *drafter) {
    return head_step_cost(session_runtime(drafter->session)->plan);
}

static uint32_t head_text_rows(const Drafter *drafter, const DraftSpan *span) {
    (void)drafter;
    return span->text_length - span->target->length;
}

/* Writes the tokens that the target's KV cache lacks. Returns a count of 0 if they are too many. */
static HeadQuery query_for(const DraftSpan *span, int32_t tokens[HEAD_MOST_TOKENS]) {
    const Sequence *target = span->target;
    const uint32_t text = span->text_length - target->length;
    const uint32_t guesses = span->evaluated + span->count;
    if (text + guesses > HEAD_MOST_TOKENS) {
        return (HeadQuery){target->index, tokens, 0};
    }
    memcpy(tokens, target->tokens + target->length, text * sizeof *tokens);
    memcpy(tokens + text, span->guesses, guesses * sizeof *tokens);
    return (HeadQuery){target->index, tokens, text + guesses};
}

static snug_status head_step(Drafter *drafter, const DraftStep *step, const float **logits,
                             snug_error *error) {
    Runtime *runtime = session_runtime(drafter->session);
    const uint32_t vocabulary = runtime->plan->request.graph->vocabulary;
    int32_t tokens[MOST_DRAFTING_JOBS][HEAD_MOST_TOKENS];
    HeadQuery queries[MOST_DRAFTING_JOBS];
    uint32_t count = 0;
    uint64_t blocks = 0;
    *logits = NULL;
    for (const DraftSpan *span = step->spans; span < step->spans + step->span_count; span++) {
        if (!step->is_first && span->count == 0) {
            continue;
        }
        queries[count] = query_for(span, tokens[count]);
        if (!head_can_answer(runtime, &queries[count++])) {
            return SNUG_OK;
        }
        blocks |= head_choose_blocks(vocabulary, span->target->tokens, span->text_length);
    }
    return head_guess(runtime, queries, count, blocks, logits, error);
}

/* No step has changed a sequence. */
static void head_end(Drafter *drafter, const DraftSpan *spans, uint32_t count) {
    (void)drafter, (void)spans, (void)count;
}

const DrafterOps head_drafter = {.acceptance = (float)HEAD_ACCEPTANCE,
                                 .blur = 0.6F,
                                 .limits = head_limits,
                                 .typical_cost = head_cost,
                                 .text_rows = head_text_rows,
                                 .step = head_step,
                                 .end = head_end};
