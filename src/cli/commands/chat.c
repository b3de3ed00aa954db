/* snug chat: plans the memory for a conversation, and runs its read-and-answer loop. */
#include "cli/chat/chat.h"
#include "base/size.h"
#include "cli/commands/commands.h"
#include "cli/input/prompt.h"
#include "cli/output/report.h"
#include "cli/terminal/line_input.h"
#include "cli/terminal/terminal.h"
#include "os/interrupt.h"
#include "os/terminal.h"

#include <string.h>

enum {
    ANSWER_TOKENS = 512,  /* planned after the first prompt, unless -n is given */
    QUESTION_TOKENS = 256 /* planned for the user's next message */
};

static uint32_t longest_context(const Cli *cli) {
    return cli->options.plan.context > 0 ? cli->options.plan.context
                                         : snug_model_describe(cli->model)->trained_context;
}

/* Stores `argument`, or else the file at `path`. An empty text leaves `*stored` as it was. */
static snug_status store_text(Chat *chat, const char *role, const char *argument, const char *path,
                              StoredMessage *stored, snug_error *error) {
    Buffer contents = {.ledger = &chat->cli->ledger};
    snug_status status = path ? prompt_read_file(chat->cli, path, &contents, error) : SNUG_OK;
    prompt_drop_last_line_end(&contents);
    const TextView text = argument ? text_of(argument) : buffer_text(&contents);
    if (status == SNUG_OK && text.length > 0) {
        status = transcript_store(&chat->transcript, role, text, stored, error);
    }
    buffer_release(&contents);
    return status;
}

/* Reads the system prompt and the first message, if the flags or a pipe give them. */
static snug_status read_opening(Chat *chat, snug_error *error) {
    const CliOptions *flags = &chat->cli->options;
    TRY(store_text(chat, "system", flags->system_prompt, flags->system_file,
                   &chat->transcript.system, error));
    if (flags->prompt) {
        return transcript_store(&chat->transcript, "user", text_of(flags->prompt),
                                &chat->first_question, error);
    }
    /* With --single-turn, all of a pipe is the message, or lines after the first would be lost. */
    const bool reads_pipe =
        flags->single_turn && !terminal_is_attached(stdin) && !flags->prompt_file;
    TRY(store_text(chat, "user", NULL, reads_pipe ? "-" : flags->prompt_file, &chat->first_question,
                   error));
    const bool needs_text = flags->prompt_file || (reads_pipe && !cli_only_plans(chat->cli));
    return chat->first_question.content.length > 0 || !needs_text
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "the message is empty. Give the model some text");
}

/* Counts the tokens of the first prompt, whose system prompt and question have `bytes` bytes. */
static snug_status count_opening(Chat *chat, uint64_t bytes, size_t *count, snug_error *error) {
    Exchange exchange = {.question = chat->first_question};
    if (exchange.question.content.length == 0) { /* templates need a question */
        TRY(store_text(chat, "user", "?", NULL, &exchange.question, error));
    }
    const uint64_t room = prompt_working_bytes(chat->cli);
    const uint64_t request_bytes = bytes + bytes / 8 + CHAT_SHORT_TEXT_BYTES;
    const uint64_t working_bytes = size_sub(room, request_bytes);
    snug_turn *turn = NULL;
    const snug_status status =
        working_bytes > 0 ? chat_create_turn(chat, 0, &exchange, working_bytes, &turn, error)
                          : SNUG_NO_FIT;
    if (status == SNUG_OK) {
        *count = snug_turn_describe(turn)->token_count;
    }
    snug_turn_free(turn);
    if (status != SNUG_OK && bytes > chat_text_limit(longest_context(chat->cli))) {
        return chat_refuse_length(longest_context(chat->cli), error);
    }
    return status == SNUG_NO_FIT ? prompt_refuse_size(bytes, room, error) : status;
}

static snug_status make_room_for_opening(Chat *chat, uint64_t bytes, snug_plan_options *options,
                                         snug_error *error) {
    const CliOptions *flags = &chat->cli->options;
    if (bytes == 0) {
        return SNUG_OK;
    }
    size_t count = 0;
    TRY(count_opening(chat, bytes, &count, error));
    /* A prompt that fills the context leaves no room to answer, so it counts as too long. */
    options->prompt_tokens = (uint32_t)(count + (count == longest_context(chat->cli)));
    const bool is_only_turn = flags->single_turn && chat->first_question.content.length > 0;
    options->new_tokens = (flags->new_tokens > 0 ? (uint32_t)flags->new_tokens : ANSWER_TOKENS) +
                          (is_only_turn ? 0 : QUESTION_TOKENS);
    return SNUG_OK;
}

/* The first messages are read before the model opens, to report a bad path before a download. */
static snug_status prepare(Chat *chat, snug_error *error) {
    Cli *cli = chat->cli;
    TRY(chat_set_thinking(chat, cli->options.reasoning ? cli->options.reasoning : "auto", error));
    TRY(read_opening(chat, error));
    TRY(setup_open_model(cli, error));
    TRY(setup_open_chat(cli, error));
    TRY(setup_open_draft_model(cli, error));
    snug_plan_options options = setup_plan_options(cli);
    const uint64_t opening_bytes =
        chat->transcript.system.content.length + chat->first_question.content.length;
    TRY(make_room_for_opening(chat, opening_bytes, &options, error));
    options.sequences = 1;
    options.snapshots = true;
    chat_memory_declare(&chat->memory, longest_context(cli), opening_bytes, &options);
    return snug_plan_create(cli->model, &options, &cli->plan, error);
}

static snug_status ask(Chat *chat, StoredMessage question, snug_error *error) {
    const size_t count = transcript_count(&chat->transcript);
    Exchange last = {0};
    if (count > 0) {
        TRY(transcript_get(&chat->transcript, count - 1, &last, error));
    }
    Exchange exchange = {.question = question, .window = last.window};
    chat->has_ended = chat->cli->options.single_turn;
    TRY(chat_answer(chat, count, &exchange, error));
    return transcript_add(&chat->transcript, &exchange, error);
}

static snug_status handle_message(Chat *chat, LineInput *input, snug_error *error) {
    InputMessage message;
    chat->cli->line_input = input;
    const snug_status status = line_input_read(input, &message, error);
    chat->cli->line_input = NULL;
    if (status != SNUG_OK) {
        chat->has_ended = status != SNUG_BAD_USAGE;
        return status;
    }
    if (message.kind == INPUT_TOO_LONG) {
        return chat_refuse_length(cli_plan_info(chat->cli)->context, error);
    }
    if (message.kind == INPUT_NO_MEMORY) {
        return FAIL(
            error, SNUG_NO_FIT,
            "the message is too long for the memory that there is now; shorten it, or raise --mem");
    }
    if (message.kind != INPUT_TEXT) {
        chat->has_ended = message.kind == INPUT_END;
        if (chat->is_interactive) {
            fputs(os_interrupt_is_ctrl_c() ? "\nCtrl-D or /exit ends the chat.\n" : "\n", stderr);
        }
        return SNUG_OK;
    }
    if (strspn(message.text, " \t\n") == message.length) {
        return SNUG_OK;
    }
    if (slash_is_command(message.text)) {
        return slash_execute(chat, message.text, error);
    }
    StoredMessage question;
    TRY(chat_store(chat, "user", (TextView){message.text, message.length}, &question, error));
    return ask(chat, question, error);
}

static bool has_fatal_signal(const Chat *chat) {
    return os_interrupt_signal() && !(os_interrupt_is_ctrl_c() && chat->is_interactive);
}

/* In a terminal, a failure or Ctrl-C ends only the current message, and the chat goes on. */
static snug_status recover(Chat *chat, snug_status status, const snug_error *error) {
    if (!chat->is_interactive || chat->has_ended) {
        return status;
    }
    os_interrupt_forget_ctrl_c();
    if (status == SNUG_OK || has_fatal_signal(chat)) {
        return status;
    }
    cli_note(chat->cli, "%s", error_for_user(error).text);
    return SNUG_OK;
}

static snug_status converse(Chat *chat, snug_error *error) {
    Cli *cli = chat->cli;
    const LineInputHooks hooks = {chat_memory_borrow_for_input, chat_memory_tend, &chat->memory};
    LineInput *input = line_input_open(&cli->ledger, chat->memory.text_limit, hooks);
    if (!input) {
        return FAIL_OUT_OF_MEMORY(error);
    }
    if (chat->is_interactive) {
        os_interrupt_survive_ctrl_c();
    } else if (cli->json) {
        os_interrupt_resume_calls();
    }
    if (chat->is_interactive && !cli->options.single_turn) {
        cli_note(cli, "/help lists the commands. %s ends the chat",
                 os_file_is_terminal(os_stdio_file(stdin)) ? "Ctrl-C stops an answer, and Ctrl-D"
                                                           : "Under mpirun, Ctrl-C or Ctrl-D");
    }
    const bool has_question = chat->first_question.content.length > 0;
    snug_status status =
        recover(chat, has_question ? ask(chat, chat->first_question, error) : SNUG_OK, error);
    while (status == SNUG_OK && !chat->has_ended && !has_fatal_signal(chat) && cli_flush(cli)) {
        status = recover(chat, handle_message(chat, input, error), error);
    }
    line_input_close(input);
    return status;
}

static snug_status load_and_converse(Chat *chat, snug_error *error) {
    Cli *cli = chat->cli;
    TRY(setup_start_session(cli, error));
    progress_clear(&cli->bar);
    (void)snug_session_check(cli->session, NULL); /* the first check records the files' state */
    chat_memory_start(&chat->memory, cli->session);
    if (!cli->json) {
        return converse(chat, error);
    }
    json_open_array(cli->json, "answers");
    const snug_status status = converse(chat, error);
    json_close_array(cli->json);
    plan_json_write_session(cli->json, cli->session);
    return status;
}

snug_status command_chat(Cli *cli, snug_error *error) {
    Chat chat = {.cli = cli,
                 .transcript = transcript_create(&cli->ledger),
                 .is_interactive = terminal_is_attached(stdin)};
    snug_status status = prepare(&chat, error);
    if (status == SNUG_OK && !cli_only_plans(cli)) {
        status = load_and_converse(&chat, error);
    }
    transcript_release(&chat.transcript);
    return status;
}
