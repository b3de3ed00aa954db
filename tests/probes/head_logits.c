/* Runs a drafting head on given tokens, and writes its logits to standard output as f32.
 *
 * Usage: head_logits MODEL HEAD BATCH PROMPT_LENGTH TOKEN...
 * HEAD is a path, or - for the one that the model finds. After the prompt, each round guesses three
 * times with the given tokens as its guesses, and then the model takes those three tokens.
 *
 * A second sequence is a round behind, and guesses in the same steps. A third skips to each round's
 * last guess. The probe fails unless both get the first one's logits. */
#include "engine/model.h"
#include "runtime/head.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LEADER, FOLLOWER, SKIPPER, SEQUENCES };
enum { GUESSES = 3, CONTEXT = 512, FIRST_TOKEN_ARGUMENT = 5 };

static snug_error error;
static Runtime *runtime;
static int32_t tokens[CONTEXT];
static size_t row_bytes;

static void require(snug_status status) {
    if (status != SNUG_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
        exit(status);
    }
}

static void expect(bool is_true, const char *complaint) {
    require(is_true ? SNUG_OK : FAIL(&error, SNUG_FAILED, "%s", complaint));
}

static void evaluate_up_to(uint32_t sequence, uint32_t end) {
    for (uint32_t at; (at = runtime->cache.slots[sequence].length) < end;) {
        Span span = {sequence, at, .count = (uint32_t)size_min(end - at, runtime->plan->batch)};
        span.outputs = at + span.count == end;
        const TokenBatch batch = {.tokens = tokens + at, .spans = &span, .span_count = 1};
        const float *logits;
        require(runtime_forward(runtime, &batch, &logits, &error));
    }
}

static HeadQuery query_for(uint32_t sequence, uint32_t count) {
    const HeadQuery query = {sequence, tokens + runtime->cache.slots[sequence].length, count};
    expect(head_can_answer(runtime, &query), "the head cannot answer");
    return query;
}

static const uint8_t *guess(const HeadQuery *queries, uint32_t count) {
    const float *logits;
    require(head_guess(runtime, queries, count, UINT64_MAX, &logits, &error));
    expect(logits != NULL, "the head gave no logits");
    return (const uint8_t *)logits;
}

/* `rows` has the leader's logits of the round before, and gets those of this one. */
static void run_round(uint32_t length, bool is_first, uint8_t *rows) {
    evaluate_up_to(LEADER, length);
    evaluate_up_to(FOLLOWER, length - (is_first ? 0 : GUESSES));
    evaluate_up_to(SKIPPER, length);
    for (uint32_t count = 1; count <= GUESSES; count++) {
        const HeadQuery queries[] = {query_for(LEADER, count), query_for(FOLLOWER, count)};
        const uint8_t *logits = guess(queries, COUNT_OF(queries));
        uint8_t *row = rows + (count - 1) * row_bytes;
        expect(memcmp(logits + row_bytes, is_first ? logits : row, row_bytes) == 0,
               "a sequence's guesses depend on the others in its step");
        memcpy(row, logits, row_bytes);
    }
    const HeadQuery last = query_for(SKIPPER, GUESSES);
    expect(memcmp(guess(&last, 1), rows + (GUESSES - 1) * row_bytes, row_bytes) == 0,
           "three guesses at once differ from three in turn");
    (void)fwrite(rows, row_bytes, GUESSES, stdout);
}

static void run(Ledger *ledger, const DraftHead *head, uint32_t batch, uint32_t length,
                uint32_t count) {
    const PlanRequest request = {.graph = head->graph,
                                 .kernels = cpu_kernels_find(NULL),
                                 .budget_bytes = GIB,
                                 .context = CONTEXT,
                                 .batch = batch,
                                 .threads = 1,
                                 .sequences = SEQUENCES,
                                 .output_rows = 2,
                                 .cache = {TYPE_F16, TYPE_F16}};
    Plan *plan;
    Pool *pool;
    Reader *reader;
    require(plan_make(ledger, &request, &plan, &error));
    require(pool_create(ledger, 1, &pool, &error));
    require(reader_create(ledger, &reader, &error));
    require(runtime_create(ledger, head->checkpoint, plan, pool, reader, &runtime, &error));
    require(runtime_resize(runtime, plan, NULL, &error));
    row_bytes = head->graph->vocabulary * sizeof(float);
    uint8_t *rows = ledger_alloc(ledger, GUESSES * row_bytes);
    expect(rows != NULL, "out of memory");
    for (uint32_t at = length; at + GUESSES <= count; at += GUESSES) {
        run_round(at, at == length, rows);
    }
    ledger_free(rows);
    runtime_destroy(runtime);
    reader_destroy(reader);
    pool_destroy(pool);
    plan_free(plan);
}

int main(int argc, char **argv) {
    expect(argc > FIRST_TOKEN_ARGUMENT && argc - FIRST_TOKEN_ARGUMENT <= CONTEXT, "wrong usage");
    for (int i = FIRST_TOKEN_ARGUMENT; i < argc; i++) {
        tokens[i - FIRST_TOKEN_ARGUMENT] = (int32_t)strtol(argv[i], NULL, 10);
    }
    Ledger ledger;
    ledger_init(&ledger, GIB);
    snug_model *model, *source = NULL;
    DraftHead named = {0};
    require(snug_model_open(argv[1], NULL, &model, &error));
    if (strcmp(argv[2], "-") != 0) {
        snug_model_options options = SNUG_MODEL_OPTIONS_INIT;
        options.as_draft = true;
        require(snug_model_open(argv[2], &options, &source, &error));
        require(draft_head_attach(&ledger, model->checkpoint, source->checkpoint, &named, &error));
    }
    const DraftHead *head = source != NULL ? &named : &model->head;
    expect(head->graph != NULL, model->no_head.message[0] ? model->no_head.message : "no head");
    run(&ledger, head, (uint32_t)strtoul(argv[3], NULL, 10), (uint32_t)strtoul(argv[4], NULL, 10),
        (uint32_t)(argc - FIRST_TOKEN_ARGUMENT));
    draft_head_release(&named);
    snug_model_close(source);
    snug_model_close(model);
    return 0;
}
