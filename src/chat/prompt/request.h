/* An OpenAI chat request: validating it, reading its messages, and rendering it as a prompt. */
#ifndef SNUG_CHAT_PROMPT_REQUEST_H
#define SNUG_CHAT_PROMPT_REQUEST_H

#include <stdint.h>

#include "chat/format.h"

/* The ways in which a conversation can be changed to suit a chat template. */
typedef enum Repair {
    /* If either of two repairs would satisfy a template, the earlier one is chosen. */
    REPAIR_USUAL_ROLES,  /* rename developer to system, and ipython to tool */
    REPAIR_JOIN_SYSTEMS, /* join the system messages that open the conversation */
    REPAIR_EMPTY_TOOLS,  /* pass an empty list of tools instead of none */
    REPAIR_TOOL_DESCRIPTIONS,
    REPAIR_TEXT_DEFAULTS, /* write a default as JSON text if its schema has enum or oneOf */
    REPAIR_PLAIN_SCHEMAS, /* remove lists of types, null members and boolean schemas */
    REPAIR_FULL_SCHEMAS,  /* add missing parameters, properties, required and items */
    REPAIR_PARAMETER_DESCRIPTIONS,
    REPAIR_PARAMETER_TYPES,
    REPAIR_ADDITIONAL_PROPERTIES,
    REPAIR_FULL_CALLS, /* add a call's missing type, function and arguments */
    REPAIR_CALL_IDS,
    REPAIR_OBJECT_ARGUMENTS,
    REPAIR_RESULTS_AFTER_CALLS,
    REPAIR_RESULT_NAMES,
    REPAIR_TEXT_RESULTS,
    REPAIR_HIDE_MARKERS, /* keep the template from seeing special tokens in an answer */
    REPAIR_LATE_SYSTEM_AS_USER,
    REPAIR_JOIN_NEIGHBOURS,
    REPAIR_USER_FILLERS,
    REPAIR_ASSISTANT_FILLERS,
    REPAIR_SPACE_FOR_EMPTY,
    REPAIR_ONE_CALL,        /* give each tool call a message of its own */
    REPAIR_SPLIT_CONTENT,   /* separate a message's text from its tool calls */
    REPAIR_ORPHANS_AS_USER, /* turn results that match no call into users' messages */
    REPAIR_SYSTEM_AS_USER,
    /* The rest select the style in which tool calls are written, and are not added cumulatively. */
    REPAIR_NULL_CONTENT,
    REPAIR_EMPTY_CONTENT,
    REPAIR_TEXT_ARGUMENTS,
    REPAIR_CALLS_AS_TEXT, /* write calls as plain text, and results as users' messages */
    REPAIR_COUNT
} Repair;

#define FIRST_STYLE_REPAIR REPAIR_NULL_CONTENT

typedef uint64_t RepairSet;
#define REPAIR_BIT(repair) ((RepairSet)1 << (repair))

/* Appended to an answer that the model must continue, to find its end in the rendered text. */
#define OPEN_ANSWER_TAG "CONTINUE_FINAL_MESSAGE_TAG "

typedef enum MessageRole {
    ROLE_SYSTEM,
    ROLE_USER,
    ROLE_ASSISTANT,
    ROLE_TOOL,
    ROLE_NONE
} MessageRole;

/* Each role's usual name and then any synonym, as a list that ends with NULL. */
extern const char *const role_names[ROLE_NONE][3];

typedef struct ChatRequest {
    const snug_chat *chat;
    const ChatVariant *variant;
    const Value *body, *messages;
    const Value *tools;            /* NULL if there are none */
    const struct CallLinks *links; /* one for each message, once past_calls_read has run */
    bool adds_generation_prompt;
    bool leaves_answer_open; /* the model continues the last message */
    bool has_calls;
    RepairSet repairs;
    bool is_continued; /* append an answer and a question, to predict the next turn's prompt */
} ChatRequest;

/* An invalid request is SNUG_BAD_USAGE. The functions below take only a request that has passed. */
snug_status request_check(const snug_chat *chat, const Value *body, ChatRequest *request,
                          snug_error *error);

static inline const Value *request_last_message(const ChatRequest *request) {
    return &request->messages->items[request->messages->count - 1];
}

MessageRole request_role(const Value *message);
uint32_t request_call_count(const Value *message);
/* The message's reasoning under any of its three keys, or NULL. */
const Value *request_reasoning(const Value *message);
/* The string of a text part, or NULL. */
const Value *request_part_text(const Value *part);
/* Whether a message's content is a list of parts, and not a string or a tool's data. */
bool request_has_parts(const Value *message);
/* Appends a message's string, or the texts of its parts. False if memory runs out. */
bool request_append_text(const Value *message, Buffer *out);

/* Renders a request with only the repairs that its template needs, and sets `request->repairs`. */
snug_status adapt_and_render(ChatRequest *request, Ledger *ledger, JinjaOutput *output,
                             snug_error *error);
/* Renders with the repairs that `request` already has, without a search. False on failure. */
bool adapt_render_again(const ChatRequest *request, Ledger *ledger, JinjaOutput *output);

#endif
