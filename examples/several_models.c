/* Two models take turns under one memory budget, which may be too small for both at once:
 *   several_models BUDGET_MIB FIRST_MODEL SECOND_MODEL PROMPT */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <snug.h>

enum { MODELS = 2, ROUNDS = 2, NEW_TOKENS = 16, CONTEXT = 512 };

typedef struct Runner {
    snug_model *model;
    snug_plan *plan;
    snug_session *session;
} Runner;

static bool print_token(void *user, const snug_token *token) {
    FILE *out = user;
    fwrite(token->text, 1, token->text_length, out);
    return fflush(out) == 0;
}

static snug_status start(Runner *runner, snug_error *error) {
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    options.context = CONTEXT; /* the budget and the threads are the engine's */
    const snug_status status = snug_plan_create(runner->model, &options, &runner->plan, error);
    if (status != SNUG_OK)
        return status;
    return snug_session_create(runner->plan, NULL, &runner->session, error);
}

static snug_status continue_text(const Runner *runner, const char *text, snug_error *error) {
    int32_t *prompt;
    size_t count;
    snug_status status =
        snug_tokenize(runner->model, text, strlen(text), 0, &prompt, &count, error);
    if (status != SNUG_OK)
        return status;

    snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
    options.max_tokens = NEW_TOKENS;
    options.temperature = 0;
    options.on_token = print_token;
    options.user = stdout;
    /* If the other model has taken this one's memory, the call first loads the weights again. */
    status = snug_generate(runner->session, prompt, count, &options, NULL, error);
    snug_free(prompt);
    putchar('\n');
    return status;
}

int main(int argc, char **argv) {
    if (argc != 5) {
        fputs("usage: several_models BUDGET_MIB FIRST_MODEL SECOND_MODEL PROMPT\n", stderr);
        return SNUG_BAD_USAGE;
    }
    snug_error error;
    snug_engine_options limits = SNUG_ENGINE_OPTIONS_INIT;
    limits.memory_bytes = strtoull(argv[1], NULL, 10) << 20;
    snug_model_options shared = SNUG_MODEL_OPTIONS_INIT;
    snug_status status = snug_engine_create(&limits, &shared.engine, &error);

    /* All models are opened before any is planned, so that each plan counts every tokenizer. */
    Runner runners[MODELS] = {0};
    for (int i = 0; i < MODELS && status == SNUG_OK; i++)
        status = snug_model_open(argv[2 + i], &shared, &runners[i].model, &error);
    for (int i = 0; i < MODELS && status == SNUG_OK; i++)
        status = start(&runners[i], &error);
    for (int turn = 0; turn < ROUNDS * MODELS && status == SNUG_OK; turn++)
        status = continue_text(&runners[turn % MODELS], argv[4], &error);

    for (int i = 0; i < MODELS; i++) {
        snug_session_free(runners[i].session);
        snug_plan_free(runners[i].plan);
        snug_model_close(runners[i].model);
    }
    snug_engine_free(shared.engine);
    if (status != SNUG_OK)
        fprintf(stderr, "%s\n", error.message);
    return (int)status;
}
