/* snug tokenize */
#include <stdlib.h>
#include <unistd.h>

#include "cli/terminal/interrupt.h"
#include "cli/prompt.h"
#include "cli/terminal/terminal.h"

static void report_both(cli *app, const int32_t *tokens, size_t count, const char *text,
                        size_t length) {
    report_tokens(app->json, "tokens", tokens, count);
    report_open_string(app->json, "text");
    report_piece(app->json, text, length);
    report_close_string();
}

static snug_status show_text(cli *app) {
    char *text;
    size_t length;
    TRY(snug_detokenize(app->model, app->tokens, app->token_count, &text, &length, &app->error));
    if (app->json) {
        report_both(app, app->tokens, app->token_count, text, length);
    } else if (terminal_is_attached(stdout)) {
        terminal_print_prose(stdout, text, length);
        putchar('\n');
    } else {
        fwrite(text, 1, length, stdout);
    }
    snug_free(text);
    return SNUG_OK;
}

static void show_tokens(cli *app, const int32_t *tokens, size_t count, const char *text,
                        size_t length) {
    if (app->json) {
        report_both(app, tokens, count, text, length);
        return;
    }
    for (size_t i = 0; i < count; i++)
        printf("%s%d", i ? "," : "", tokens[i]);
    putchar('\n');
}

static snug_status open_tokenizer(cli *app) {
    TRY(cli_open_model(app, USE_TOKENIZER));
    interrupt_enforce(); /* the output may wait for a reader that has stalled */
    return SNUG_OK;
}

static snug_status translate(cli *app, owned_text *text) {
    TRY(prompt_read(app, text));
    TRY(open_tokenizer(app));
    TRY(prompt_tokenize(app, text, 0));
    if (app->options.token_list)
        return show_text(app);
    show_tokens(app, app->tokens, app->token_count, text->bytes, text->length);
    return SNUG_OK;
}

static snug_status render_chat(cli *app, owned_text *request) {
    TRY(prompt_read_file(app, app->options.chat_request, request));
    TRY(open_tokenizer(app));
    TRY(cli_open_chat(app));
    snug_turn_options options = SNUG_TURN_OPTIONS_INIT;
    options.keep_text = options.prompt_only = true;
    snug_turn *turn;
    TRY(snug_turn_create(app->chat, request->bytes, request->length, &options, &turn, &app->error));
    const snug_turn_info *prompt = snug_turn_describe(turn);
    show_tokens(app, prompt->tokens, prompt->token_count, prompt->text, prompt->text_length);
    if (app->json)
        report_count(app->json, "stable_tokens", prompt->stable_count);
    snug_turn_free(turn);
    return SNUG_OK;
}

snug_status command_tokenize(cli *app) {
    owned_text text = {0};
    snug_status status = (app->options.chat_request ? render_chat : translate)(app, &text);
    free(text.bytes);
    return status;
}
