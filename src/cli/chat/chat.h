/* The state of `snug chat`, and how a prompt is fitted into the model's context and answered. */
#ifndef SNUG_CLI_CHAT_CHAT_H
#define SNUG_CLI_CHAT_CHAT_H

#include "cli/chat/memory.h"
#include "cli/chat/transcript.h"
#include "cli/cli.h"

typedef struct Chat {
    Cli *cli;
    Transcript transcript;
    StoredMessage first_question; /* from -p, -f or a pipe; all zeros if there is none */
    const char *effort; /* the requests' reasoning_effort; NULL for the template's default */
    ChatMemory memory;
    uint64_t answer_count;
    bool is_interactive, has_ended;
} Chat;

/* `setting` is on, off, auto, or a reasoning effort. */
snug_status chat_set_thinking(Chat *chat, const char *setting, snug_error *error);

/* The failure for a text that is far too long for a context of `context` tokens. */
snug_status chat_refuse_length(uint32_t context, snug_error *error);
/* Stores a typed question or system prompt, unless its JSON may exceed half the text limit. */
snug_status chat_store(Chat *chat, const char *role, TextView text, StoredMessage *stored,
                       snug_error *error);

/* Renders and tokenizes the prompt for `exchange`, which comes after `earlier_turns` turns. */
snug_status chat_create_turn(const Chat *chat, size_t earlier_turns, const Exchange *exchange,
                             uint64_t working_bytes, snug_turn **turn, snug_error *error);
/* Generates and prints the answer to `exchange->question`, which follows `earlier_turns` turns, and
 * fills in the rest of `exchange`. */
snug_status chat_answer(Chat *chat, size_t earlier_turns, Exchange *exchange, snug_error *error);

/* slash.c has the commands that start with a slash. A line that starts with a path, such as
 * /usr/bin, is a message and not a command. slash_execute overwrites parts of `line`. */
bool slash_is_command(const char *line);
snug_status slash_execute(Chat *chat, char *line, snug_error *error);

#endif
