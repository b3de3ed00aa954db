/* The transcript of `snug chat`: every message, whatever the context holds, in a fixed amount of
 * memory. Messages are kept as JSON, so a loaded one is saved with all its members. */
#ifndef SNUG_CLI_CONVERSATION_H
#define SNUG_CLI_CONVERSATION_H

#include <sys/stat.h>

#include "base/buffer.h"
#include "cli/cli.h"
#include "cli/spill_buffer.h"

#define CONVERSATION_BYTES (3 * SPILL_BUFFER_BYTES)

typedef struct json_span {
    uint64_t offset, length; /* in the conversation's `json` */
} json_span;

/* The object, and two of its strings with their quotes. What is absent has no length. */
typedef struct chat_message {
    json_span whole, content, reasoning;
} chat_message;

/* The part of the transcript that the model sees: the turns from one index on, and the reasoning of
 * those from another. */
typedef struct context_window {
    size_t first_turn, first_reasoning;
} context_window;

typedef struct exchange {
    chat_message question, answer;
    context_window window; /* that it was answered in, and that the next turn starts from */
} exchange;

/* Start one zeroed. */
typedef struct conversation {
    spill_buffer json;
    spill_buffer turns;   /* an exchange each */
    spill_buffer members; /* of a loaded file, beside its messages: each ready to be written */
    chat_message system;
    struct stat file;   /* that it was last loaded from or saved to, as that was then */
    struct stat spared; /* another chat's, which /save has refused once to replace */
} conversation;

void conversation_release(conversation *talk);
/* Removes all but the system prompt. */
void conversation_clear(conversation *talk);

size_t conversation_count(const conversation *talk);
snug_status conversation_get(const conversation *talk, size_t index, exchange *turn,
                             snug_error *error);
snug_status conversation_add(conversation *talk, const exchange *turn, snug_error *error);
void conversation_undo(conversation *talk);

/* Stores a message, for the caller to make part of a turn or the system prompt. */
snug_status conversation_store(conversation *talk, const char *role, text_view content,
                               text_view reasoning, chat_message *stored, snug_error *error);
/* The first characters of a message, up to `capacity` bytes with the NUL. */
snug_status conversation_quote(const conversation *talk, const chat_message *message, char *text,
                               size_t capacity, snug_error *error);

/* At least what these take in a request. */
size_t text_cost(text_view text);
uint64_t exchange_cost(const exchange *turn, bool with_reasoning);

/* An OpenAI request for the answer to `asked`, which follows the first `earlier_turns` turns.
 * `effort` may be NULL. */
snug_status conversation_request(const conversation *talk, size_t earlier_turns,
                                 const exchange *asked, const char *effort, buffer *json,
                                 snug_error *error);

#endif
