/* From a checked request to the text and the tokens of its prompt. */
#ifndef SNUG_CHAT_PROMPT_H
#define SNUG_CHAT_PROMPT_H

#include "chat/request.h"

/* Start one with both buffers empty on the ledger that pays for the work. */
typedef struct ChatPrompt {
    Buffer text, ids;
} ChatPrompt;

/* Notes in `request` the repairs that its template needed. */
snug_status prompt_build(ChatRequest *request, ChatPrompt *prompt, snug_error *error);
/* How many of a prompt's ids the next request's prompt should start with. */
size_t prompt_stable_count(const ChatRequest *request, const int32_t *ids, size_t count,
                           Ledger *ledger);
/* How many of the `stable_count` ids come before the user's last message; 0 if that is unknown, or
 * if the request ends with another role's. */
size_t prompt_opening_count(const ChatRequest *request, const int32_t *ids, size_t stable_count);

/* For a format without a template: each message is a role's id and its text. */
snug_status prompt_from_role_ids(const ChatRequest *request, ChatPrompt *prompt, snug_error *error);

#endif
