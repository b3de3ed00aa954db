/* snug chat */
#include "cli/commands/chat.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/terminal/interrupt.h"
#include "cli/terminal/line_input.h"
#include "cli/terminal/terminal.h"

static snug_status ask(Chat *chat, ChatMessage question) {
    snug_error *error = &chat->cli->error;
    size_t count = conversation_count(&chat->conversation);
    Exchange last = {0};
    if (count > 0) {
        TRY(conversation_get(&chat->conversation, count - 1, &last, error));
    }
    Exchange exchange = {.question = question, .window = last.window};
    chat->has_ended = chat->cli->options.single_turn;
    TRY(chat_answer(chat, count, &exchange));
    return conversation_add(&chat->conversation, &exchange, error);
}

static snug_status ask_text(Chat *chat, TextView text) {
    ChatMessage question;
    TRY(chat_check_text(chat, text));
    TRY(conversation_store(&chat->conversation, "user", text, (TextView){0}, &question,
                           &chat->cli->error));
    return ask(chat, question);
}

static snug_status take_input(Chat *chat, LineInput *input) {
    OwnedText message;
    InputResult result = line_input_read(input, &message, &chat->cli->error);
    if (result == INPUT_UNREADABLE) {
        chat->has_ended = chat->cli->error.status != SNUG_BAD_USAGE;
        return chat->cli->error.status;
    }
    if (result == INPUT_TOO_LONG) {
        return chat_refuse_length(chat);
    }
    if (result != INPUT_MESSAGE) {
        chat->has_ended = result == INPUT_END;
        if (chat->is_interactive) {
            fputs(interrupt_signal() == SIGINT ? "\nCtrl-D or /exit ends the chat.\n" : "\n",
                  stderr);
        }
        return SNUG_OK;
    }
    if (strspn(message.bytes, " \t\n") == message.length) {
        return SNUG_OK;
    }
    return chat_is_command(message.bytes)
               ? chat_obey(chat, message.bytes)
               : ask_text(chat, (TextView){message.bytes, message.length});
}

static bool is_told_to_end(const Chat *chat) {
    int number = interrupt_signal();
    return number != 0 && (number != SIGINT || !chat->is_interactive);
}

/* At a terminal, a mistake or Ctrl-C ends only what is under way. */
static snug_status recover(Chat *chat, snug_status status) {
    if (!chat->is_interactive || chat->has_ended) {
        return status;
    }
    interrupt_forget_ctrl_c();
    if (status == SNUG_OK || is_told_to_end(chat)) {
        return status;
    }
    cli_note(chat->cli, "%s", chat->cli->error.message);
    return SNUG_OK;
}

static snug_status converse(Chat *chat) {
    Cli *cli = chat->cli;
    LineInput *input = line_input_open(chat->text_limit);
    if (!input) {
        return CLI_FAIL_MEMORY(&cli->error);
    }
    if (chat->is_interactive) {
        interrupt_survive_ctrl_c();
    } else if (cli->report) {
        interrupt_resume_calls();
    }
    if (chat->is_interactive && !cli->options.single_turn) {
        cli_note(cli, "/help lists the commands. %s ends the chat",
                 isatty(STDIN_FILENO) ? "Ctrl-C stops an answer, and Ctrl-D"
                                      : "Under mpirun, Ctrl-C or Ctrl-D");
    }
    bool has_question = chat->first_question.content.length > 0;
    snug_status status = recover(chat, has_question ? ask(chat, chat->first_question) : SNUG_OK);
    while (status == SNUG_OK && !chat->has_ended && !is_told_to_end(chat) && cli_flush(cli)) {
        status = recover(chat, take_input(chat, input));
    }
    line_input_close(input);
    return status;
}

snug_status command_chat(Cli *cli) {
    Chat chat = {.cli = cli, .is_interactive = terminal_is_attached(stdin)};
    snug_status status = chat_prepare(&chat, USE_WEIGHTS);
    if (status == SNUG_OK) {
        status = cli_start_session(cli);
    }
    if (status == SNUG_OK) {
        progress_clear(&cli->bar);
        (void)snug_session_check(cli->session, NULL); /* it notes the files as they are now */
        chat_read_limits(&chat);
        if (cli->report) {
            report_open_array(cli->report, "answers");
        }
        status = converse(&chat);
        if (cli->report) {
            report_close_array(cli->report);
            cli_report_session(cli);
        }
    }
    conversation_release(&chat.conversation);
    return status;
}
