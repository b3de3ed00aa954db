/* snug tokenize */
#include <stdlib.h>
#include <unistd.h>

#include "prompt.h"
#include "terminal.h"

static void report_both(cli *app, const char *text, size_t length) {
    report_tokens(app->json, "tokens", app->tokens, app->token_count);
    report_open_string(app->json, "text");
    report_piece(app->json, text, length);
    report_close_string();
}

static snug_status show_text(cli *app) {
    char *text;
    size_t length;
    CLI_TRY(
        snug_detokenize(app->model, app->tokens, app->token_count, &text, &length, &app->error));
    if (app->json) {
        report_both(app, text, length);
    } else if (isatty(STDOUT_FILENO)) {
        terminal_print_prose(stdout, text, length);
        putchar('\n');
    } else {
        fwrite(text, 1, length, stdout);
    }
    snug_free(text);
    return SNUG_OK;
}

static snug_status translate(cli *app, owned_text *text) {
    CLI_TRY(prompt_read(app, text));
    CLI_TRY(cli_open_model(app, USE_TOKENIZER));
    CLI_TRY(prompt_tokenize(app, text, 0));
    if (app->options.token_list)
        return show_text(app);
    if (app->json) {
        report_both(app, text->bytes, text->length);
        return SNUG_OK;
    }
    for (size_t i = 0; i < app->token_count; i++)
        printf("%s%d", i ? "," : "", app->tokens[i]);
    putchar('\n');
    return SNUG_OK;
}

snug_status command_tokenize(cli *app) {
    owned_text text = {0};
    snug_status status = translate(app, &text);
    free(text.bytes);
    return status;
}
