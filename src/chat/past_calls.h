/* The tool calls in a request's history, each matched with its results. */
#ifndef SNUG_CHAT_PAST_CALLS_H
#define SNUG_CHAT_PAST_CALLS_H

#include "chat/compose.h"

#define CALL_ID_LENGTH 9 /* Mistral's templates take no other, and none asks for another */

typedef struct past_call past_call;
struct past_call {
    const value *source;
    const value *object; /* the arguments, or the nearest object to them */
    bool needs_object;   /* they are something else, such as JSON that was cut short */
    uint32_t message;
    uint32_t first_result, last_result; /* indices of messages, or 0 */
    char new_id[CALL_ID_LENGTH + 1];    /* empty if its own is unique and suits every template */
    /* For matching. The first call with each id is in a search tree, and heads a queue. */
    past_call *children[2];
    past_call *next_with_id, *last_with_id, *waiting;
};

typedef struct call_links {
    past_call *calls;     /* the first that the message makes */
    past_call *answered;  /* by the message, or NULL */
    uint32_t next_result; /* of the same call, or 0 */
} call_links;

/* Gives links for each of the checked `messages`. */
snug_status past_calls_read(arena *memory, const value *messages, const call_links **links,
                            snug_error *error);

const value *past_call_name(const past_call *call);
/* As a member of `tool_calls`, and as a JSON text for a template that has no calls. */
jinja_input past_call_compose(composer *work, const past_call *call);
jinja_input past_call_as_text(composer *work, const past_call *call);

#endif
