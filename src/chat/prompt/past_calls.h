/* The tool calls in a request's history, each matched with its results. */
#ifndef SNUG_CHAT_PROMPT_PAST_CALLS_H
#define SNUG_CHAT_PROMPT_PAST_CALLS_H

#include "chat/prompt/compose.h"

#define CALL_ID_LENGTH 9 /* Mistral's templates require this length, and the others accept it */

typedef struct PastCall {
    const Value *source;
    const Value *object; /* the arguments, parsed, completed or wrapped to be an object */
    bool needs_object;   /* the arguments are not an object: truncated JSON, for instance */
    uint32_t message;
    uint32_t first_result, last_result; /* indices of messages; 0 if the call has no result */
    /* A replacement id, or empty if the call's own id is unique and suits every template. */
    char new_id[CALL_ID_LENGTH + 1];
    /* Used to match results with calls. The first call with each id is a node of a search tree, and
     * heads the queue of all calls with that id. */
    struct PastCall *children[2];
    struct PastCall *next_with_id, *last_with_id, *waiting;
} PastCall;

typedef struct CallLinks {
    PastCall *calls;      /* the first call that the message makes */
    PastCall *answered;   /* the call whose result the message is, or NULL */
    uint32_t next_result; /* index of the next result of the same call, or 0 */
} CallLinks;

/* Sets `request->links`, allocated in `arena`. The request must have passed request_check. */
snug_status past_calls_read(Arena *arena, ChatRequest *request, snug_error *error);

const Value *past_call_name(const PastCall *call);
/* The first gives an item of "tool_calls"; the second, JSON text for templates without calls. */
JinjaInput past_call_compose(Composer *composer, const PastCall *call);
JinjaInput past_call_as_text(Composer *composer, const PastCall *call);

#endif
