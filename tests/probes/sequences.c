/* Runs passes that mix several sequences, and writes their logits to standard output.
 *
 * Usage: sequences MODEL DEVICES PASS...
 * A pass is spans joined by commas, each SEQUENCE:POSITION:COUNT:OUTPUTS. */
#include "engine/session.h"

#include <stdio.h>
#include <stdlib.h>

#define SEQUENCES 4
#define BATCH 48

static uint32_t take_number(char **text) {
    const uint32_t number = (uint32_t)strtoul(*text, text, 10);
    *text += **text != '\0';
    return number;
}

static snug_status run_pass(Runtime *runtime, char *text, snug_error *error) {
    const uint32_t vocabulary = runtime->plan->request.graph->vocabulary;
    Span spans[SEQUENCES] = {0};
    int32_t tokens[BATCH];
    TokenBatch batch = {.tokens = tokens, .spans = spans};
    uint32_t count = 0;
    uint32_t outputs = 0;
    while (*text != '\0' && batch.span_count < SEQUENCES) {
        Span *span = &spans[batch.span_count++];
        span->sequence = take_number(&text);
        span->position = take_number(&text);
        span->count = take_number(&text);
        span->outputs = take_number(&text);
        outputs += span->outputs;
        for (uint32_t i = 0; i < span->count && count < BATCH; i++) {
            tokens[count++] =
                (int32_t)((span->sequence * 97 + (span->position + i) * 31) % vocabulary);
        }
    }
    const float *logits;
    TRY(runtime_forward(runtime, &batch, &logits, error));
    (void)fwrite(logits, sizeof *logits * vocabulary, outputs, stdout);
    return SNUG_OK;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        return SNUG_BAD_USAGE;
    }
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    options.devices = argv[2];
    options.context = 1024;
    options.batch = BATCH;
    options.threads = 1;
    options.sequences = SEQUENCES;
    options.all_logits = true;
    snug_model *model = NULL;
    snug_plan *plan = NULL;
    snug_session *session = NULL;
    snug_error error;
    bool ok = snug_model_open(argv[1], NULL, &model, &error) == SNUG_OK &&
              snug_plan_create(model, &options, &plan, &error) == SNUG_OK &&
              snug_session_create(plan, NULL, &session, &error) == SNUG_OK;
    for (int i = 3; ok && i < argc; i++) {
        ok = run_pass(session_runtime(session), argv[i], &error) == SNUG_OK;
    }
    if (ok) {
        (void)fprintf(stderr, "%u\n", kv_cache_trim(&session_runtime(session)->cache, 0, 9));
    } else {
        (void)fprintf(stderr, "%s\n", error.message);
    }
    snug_session_free(session);
    snug_plan_free(plan);
    snug_model_close(model);
    return ok ? 0 : (int)error.status;
}
