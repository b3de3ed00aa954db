/* The plan of `snug chat`, which `plan --for chat` shows, and the limits that follow from it. */
#include <stdlib.h>

#include "base/size.h"
#include "cli/commands/chat.h"
#include "cli/prompt.h"
#include "cli/terminal/line_input.h"
#include "cli/terminal/terminal.h"

/* The text in the context may be a few times what fills it. The copies are the input, the request,
 * and the answer with its reasoning as they grow. */
enum {
    LEAST_TEXT_BYTES = 32 << 10,
    TEXT_BYTES_PER_TOKEN = 16,
    TEXT_COPIES = 6,
    LEAST_WORKING_BYTES = 2 << 20,
    WORKING_BYTES_PER_TEXT_BYTE = 12,
    BYTES_PER_TEXT_BYTE = TEXT_COPIES + WORKING_BYTES_PER_TEXT_BYTE,
    TEXT_BYTES_PER_OPENING_BYTE = 3, /* tokenizing a text without spaces takes the most */
    ANSWER_TOKENS = 512,
    QUESTION_TOKENS = 256
};

static uint64_t text_limit_of(uint64_t context) {
    return LEAST_TEXT_BYTES + context * TEXT_BYTES_PER_TOKEN;
}

void chat_read_limits(Chat *chat) {
    chat->text_limit =
        text_limit_of(snug_plan_describe(cli_plan(chat->cli))->context) + chat->opening_bytes;
    chat->working_bytes = LEAST_WORKING_BYTES + chat->text_limit * WORKING_BYTES_PER_TEXT_BYTE;
}

static snug_status refuse_length(Cli *cli, uint32_t context) {
    return CLI_FAIL(&cli->error, SNUG_NO_FIT,
                    "the text is far too long for the context of %u tokens; raise it with -c",
                    context);
}

snug_status chat_refuse_length(Chat *chat) {
    return refuse_length(chat->cli, snug_plan_describe(cli_plan(chat->cli))->context);
}

snug_status chat_check_text(Chat *chat, TextView text) {
    return text_cost(text) <= chat->text_limit / 2 ? SNUG_OK : chat_refuse_length(chat);
}

/* `stored` gets no length if the text is empty. */
static snug_status store_text(Chat *chat, const char *role, const char *argument, const char *path,
                              ChatMessage *stored) {
    OwnedText contents = {0};
    snug_status status = path ? prompt_read_file(chat->cli, path, &contents) : SNUG_OK;
    prompt_drop_last_line_end(&contents);
    TextView text = argument ? text_of(argument) : (TextView){contents.bytes, contents.length};
    if (status == SNUG_OK && text.length > 0) {
        status = conversation_store(&chat->conversation, role, text, (TextView){0}, stored,
                                    &chat->cli->error);
    }
    free(contents.bytes);
    return status;
}

/* A single turn takes all of a pipe, since lines after the first would otherwise be lost. */
static snug_status read_opening(Chat *chat, ModelUse use) {
    Cli *cli = chat->cli;
    const CliOptions *flags = &cli->options;
    TRY(store_text(chat, "system", flags->system_prompt, flags->system_file,
                   &chat->conversation.system));
    if (flags->prompt) {
        return conversation_store(&chat->conversation, "user", text_of(flags->prompt),
                                  (TextView){0}, &chat->first_question, &cli->error);
    }
    bool takes_pipe = flags->single_turn && !terminal_is_attached(stdin) && !flags->prompt_file;
    TRY(store_text(chat, "user", NULL, takes_pipe ? "-" : flags->prompt_file,
                   &chat->first_question));
    bool needs_text = flags->prompt_file || (takes_pipe && use == USE_WEIGHTS);
    return chat->first_question.content.length > 0 || !needs_text
               ? SNUG_OK
               : CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                          "the message is empty. Give the model some text");
}

/* Renders the first prompt, within what the budget has left, to count its tokens. */
static snug_status count_opening(Chat *chat, uint64_t bytes, size_t *count) {
    Cli *cli = chat->cli;
    Exchange exchange = {.question = chat->first_question};
    if (exchange.question.content.length == 0) { /* templates need a question */
        TRY(conversation_store(&chat->conversation, "user", text_of("?"), (TextView){0},
                               &exchange.question, &cli->error));
    }
    uint64_t room = prompt_working_bytes(cli);
    uint64_t request_bytes = bytes + bytes / 8 + LEAST_TEXT_BYTES;
    chat->working_bytes = size_sub(room, request_bytes);
    snug_turn *turn = NULL;
    snug_status status =
        chat->working_bytes > 0 ? chat_create_turn(chat, 0, &exchange, &turn) : SNUG_NO_FIT;
    if (status == SNUG_OK) {
        *count = snug_turn_describe(turn)->token_count;
    }
    snug_turn_free(turn);
    uint32_t longest = cli->options.context > 0 ? (uint32_t)cli->options.context
                                                : snug_model_describe(cli->model)->trained_context;
    if (status != SNUG_OK && bytes > text_limit_of(longest)) {
        return refuse_length(cli, longest);
    }
    return status == SNUG_NO_FIT ? prompt_refuse_size(cli, bytes, room) : status;
}

static snug_status make_room_for_opening(Chat *chat, snug_plan_options *options) {
    const CliOptions *flags = &chat->cli->options;
    uint64_t bytes = chat->conversation.system.content.length + chat->first_question.content.length;
    if (bytes == 0) {
        return SNUG_OK;
    }
    size_t count = 0;
    TRY(count_opening(chat, bytes, &count));
    /* The planner takes a prompt that fills the context, but a chat has to answer it. */
    uint32_t longest = options->context ? options->context
                                        : snug_model_describe(chat->cli->model)->trained_context;
    options->prompt_tokens = (uint32_t)(count + (count == longest));
    bool is_all = flags->single_turn && chat->first_question.content.length > 0;
    options->new_tokens = (flags->new_tokens > 0 ? (uint32_t)flags->new_tokens : ANSWER_TOKENS) +
                          (is_all ? 0 : QUESTION_TOKENS);
    chat->opening_bytes = size_sub(bytes * TEXT_BYTES_PER_OPENING_BYTE,
                                   text_limit_of(size_max(count, options->context)));
    return SNUG_OK;
}

/* The files are read first, so that a mistake in a name shows before a download. */
snug_status chat_prepare(Chat *chat, ModelUse use) {
    Cli *cli = chat->cli;
    TRY(chat_set_thinking(chat, cli->options.reasoning ? cli->options.reasoning : "auto"));
    TRY(read_opening(chat, use));
    TRY(cli_open_model(cli, use));
    TRY(cli_open_chat(cli));
    TRY(cli_open_draft_model(cli, use));
    snug_plan_options options = cli_plan_options(cli);
    TRY(make_room_for_opening(chat, &options));
    options.sequences = 1;
    options.snapshots = true;
    options.host_bytes = LINE_INPUT_BYTES + CONVERSATION_BYTES + LEAST_WORKING_BYTES +
                         (LEAST_TEXT_BYTES + chat->opening_bytes) * BYTES_PER_TEXT_BYTE;
    options.host_token_bytes = TEXT_BYTES_PER_TOKEN * BYTES_PER_TEXT_BYTE;
    return snug_plan_create(cli->model, &options, &cli->plan, &cli->error);
}

snug_status chat_plan(Cli *cli, ModelUse use) {
    Chat chat = {.cli = cli};
    snug_status status = chat_prepare(&chat, use);
    conversation_release(&chat.conversation);
    return status;
}
