/* The tool calls in a request's history, each matched with its results. */
#ifndef SNUG_CHAT_PAST_CALLS_H
#define SNUG_CHAT_PAST_CALLS_H

#include "chat/compose.h"

#define CALL_ID_LENGTH 9 /* Mistral's templates take no other, and none asks for another */

typedef struct PastCall PastCall;
struct PastCall {
    const Value *source;
    const Value *object; /* the arguments, or the nearest object to them */
    bool needs_object;   /* they are something else, such as JSON that was cut short */
    uint32_t message;
    uint32_t first_result, last_result; /* indices of messages, or 0 */
    char new_id[CALL_ID_LENGTH + 1];    /* empty if its own is unique and suits every template */
    /* For matching. The first call with each id is in a search tree, and heads a queue. */
    PastCall *children[2];
    PastCall *next_with_id, *last_with_id, *waiting;
};

typedef struct CallLinks {
    PastCall *calls;      /* the first that the message makes */
    PastCall *answered;   /* by the message, or NULL */
    uint32_t next_result; /* of the same call, or 0 */
} CallLinks;

/* Gives links for each of the checked `messages`. */
snug_status past_calls_read(Arena *arena, const Value *messages, const CallLinks **links,
                            snug_error *error);

const Value *past_call_name(const PastCall *call);
/* As a member of `tool_calls`, and as a JSON text for a template that has no calls. */
JinjaInput past_call_compose(Composer *composer, const PastCall *call);
JinjaInput past_call_as_text(Composer *composer, const PastCall *call);

#endif
