/* A request's messages, moved, joined and split as the repairs ask. */
#ifndef SNUG_CHAT_CONVERSATION_H
#define SNUG_CHAT_CONVERSATION_H

#include "chat/past_calls.h"
#include "chat/request.h"

typedef struct ChatMessage ChatMessage;
struct ChatMessage {
    ChatMessage *next;
    const Value *source; /* has its other members; NULL if a repair made it or changed its role */
    MessageRole role;
    JinjaInput content, reasoning, calls; /* each may be none; a result's content may be data */
    const PastCall *answered;
    bool has_text;    /* its content is more than white space */
    bool keeps_parts; /* its content is still just the source's list of parts */
    bool was_system, is_filler;
};

/* The list is made in `scratch`, and what its messages hold in the composer's memory. It is cut
 * short if memory runs out. */
const ChatMessage *conversation_arrange(Composer *composer, Arena *scratch,
                                        const ChatRequest *request, const CallLinks *links);

#endif
