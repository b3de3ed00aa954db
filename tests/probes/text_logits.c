/* Writes the f32 logits that follow prefixes of a text.
 *
 *   text_logits [-t THREADS] [--kernels NAME] [--cache TYPE] MODEL FIRST STEP TOKEN...
 *
 * The prefixes have FIRST, FIRST + STEP, ... tokens, so each call of the public API evaluates STEP
 * new ones. With a STEP of 0, the logits of every prefix from FIRST on come from the prefill. */
#include "engine/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TOKENS = 4096 };

typedef struct Text {
    int32_t tokens[MOST_TOKENS];
    uint32_t count, first, step, vocabulary;
} Text;

static uint32_t number(const char *word) {
    return (uint32_t)strtoul(word, NULL, 10);
}

static bool write_row(void *vocabulary, const snug_token *token) {
    const size_t count = *(const uint32_t *)vocabulary;
    return token->logits == NULL || fwrite(token->logits, sizeof(float), count, stdout) == count;
}

static snug_status write_steps(snug_session *session, Text *text, snug_error *error) {
    snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
    options.max_tokens = 1;
    options.on_token = write_row;
    options.user = &text->vocabulary;
    for (size_t length = text->first; length <= text->count; length += text->step) {
        TRY(snug_generate(session, text->tokens, length, &options, NULL, error));
    }
    return SNUG_OK;
}

static snug_status write_prefill(snug_session *session, const Text *text, snug_error *error) {
    TRY(session_begin_use(session, NULL, error));
    Runtime *runtime = session_runtime(session);
    snug_status status = SNUG_OK;
    for (uint32_t done = text->first - 1, rows; status == SNUG_OK && done < text->count;
         done += rows) {
        rows = (uint32_t)size_min(runtime->plan->output_rows, text->count - done);
        const PrefillRequest request = {text->tokens, done + rows, rows, text->count, NULL};
        const float *logits;
        status = prefill_sequence(runtime, session_prefixes(session)->sequences, &request, &logits,
                                  error);
        if (status == SNUG_OK) {
            (void)fwrite(logits, sizeof *logits * text->vocabulary, rows, stdout);
        }
    }
    session_end_use(session);
    return status;
}

int main(int argc, char **argv) {
    snug_plan_options shape = SNUG_PLAN_OPTIONS_INIT;
    for (; argc > 2; argc -= 2, argv += 2) {
        if (strcmp(argv[1], "-t") == 0) {
            shape.threads = number(argv[2]);
        } else if (strcmp(argv[1], "--kernels") == 0) {
            shape.kernels = argv[2];
        } else if (strcmp(argv[1], "--cache") == 0) {
            shape.cache_type_k = shape.cache_type_v = argv[2];
        } else {
            break;
        }
    }
    if (argc < 5 || argc - 4 > MOST_TOKENS || number(argv[2]) == 0) {
        (void)fputs("usage: text_logits [FLAGS] MODEL FIRST STEP TOKEN...\n", stderr);
        return SNUG_BAD_USAGE;
    }
    static Text text;
    text.first = number(argv[2]);
    text.step = number(argv[3]);
    for (int i = 4; i < argc; i++) {
        text.tokens[text.count++] = (int32_t)number(argv[i]);
    }
    snug_error error = {0};
    snug_model *model = NULL;
    snug_plan *plan = NULL;
    snug_session *session = NULL;
    shape.context = text.count + 1;
    shape.all_logits = text.step == 0;
    if (snug_model_open(argv[1], NULL, &model, &error) == SNUG_OK &&
        snug_plan_create(model, &shape, &plan, &error) == SNUG_OK &&
        snug_session_create(plan, NULL, &session, &error) == SNUG_OK) {
        text.vocabulary = snug_model_describe(model)->vocabulary;
        (void)(text.step ? write_steps(session, &text, &error)
                         : write_prefill(session, &text, &error));
    }
    snug_session_free(session);
    snug_plan_free(plan);
    snug_model_close(model);
    (void)fputs(error.message, stderr);
    return (int)error.status;
}
