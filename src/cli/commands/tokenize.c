/* snug tokenize */
#include <stdlib.h>
#include <unistd.h>

#include "cli/prompt.h"
#include "cli/terminal/interrupt.h"
#include "cli/terminal/terminal.h"

static void report_both(Cli *cli, const int32_t *tokens, size_t count, const char *text,
                        size_t length) {
    report_tokens(cli->report, "tokens", tokens, count);
    report_open_string(cli->report, "text");
    report_piece(cli->report, text, length);
    report_close_string();
}

static snug_status show_text(Cli *cli) {
    char *text;
    size_t length;
    TRY(snug_detokenize(cli->model, cli->tokens, cli->token_count, &text, &length, &cli->error));
    if (cli->report) {
        report_both(cli, cli->tokens, cli->token_count, text, length);
    } else if (terminal_is_attached(stdout)) {
        terminal_print_prose(stdout, text, length);
        putchar('\n');
    } else {
        fwrite(text, 1, length, stdout);
    }
    snug_free(text);
    return SNUG_OK;
}

static void show_tokens(Cli *cli, const int32_t *tokens, size_t count, const char *text,
                        size_t length) {
    if (cli->report) {
        report_both(cli, tokens, count, text, length);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        printf("%s%d", i ? "," : "", tokens[i]);
    }
    putchar('\n');
}

static snug_status open_tokenizer(Cli *cli) {
    TRY(cli_open_model(cli, USE_TOKENIZER));
    interrupt_enforce(); /* the output may wait for a reader that has stalled */
    return SNUG_OK;
}

static snug_status translate(Cli *cli, OwnedText *text) {
    TRY(prompt_read(cli, text));
    TRY(open_tokenizer(cli));
    TRY(prompt_tokenize(cli, text, 0));
    if (cli->options.token_list) {
        return show_text(cli);
    }
    show_tokens(cli, cli->tokens, cli->token_count, text->bytes, text->length);
    return SNUG_OK;
}

static snug_status render_chat(Cli *cli, OwnedText *request) {
    TRY(prompt_read_file(cli, cli->options.chat_request, request));
    TRY(open_tokenizer(cli));
    TRY(cli_open_chat(cli));
    snug_turn_options options = SNUG_TURN_OPTIONS_INIT;
    options.keep_text = options.prompt_only = true;
    snug_turn *turn;
    TRY(snug_turn_create(cli->chat, request->bytes, request->length, &options, &turn, &cli->error));
    const snug_turn_info *prompt = snug_turn_describe(turn);
    show_tokens(cli, prompt->tokens, prompt->token_count, prompt->text, prompt->text_length);
    if (cli->report) {
        report_count(cli->report, "stable_tokens", prompt->stable_count);
    }
    snug_turn_free(turn);
    return SNUG_OK;
}

snug_status command_tokenize(Cli *cli) {
    OwnedText text = {0};
    snug_status status = (cli->options.chat_request ? render_chat : translate)(cli, &text);
    free(text.bytes);
    return status;
}
