/* snug chat */
#include "cli/commands/chat.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/terminal/interrupt.h"
#include "cli/terminal/line_input.h"
#include "cli/terminal/terminal.h"

static snug_status ask(chat *state, chat_message question) {
    snug_error *error = &state->app->error;
    size_t count = conversation_count(&state->talk);
    exchange last = {0};
    if (count > 0)
        TRY(conversation_get(&state->talk, count - 1, &last, error));
    exchange asked = {.question = question, .window = last.window};
    state->has_ended = state->app->options.single_turn;
    TRY(chat_answer(state, count, &asked));
    return conversation_add(&state->talk, &asked, error);
}

static snug_status ask_text(chat *state, text_view text) {
    chat_message question;
    TRY(chat_check_text(state, text));
    TRY(conversation_store(&state->talk, "user", text, (text_view){0}, &question,
                           &state->app->error));
    return ask(state, question);
}

static snug_status take_input(chat *state, line_input *input) {
    owned_text message;
    input_result result = line_input_read(input, &message, &state->app->error);
    if (result == INPUT_UNREADABLE) {
        state->has_ended = state->app->error.status != SNUG_BAD_USAGE;
        return state->app->error.status;
    }
    if (result == INPUT_TOO_LONG)
        return chat_refuse_length(state);
    if (result != INPUT_MESSAGE) {
        state->has_ended = result == INPUT_END;
        if (state->is_interactive)
            fputs(interrupt_signal() == SIGINT ? "\nCtrl-D or /exit ends the chat.\n" : "\n",
                  stderr);
        return SNUG_OK;
    }
    if (strspn(message.bytes, " \t\n") == message.length)
        return SNUG_OK;
    return chat_is_command(message.bytes)
               ? chat_obey(state, message.bytes)
               : ask_text(state, (text_view){message.bytes, message.length});
}

static bool is_told_to_end(const chat *state) {
    int number = interrupt_signal();
    return number != 0 && (number != SIGINT || !state->is_interactive);
}

/* At a terminal, a mistake or Ctrl-C ends only what is under way. */
static snug_status recover(chat *state, snug_status status) {
    if (!state->is_interactive || state->has_ended)
        return status;
    interrupt_forget_ctrl_c();
    if (status == SNUG_OK || is_told_to_end(state))
        return status;
    cli_note(state->app, "%s", state->app->error.message);
    return SNUG_OK;
}

static snug_status converse(chat *state) {
    cli *app = state->app;
    line_input *input = line_input_open(state->text_limit);
    if (!input)
        return CLI_FAIL_MEMORY(&app->error);
    if (state->is_interactive)
        interrupt_survive_ctrl_c();
    else if (app->json)
        interrupt_resume_calls();
    if (state->is_interactive && !app->options.single_turn)
        cli_note(app, "/help lists the commands. %s ends the chat",
                 isatty(STDIN_FILENO) ? "Ctrl-C stops an answer, and Ctrl-D"
                                      : "Under mpirun, Ctrl-C or Ctrl-D");
    bool has_question = state->first_question.content.length > 0;
    snug_status status = recover(state, has_question ? ask(state, state->first_question) : SNUG_OK);
    while (status == SNUG_OK && !state->has_ended && !is_told_to_end(state) && cli_flush(app))
        status = recover(state, take_input(state, input));
    line_input_close(input);
    return status;
}

snug_status command_chat(cli *app) {
    chat state = {.app = app, .is_interactive = terminal_is_attached(stdin)};
    snug_status status = chat_prepare(&state, USE_WEIGHTS);
    if (status == SNUG_OK)
        status = cli_start_session(app);
    if (status == SNUG_OK) {
        progress_clear(&app->bar);
        (void)snug_session_check(app->session, NULL); /* it notes the files as they are now */
        chat_read_limits(&state);
        if (app->json)
            report_open_array(app->json, "answers");
        status = converse(&state);
        if (app->json) {
            report_close_array(app->json);
            cli_report_session(app);
        }
    }
    conversation_release(&state.talk);
    return status;
}
