/* The drafters that run a whole model: the target's low-bit copy, which borrows the target's KV
 * cache for a round, and a draft model, which has its own. */
#include "engine/speculation/drafter.h"

#include "engine/generation/admission.h"
#include "engine/generation/trouble.h"

#include <string.h>

/* A draft model evaluates a longer stretch of text in passes of its own. */
#define MOST_TEXT_ROWS 8

bool runtime_takes_branches(const Runtime *runtime) {
    const Graph *graph = runtime->plan->request.graph;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_attention(op) != NULL && !op_stores_pages(op)) {
            return false;
        }
    }
    return !runtime->cache.is_recurrent && runtime->devices == NULL && runtime->ranks == NULL;
}

/* One pass of a drafter. */
typedef struct DraftPass {
    Span spans[MOST_DRAFTING_JOBS];
    TreeRow tree[2 * TREE_MAX_SLOTS];
    TokenBatch batch;
} DraftPass;

/* Lays out the text that the drafter's sequences lack, and the step's guesses. */
static void pass_fill(DraftPass *pass, const Drafter *drafter, const DraftStep *step) {
    int32_t *tokens = drafter->session->buffers.batch_tokens;
    const TreeRow *masks = step->tree;
    uint32_t rows = 0, span_count = 0;
    for (uint32_t i = 0; i < step->span_count; i++) {
        const DraftSpan *span = &step->spans[i];
        const Sequence *sequence = drafter->sequences[i];
        const uint32_t first = rows;
        for (uint32_t at = sequence->length; at < span->text_length; at++, rows++) {
            tokens[rows] = span->target->tokens[at];
            pass->tree[rows] = (TreeRow){at, span->text_length, {0}};
        }
        for (uint32_t k = 0; k < span->count; k++, rows++) {
            tokens[rows] = span->guesses[span->evaluated + k];
            pass->tree[rows] = masks != NULL ? *masks++ : (TreeRow){0};
        }
        if (rows > first) {
            pass->spans[span_count++] =
                sequence_span(sequence, rows - first, span->count + step->is_first);
        }
    }
    pass->batch = (TokenBatch){.tokens = tokens,
                               .spans = pass->spans,
                               .span_count = span_count,
                               .tree = masks != NULL ? pass->tree : NULL};
}

/* After trouble with the KV cache, `*logits` is NULL and `error` has the cause. */
static snug_status pass_run(const DraftPass *pass, Tenant *tenant, const float **logits,
                            snug_error *error) {
    const bool is_clean = runtime_forward(tenant->runtime, &pass->batch, logits, error) == SNUG_OK;
    for (uint32_t i = 0; is_clean && i < pass->batch.span_count; i++) {
        tenant->prefixes.sequences[pass->spans[i].sequence].length += pass->spans[i].count;
    }
    *logits = is_clean ? *logits : NULL;
    return tenant->runtime->fault.status;
}

/* ---- The low-bit copy ---- */

static DraftLimits copy_limits(const Drafter *drafter) {
    const Runtime *runtime = session_runtime(drafter->session);
    const PageStore *pages = &runtime->cache.store;
    /* Each step would read the spilled pages again. */
    const bool is_ready =
        weight_store_has_copy(&runtime->weights) && pages->demand.wanted_bytes <= pages->room_bytes;
    return (DraftLimits){.jobs = is_ready ? MOST_DRAFTING_JOBS : 0,
                         .rows = runtime->plan->output_rows,
                         .vocabulary = runtime->plan->request.graph->vocabulary,
                         .branches = !runtime->cache.is_recurrent};
}

static PassCost copy_cost(const Drafter *drafter) {
    return pass_cost(session_runtime(drafter->session)->plan, true);
}

static uint32_t copy_text_rows(const Drafter *drafter, const DraftSpan *span) {
    (void)drafter;
    return span->text_length - span->target->length;
}

static snug_status copy_step(Drafter *drafter, const DraftStep *step, const float **logits,
                             snug_error *error) {
    snug_session *session = drafter->session;
    Tenant *target = &session->tenants[TENANT_TARGET];
    for (uint32_t i = 0; step->is_first && i < step->span_count; i++) {
        drafter->sequences[i] = step->spans[i].target;
        drafter->lengths[i] = drafter->sequences[i]->length;
        sequence_save_before_guesses(drafter->sequences[i]);
    }
    DraftPass pass;
    pass_fill(&pass, drafter, step);
    pass.batch.copy = COPY_READ;
    admission_make_room(session, pass.spans, pass.batch.span_count);
    TRY(pass_run(&pass, target, logits, error));
    /* The target's own pass meets any other trouble again, but takes a lost page to be handled. */
    if (*logits == NULL && target->runtime->cache.store.trouble == TROUBLE_READ) {
        trouble_handle(session, TROUBLE_READ, error);
    }
    *logits = weight_store_has_copy(&target->runtime->weights) ? *logits : NULL;
    return SNUG_OK;
}

/* The copy's keys and values are only near the target's, so none may stay. */
static void copy_end(Drafter *drafter, const DraftSpan *spans, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        sequence_trim(spans[i].target, drafter->lengths[i]);
    }
}

const DrafterOps copy_drafter = {.acceptance = (float)COPY_ACCEPTANCE,
                                 .blur = 0.3F,
                                 .limits = copy_limits,
                                 .typical_cost = copy_cost,
                                 .text_rows = copy_text_rows,
                                 .step = copy_step,
                                 .end = copy_end};

/* ---- A draft model ---- */

static Tenant *draft_tenant(const Drafter *drafter) {
    return &drafter->session->tenants[TENANT_DRAFT];
}

static DraftLimits model_limits(const Drafter *drafter) {
    const Runtime *runtime = draft_tenant(drafter)->runtime;
    const Plan *plan = runtime->plan;
    const uint64_t jobs = size_min(plan->request.sequences, plan->batch / (2 * MOST_TEXT_ROWS));
    return (DraftLimits){.jobs = (uint32_t)size_max(jobs, 1),
                         .rows = (uint32_t)size_min(plan->output_rows, size_div_up(plan->batch, 2)),
                         .vocabulary = plan->request.graph->vocabulary,
                         .branches = !runtime->cache.is_recurrent,
                         .starts_alone = runtime->cache.is_recurrent};
}

static PassCost model_cost(const Drafter *drafter) {
    return pass_cost(draft_tenant(drafter)->runtime->plan, false);
}

/* The leading tokens of a job's text that a sequence of the draft model has, less the last. */
static uint32_t known_tokens(const Drafter *drafter, const Sequence *sequence,
                             const DraftSpan *span) {
    const bool extended =
        length_is_extended(draft_tenant(drafter)->model->graph, span->text_length);
    return cache_owner_equals(sequence->owner, span->target->owner)
               ? sequence_match(sequence, span->target->tokens, span->text_length - 1, extended)
               : 0;
}

/* Of the sequences that are not in use, the one with most of a job's text. One that would lose over
 * half of its tokens probably serves another job, so then the least recently used is taken. */
static Sequence *find_sequence(const Drafter *drafter, const DraftSpan *span) {
    const PrefixCache *prefixes = &draft_tenant(drafter)->prefixes;
    Sequence *best = prefixes->sequences;
    uint32_t most = 0;
    for (Sequence *each = prefixes->sequences;
         each < prefixes->sequences + prefixes->cache->sequences; each++) {
        uint32_t known = known_tokens(drafter, each, span);
        known = known + MOST_GUESSES >= each->length || 2 * known >= each->length ? known : 0;
        if (!each->in_use && (best->in_use || known > most ||
                              (known == most && each->last_used < best->last_used))) {
            best = each;
            most = known;
        }
    }
    return best;
}

static uint32_t model_text_rows(const Drafter *drafter, const DraftSpan *span) {
    return span->text_length - known_tokens(drafter, find_sequence(drafter, span), span);
}

/* Brings a sequence of the draft model to within a few tokens of a job's text. */
static snug_status catch_up(Drafter *drafter, const DraftSpan *span, Sequence *sequence,
                            snug_error *error) {
    Runtime *runtime = draft_tenant(drafter)->runtime;
    const Graph *graph = runtime->plan->request.graph;
    const int32_t *text = span->target->tokens;
    const uint32_t known = known_tokens(drafter, sequence, span);
    sequence_set_owner(sequence, span->target->owner);
    sequence_trim(sequence, known);
    sequence->extended = length_is_extended(graph, span->text_length);
    /* The text may have a token that only the target's larger vocabulary knows. */
    TRY(check_token_ids(graph, text + known, span->text_length - known, error));
    const uint32_t lacking = span->text_length - sequence->length;
    if (lacking > size_min(MOST_TEXT_ROWS, runtime->plan->batch / 2 + 1)) {
        const PrefillRequest request = {
            .tokens = text, .count = span->text_length - 1, .scored_length = span->text_length};
        const float *unused;
        TRY(prefill_sequence(runtime, sequence, &request, &unused, error));
    }
    memcpy(sequence->tokens + sequence->length, text + sequence->length,
           (span->text_length - sequence->length) * sizeof *text);
    return SNUG_OK;
}

static snug_status model_step(Drafter *drafter, const DraftStep *step, const float **logits,
                              snug_error *error) {
    Tenant *tenant = draft_tenant(drafter);
    bool is_ready = true;
    for (uint32_t i = 0; i < step->span_count; i++) {
        const DraftSpan *span = &step->spans[i];
        if (step->is_first) {
            Sequence *sequence = drafter->sequences[i] = find_sequence(drafter, span);
            sequence->in_use = true;
            is_ready = is_ready && catch_up(drafter, span, sequence, error) == SNUG_OK;
        }
        is_ready &= check_token_ids(tenant->model->graph, span->guesses + span->evaluated,
                                    span->count, NULL) == SNUG_OK;
    }
    *logits = NULL;
    if (is_ready) {
        DraftPass pass;
        pass_fill(&pass, drafter, step);
        TRY(pass_run(&pass, tenant, logits, error));
    }
    for (uint32_t i = 0; i < step->span_count; i++) {
        if (tenant->runtime->cache.store.trouble != TROUBLE_NONE) {
            sequence_trim(drafter->sequences[i], 0);
        } else if (step->is_first && *logits != NULL) {
            sequence_save_before_guesses(drafter->sequences[i]);
        }
    }
    return tenant->runtime->fault.status;
}

/* The guesses that follow each other stay, since the next round's text may have them. */
static void model_end(Drafter *drafter, const DraftSpan *spans, uint32_t count) {
    PrefixCache *prefixes = &draft_tenant(drafter)->prefixes;
    for (uint32_t i = 0; i < count; i++) {
        Sequence *sequence = drafter->sequences[i];
        memcpy(sequence->tokens + spans[i].text_length, spans[i].guesses,
               spans[i].evaluated * sizeof *sequence->tokens);
        sequence_trim(sequence, (uint32_t)size_min(sequence->length,
                                                   spans[i].text_length + spans[i].evaluated));
        sequence->in_use = false;
        sequence->last_used = ++prefixes->clock;
    }
}

const DrafterOps model_drafter = {.acceptance = (float)MODEL_ACCEPTANCE,
                                  .blur = 0.9F,
                                  .limits = model_limits,
                                  .typical_cost = model_cost,
                                  .text_rows = model_text_rows,
                                  .step = model_step,
                                  .end = model_end};
