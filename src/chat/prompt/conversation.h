/* A request's messages, reordered, joined and split as the enabled repairs require. */
#ifndef SNUG_CHAT_PROMPT_CONVERSATION_H
#define SNUG_CHAT_PROMPT_CONVERSATION_H

#include "chat/prompt/past_calls.h"
#include "chat/prompt/request.h"

typedef struct ChatMessage {
    struct ChatMessage *next;
    /* The request's message; NULL if a repair made this one or changed its role. */
    const Value *source;
    MessageRole role;
    /* Each of these may be COMPOSE_NONE. A tool result's content may be any JSON value. */
    JinjaInput content, reasoning, calls;
    const PastCall *answered;
    bool has_text;    /* the content is more than white space */
    bool keeps_parts; /* the content is still the source's list of parts, unchanged */
    bool was_system, is_filler;
} ChatMessage;

/* Allocates the list in `scratch` and the messages' contents in the composer's arena. The list is
 * incomplete if the composer runs out of memory. */
const ChatMessage *conversation_arrange(Composer *composer, Arena *scratch);

#endif
