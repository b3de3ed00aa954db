/* Continues a prompt with libsnug:  generate MODEL PROMPT */
#include <stdio.h>
#include <string.h>

#include <snug.h>

enum { NEW_TOKENS = 32 };

static bool print_token(void *user, const snug_token *token) {
    FILE *out = user;
    fwrite(token->text, 1, token->text_length, out);
    return fflush(out) == 0;
}

static snug_status generate(const snug_model *model, const int32_t *prompt, size_t count,
                            snug_error *error) {
    snug_plan_options request = SNUG_PLAN_OPTIONS_INIT;
    request.prompt_tokens = (uint32_t)count;
    request.new_tokens = NEW_TOKENS;
    snug_plan *plan;
    snug_status status = snug_plan_create(model, &request, &plan, error);
    if (status != SNUG_OK)
        return status;

    snug_session *session;
    status =
        snug_session_create(plan, NULL, &session, error); /* refuses a plan that does not fit */
    if (status == SNUG_OK) {
        snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
        options.max_tokens = NEW_TOKENS;
        options.temperature = 0;
        options.on_token = print_token;
        options.user = stdout;
        status = snug_generate(session, prompt, count, &options, NULL, error);
        snug_session_free(session);
    }
    snug_plan_free(plan);
    return status;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: generate MODEL PROMPT\n", stderr);
        return SNUG_BAD_USAGE;
    }
    snug_error error;
    snug_model *model;
    snug_status status = snug_model_open(argv[1], NULL, &model, &error);
    if (status == SNUG_OK) {
        int32_t *prompt;
        size_t count;
        status = snug_tokenize(model, argv[2], strlen(argv[2]), 0, &prompt, &count, &error);
        if (status == SNUG_OK) {
            status = generate(model, prompt, count, &error);
            snug_free(prompt);
        }
        snug_model_close(model);
    }
    if (status == SNUG_OK)
        putchar('\n');
    else
        fprintf(stderr, "%s\n", error.message);
    return (int)status;
}
