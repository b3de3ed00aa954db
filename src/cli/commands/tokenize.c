/* snug tokenize: turns text or a chat request into token ids, or ids into text. */
#include "cli/commands/commands.h"
#include "cli/input/prompt.h"
#include "cli/output/report.h"
#include "cli/terminal/terminal.h"
#include "os/interrupt.h"

/* JSON gets both the ids and the text. Plain output gets whichever the user did not give. */
static void show(Cli *cli, const int32_t *tokens, size_t count, TextView text) {
    if (cli->json) {
        report_tokens(cli->json, "tokens", tokens, count);
        json_write_text(cli->json, "text", text);
    } else if (!cli->options.token_list) {
        for (size_t i = 0; i < count; i++) {
            printf("%s%d", i ? "," : "", tokens[i]);
        }
        putchar('\n');
    } else {
        terminal_print_output(stdout, text);
        fputs(terminal_is_attached(stdout) ? "\n" : "", stdout);
    }
}

static snug_status detokenize(Cli *cli, snug_error *error) {
    char *text;
    size_t length;
    TRY(snug_detokenize(cli->model, cli->tokens, cli->token_count, &text, &length, error));
    show(cli, cli->tokens, cli->token_count, (TextView){text, length});
    snug_free(text);
    return SNUG_OK;
}

static snug_status render_chat(Cli *cli, TextView request, snug_error *error) {
    TRY(setup_open_chat(cli, error));
    snug_turn_options options = SNUG_TURN_OPTIONS_INIT;
    options.keep_text = options.prompt_only = true;
    snug_turn *turn;
    TRY(snug_turn_create(cli->chat, request.data, request.length, &options, &turn, error));
    const snug_turn_info *prompt = snug_turn_describe(turn);
    show(cli, prompt->tokens, prompt->token_count, (TextView){prompt->text, prompt->text_length});
    if (cli->json) {
        json_write_count(cli->json, "stable_tokens", prompt->stable_count);
    }
    snug_turn_free(turn);
    return SNUG_OK;
}

static snug_status read_and_convert(Cli *cli, Buffer *text, snug_error *error) {
    const char *request = cli->options.chat_request;
    TRY(request ? prompt_read_file(cli, request, text, error) : prompt_read(cli, text, error));
    TRY(setup_open_model(cli, error));
    os_interrupt_enforce(); /* lets a signal end the process even if printing blocks */
    if (request) {
        return render_chat(cli, buffer_text(text), error);
    }
    TRY(prompt_tokenize(cli, buffer_text(text), error));
    if (cli->options.token_list) {
        return detokenize(cli, error);
    }
    show(cli, cli->tokens, cli->token_count, buffer_text(text));
    return SNUG_OK;
}

snug_status command_tokenize(Cli *cli, snug_error *error) {
    Buffer text = {.ledger = &cli->ledger};
    const snug_status status = read_and_convert(cli, &text, error);
    buffer_release(&text);
    return status;
}
