/* From a checked request to the text and the tokens of its prompt. */
#ifndef SNUG_CHAT_PROMPT_PROMPT_H
#define SNUG_CHAT_PROMPT_PROMPT_H

#include "chat/prompt/request.h"

/* Start with both buffers empty, on the ledger that pays for rendering. */
typedef struct ChatPrompt {
    Buffer text, ids;
} ChatPrompt;

/* Stores in `request` the repairs that its template needed. */
snug_status prompt_build(ChatRequest *request, ChatPrompt *prompt, snug_error *error);
/* For prefix caching: how many of the prompt's ids the next turn's prompt should start with. */
size_t prompt_stable_count(const ChatRequest *request, const int32_t *ids, size_t count,
                           Ledger *ledger);
/* How many of the first `stable_count` ids come before the user's last message. 0 if that is
 * unknown, or if the last message is not a user's. */
size_t prompt_opening_count(const ChatRequest *request, const int32_t *ids, size_t stable_count);

#endif
