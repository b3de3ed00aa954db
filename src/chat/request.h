/* Checks an OpenAI chat request. */
#ifndef SNUG_CHAT_REQUEST_H
#define SNUG_CHAT_REQUEST_H

#include "chat/format.h"
#include "chat/repairs.h"

/* Follows an open answer through the template, to show where the prompt ends. */
#define OPEN_ANSWER_TAG "CONTINUE_FINAL_MESSAGE_TAG "

typedef enum message_role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL } message_role;

typedef struct chat_request {
    const snug_chat *chat;
    const chat_variant *variant;
    const value *body, *messages;
    const value *tools; /* NULL if there are none */
    bool adds_generation_prompt;
    bool leaves_answer_open; /* the last message's, for the model to go on with */
    bool has_calls;
    repair_set repairs;
    bool is_continued; /* by an answer and another question, as the next request would be */
} chat_request;

/* A wrong request is SNUG_BAD_USAGE. What follows takes only a request that has passed. */
snug_status request_check(const snug_chat *chat, const value *body, chat_request *request,
                          snug_error *error);

static inline const value *request_last_message(const chat_request *request) {
    return &request->messages->items[request->messages->count - 1];
}

/* A developer counts as the system, and ipython as a tool. */
message_role request_role(const value *message);
/* Whichever name it goes by, or NULL. */
const value *request_reasoning(const value *message);
/* The string of a text part, or NULL. */
const value *request_part_text(const value *part);
/* Whether a message's content is a list of parts, and not a string or a tool's data. */
bool request_has_parts(const value *message);
/* A message's string, or its parts joined. NULL if memory runs out. */
const value *request_text(arena *memory, const value *message);

#endif
