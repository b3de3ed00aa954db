/* What the parts of `snug chat` share. */
#ifndef SNUG_CLI_COMMANDS_CHAT_H
#define SNUG_CLI_COMMANDS_CHAT_H

#include "cli/conversation.h"

typedef struct Chat {
    Cli *cli;
    Conversation conversation;
    ChatMessage first_question; /* of the flags; without a length if there is none */
    const char *effort;         /* of reasoning; NULL leaves it to the template */
    uint64_t opening_bytes;     /* of `text_limit`, for a first prompt with very long tokens */
    uint64_t text_limit;        /* on the cost of the turns in the context, and on one answer's */
    uint64_t working_bytes;     /* for making a prompt, or for loading a file */
    uint64_t answers;           /* given so far */
    bool is_interactive, has_ended;
} Chat;

/* Reads the system prompt and the first message, and plans a context that holds them. */
snug_status chat_prepare(Chat *chat, ModelUse use);
/* Sets `text_limit` and `working_bytes` to what the plan in force allows. */
void chat_read_limits(Chat *chat);
snug_status chat_refuse_length(Chat *chat);

/* The prompt for `exchange`, which follows the first `earlier_turns` turns. */
snug_status chat_create_turn(Chat *chat, size_t earlier_turns, const Exchange *exchange,
                             snug_turn **turn);
/* Fills in the answer of `exchange`, after moving its window on as far as the context requires. */
snug_status chat_answer(Chat *chat, size_t earlier_turns, Exchange *exchange);

bool chat_is_command(const char *line);
snug_status chat_obey(Chat *chat, char *line);
/* `setting` is on, off, auto or an effort. */
snug_status chat_set_thinking(Chat *chat, const char *setting);
/* Whether a text from the user is short enough to join the conversation. */
snug_status chat_check_text(Chat *chat, TextView text);

#endif
