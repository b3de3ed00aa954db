/* The transcript of `snug chat`: every message, whatever the context holds, in a fixed amount of
 * memory. Messages are kept as JSON, so a loaded one is saved with all its members. */
#ifndef SNUG_CLI_CONVERSATION_H
#define SNUG_CLI_CONVERSATION_H

#include <sys/stat.h>

#include "base/buffer.h"
#include "cli/cli.h"
#include "cli/spill_buffer.h"

#define CONVERSATION_BYTES (3 * SPILL_BUFFER_BYTES)

typedef struct JsonSpan {
    uint64_t offset, length; /* in the conversation's `json` */
} JsonSpan;

/* The object, and two of its strings with their quotes. What is absent has no length. */
typedef struct ChatMessage {
    JsonSpan whole, content, reasoning;
} ChatMessage;

/* The part of the transcript that the model sees: the turns from one index on, and the reasoning of
 * those from another. */
typedef struct ContextWindow {
    size_t first_turn, first_reasoning;
} ContextWindow;

typedef struct Exchange {
    ChatMessage question, answer;
    ContextWindow window; /* that it was answered in, and that the next turn starts from */
} Exchange;

/* Start one zeroed. */
typedef struct Conversation {
    SpillBuffer json;
    SpillBuffer turns;   /* an exchange each */
    SpillBuffer members; /* of a loaded file, beside its messages: each ready to be written */
    ChatMessage system;
    struct stat file;   /* that it was last loaded from or saved to, as that was then */
    struct stat spared; /* another chat's, which /save has refused once to replace */
} Conversation;

void conversation_release(Conversation *conversation);
/* Removes all but the system prompt. */
void conversation_clear(Conversation *conversation);

size_t conversation_count(const Conversation *conversation);
snug_status conversation_get(const Conversation *conversation, size_t index, Exchange *exchange,
                             snug_error *error);
snug_status conversation_add(Conversation *conversation, const Exchange *exchange,
                             snug_error *error);
void conversation_undo(Conversation *conversation);

/* Stores a message, for the caller to make part of a turn or the system prompt. */
snug_status conversation_store(Conversation *conversation, const char *role, TextView content,
                               TextView reasoning, ChatMessage *stored, snug_error *error);
/* The first characters of a message, up to `capacity` bytes with the NUL. */
snug_status conversation_quote(const Conversation *conversation, const ChatMessage *message,
                               char *text, size_t capacity, snug_error *error);

/* At least what these take in a request. */
size_t text_cost(TextView text);
uint64_t exchange_cost(const Exchange *exchange, bool with_reasoning);

/* An OpenAI request for the answer to `exchange`, which follows the first `earlier_turns` turns.
 * `effort` may be NULL. */
snug_status conversation_request(const Conversation *conversation, size_t earlier_turns,
                                 const Exchange *exchange, const char *effort, Buffer *json,
                                 snug_error *error);

#endif
