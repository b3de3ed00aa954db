/* Writes the f32 logits that follow prefixes of a text, through the public API.
 *
 *   text_logits MODEL FIRST STEP TOKEN...
 *
 * The prefixes have FIRST, FIRST + STEP, ... tokens, so each call evaluates STEP new ones. */
#include "snug.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_TOKENS = 4096 };

static bool write_row(void *vocabulary, const snug_token *token) {
    const size_t count = *(const uint32_t *)vocabulary;
    return token->logits == NULL || fwrite(token->logits, sizeof(float), count, stdout) == count;
}

int main(int argc, char **argv) {
    static int32_t tokens[MOST_TOKENS];
    if (argc < 5 || argc - 4 > MOST_TOKENS) {
        (void)fputs("usage: text_logits MODEL FIRST STEP TOKEN...\n", stderr);
        return SNUG_BAD_USAGE;
    }
    const size_t count = (size_t)argc - 4;
    for (size_t i = 0; i < count; i++) {
        tokens[i] = (int32_t)strtol(argv[i + 4], NULL, 10);
    }
    snug_error error = {0};
    snug_model *model = NULL;
    snug_plan *plan = NULL;
    snug_session *session = NULL;
    snug_plan_options shape = SNUG_PLAN_OPTIONS_INIT;
    shape.context = (uint32_t)count + 1;
    if (snug_model_open(argv[1], NULL, &model, &error) == SNUG_OK &&
        snug_plan_create(model, &shape, &plan, &error) == SNUG_OK &&
        snug_session_create(plan, NULL, &session, &error) == SNUG_OK) {
        uint32_t vocabulary = snug_model_describe(model)->vocabulary;
        snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
        options.max_tokens = 1;
        options.on_token = write_row;
        options.user = &vocabulary;
        const size_t step = strtoul(argv[3], NULL, 10);
        for (size_t length = strtoul(argv[2], NULL, 10); length <= count && !error.status;
             length += step) {
            (void)snug_generate(session, tokens, length, &options, NULL, &error);
        }
    }
    snug_session_free(session);
    snug_plan_free(plan);
    snug_model_close(model);
    (void)fputs(error.message, stderr);
    return (int)error.status;
}
