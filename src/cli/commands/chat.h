/* What the parts of `snug chat` share. */
#ifndef SNUG_CLI_COMMANDS_CHAT_H
#define SNUG_CLI_COMMANDS_CHAT_H

#include "cli/conversation.h"

typedef struct chat {
    cli *app;
    conversation talk;
    chat_message first_question; /* of the flags; without a length if there is none */
    const char *effort;          /* of reasoning; NULL leaves it to the template */
    uint64_t opening_bytes;      /* of `text_limit`, for a first prompt with very long tokens */
    uint64_t text_limit;         /* on the cost of the turns in the context, and on one answer's */
    uint64_t working_bytes;      /* for making a prompt, or for loading a file */
    uint64_t answers;            /* given so far */
    bool is_interactive, has_ended;
} chat;

/* Reads the system prompt and the first message, and plans a context that holds them. */
snug_status chat_prepare(chat *state, model_use use);
/* Sets `text_limit` and `working_bytes` to what the plan in force allows. */
void chat_read_limits(chat *state);
snug_status chat_refuse_length(chat *state);

/* The prompt for `asked`, which follows the first `earlier_turns` turns. */
snug_status chat_create_turn(chat *state, size_t earlier_turns, const exchange *asked,
                             snug_turn **turn);
/* Fills in the answer of `asked`, after moving its window on as far as the context requires. */
snug_status chat_answer(chat *state, size_t earlier_turns, exchange *asked);

bool chat_is_command(const char *line);
snug_status chat_obey(chat *state, char *line);
/* `setting` is on, off, auto or an effort. */
snug_status chat_set_thinking(chat *state, const char *setting);
/* Whether a text from the user is short enough to join the conversation. */
snug_status chat_check_text(chat *state, text_view text);

#endif
