/* Checks an OpenAI chat request. */
#ifndef SNUG_CHAT_REQUEST_H
#define SNUG_CHAT_REQUEST_H

#include "chat/format.h"
#include "chat/repairs.h"

/* Follows an open answer through the template, to show where the prompt ends. */
#define OPEN_ANSWER_TAG "CONTINUE_FINAL_MESSAGE_TAG "

typedef enum MessageRole { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL } MessageRole;

typedef struct ChatRequest {
    const snug_chat *chat;
    const ChatVariant *variant;
    const Value *body, *messages;
    const Value *tools; /* NULL if there are none */
    bool adds_generation_prompt;
    bool leaves_answer_open; /* the last message's, for the model to go on with */
    bool has_calls;
    RepairSet repairs;
    bool is_continued; /* by an answer and another question, as the next request would be */
} ChatRequest;

/* A wrong request is SNUG_BAD_USAGE. What follows takes only a request that has passed. */
snug_status request_check(const snug_chat *chat, const Value *body, ChatRequest *request,
                          snug_error *error);

static inline const Value *request_last_message(const ChatRequest *request) {
    return &request->messages->items[request->messages->count - 1];
}

/* A developer counts as the system, and ipython as a tool. */
MessageRole request_role(const Value *message);
/* Whichever name it goes by, or NULL. */
const Value *request_reasoning(const Value *message);
/* The string of a text part, or NULL. */
const Value *request_part_text(const Value *part);
/* Whether a message's content is a list of parts, and not a string or a tool's data. */
bool request_has_parts(const Value *message);
/* A message's string, or its parts joined. NULL if memory runs out. */
const Value *request_text(Arena *arena, const Value *message);

#endif
