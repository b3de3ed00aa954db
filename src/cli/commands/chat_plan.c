/* The plan of `snug chat`, which `plan --for chat` shows, and the limits that follow from it. */
#include <stdlib.h>

#include "base/size.h"
#include "cli/commands/chat.h"
#include "cli/terminal/line_input.h"
#include "cli/prompt.h"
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

void chat_read_limits(chat *state) {
    state->text_limit =
        text_limit_of(snug_plan_describe(cli_plan(state->app))->context) + state->opening_bytes;
    state->working_bytes = LEAST_WORKING_BYTES + state->text_limit * WORKING_BYTES_PER_TEXT_BYTE;
}

static snug_status refuse_length(cli *app, uint32_t context) {
    return CLI_FAIL(&app->error, SNUG_NO_FIT,
                    "the text is far too long for the context of %u tokens; raise it with -c",
                    context);
}

snug_status chat_refuse_length(chat *state) {
    return refuse_length(state->app, snug_plan_describe(cli_plan(state->app))->context);
}

snug_status chat_check_text(chat *state, text_view text) {
    return text_cost(text) <= state->text_limit / 2 ? SNUG_OK : chat_refuse_length(state);
}

/* `stored` gets no length if the text is empty. */
static snug_status store_text(chat *state, const char *role, const char *argument, const char *path,
                              chat_message *stored) {
    owned_text contents = {0};
    snug_status status = path ? prompt_read_file(state->app, path, &contents) : SNUG_OK;
    prompt_drop_last_line_end(&contents);
    text_view text = argument ? text_of(argument) : (text_view){contents.bytes, contents.length};
    if (status == SNUG_OK && text.length > 0)
        status = conversation_store(&state->talk, role, text, (text_view){0}, stored,
                                    &state->app->error);
    free(contents.bytes);
    return status;
}

/* A single turn takes all of a pipe, since lines after the first would otherwise be lost. */
static snug_status read_opening(chat *state, model_use use) {
    cli *app = state->app;
    const cli_options *flags = &app->options;
    TRY(store_text(state, "system", flags->system_prompt, flags->system_file, &state->talk.system));
    if (flags->prompt)
        return conversation_store(&state->talk, "user", text_of(flags->prompt), (text_view){0},
                                  &state->first_question, &app->error);
    bool takes_pipe = flags->single_turn && !terminal_is_attached(stdin) && !flags->prompt_file;
    TRY(store_text(state, "user", NULL, takes_pipe ? "-" : flags->prompt_file,
                   &state->first_question));
    bool needs_text = flags->prompt_file || (takes_pipe && use == USE_WEIGHTS);
    return state->first_question.content.length > 0 || !needs_text
               ? SNUG_OK
               : CLI_FAIL(&app->error, SNUG_BAD_USAGE,
                          "the message is empty. Give the model some text");
}

/* Renders the first prompt, within what the budget has left, to count its tokens. */
static snug_status count_opening(chat *state, uint64_t bytes, size_t *count) {
    cli *app = state->app;
    exchange asked = {.question = state->first_question};
    if (asked.question.content.length == 0) /* templates need a question */
        TRY(conversation_store(&state->talk, "user", text_of("?"), (text_view){0}, &asked.question,
                               &app->error));
    uint64_t room = prompt_working_bytes(app);
    uint64_t request_bytes = bytes + bytes / 8 + LEAST_TEXT_BYTES;
    state->working_bytes = size_sub(room, request_bytes);
    snug_turn *turn = NULL;
    snug_status status =
        state->working_bytes > 0 ? chat_create_turn(state, 0, &asked, &turn) : SNUG_NO_FIT;
    if (status == SNUG_OK)
        *count = snug_turn_describe(turn)->token_count;
    snug_turn_free(turn);
    uint32_t longest = app->options.context > 0 ? (uint32_t)app->options.context
                                                : snug_model_describe(app->model)->trained_context;
    if (status != SNUG_OK && bytes > text_limit_of(longest))
        return refuse_length(app, longest);
    return status == SNUG_NO_FIT ? prompt_refuse_size(app, bytes, room) : status;
}

static snug_status make_room_for_opening(chat *state, snug_plan_options *options) {
    const cli_options *flags = &state->app->options;
    uint64_t bytes = state->talk.system.content.length + state->first_question.content.length;
    if (bytes == 0)
        return SNUG_OK;
    size_t count = 0;
    TRY(count_opening(state, bytes, &count));
    /* The planner takes a prompt that fills the context, but a chat has to answer it. */
    uint32_t longest = options->context ? options->context
                                        : snug_model_describe(state->app->model)->trained_context;
    options->prompt_tokens = (uint32_t)(count + (count == longest));
    bool is_all = flags->single_turn && state->first_question.content.length > 0;
    options->new_tokens = (flags->new_tokens > 0 ? (uint32_t)flags->new_tokens : ANSWER_TOKENS) +
                          (is_all ? 0 : QUESTION_TOKENS);
    state->opening_bytes = size_sub(bytes * TEXT_BYTES_PER_OPENING_BYTE,
                                    text_limit_of(size_max(count, options->context)));
    return SNUG_OK;
}

/* The files are read first, so that a mistake in a name shows before a download. */
snug_status chat_prepare(chat *state, model_use use) {
    cli *app = state->app;
    TRY(chat_set_thinking(state, app->options.reasoning ? app->options.reasoning : "auto"));
    TRY(read_opening(state, use));
    TRY(cli_open_model(app, use));
    TRY(cli_open_chat(app));
    TRY(cli_open_draft_model(app, use));
    snug_plan_options options = cli_plan_options(app);
    TRY(make_room_for_opening(state, &options));
    options.sequences = 1;
    options.snapshots = true;
    options.host_bytes = LINE_INPUT_BYTES + CONVERSATION_BYTES + LEAST_WORKING_BYTES +
                         (LEAST_TEXT_BYTES + state->opening_bytes) * BYTES_PER_TEXT_BYTE;
    options.host_token_bytes = TEXT_BYTES_PER_TOKEN * BYTES_PER_TEXT_BYTE;
    return snug_plan_create(app->model, &options, &app->plan, &app->error);
}

snug_status chat_plan(cli *app, model_use use) {
    chat state = {.app = app};
    snug_status status = chat_prepare(&state, use);
    conversation_release(&state.talk);
    return status;
}
