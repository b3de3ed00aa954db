/* A model's chat format: the inside of a snug_chat. */
#ifndef SNUG_CHAT_FORMAT_H
#define SNUG_CHAT_FORMAT_H

#include "chat/reply.h"
#include "jinja/jinja.h"
#include "tokenizer/chat_templates.h"
#include "tokenizer/marker_guard.h"

#define MAX_TOKEN_VARIABLES 32

typedef struct chat_variant {
    const char *text; /* NULL for a format of role ids, and so is `compiled` */
    jinja_template *compiled;
    marker_guard guard;
    reply_format *replies;           /* NULL if the model has no such variant */
    bool takes_strings, takes_parts; /* as a message's content */
    bool moves_system;               /* to the last question */
    bool reasons_beside_calls; /* it shows the text beside a call only until it has answered */
} chat_variant;

struct snug_chat {
    arena memory;
    const tokenizer *vocabulary;
    chat_variant variants[TEMPLATE_VARIANTS];
    value token_variables[MAX_TOKEN_VARIABLES]; /* bos_token and the like */
    uint32_t token_variable_count;
    int32_t user_id, assistant_id; /* Baichuan's, which has no template */
};

/* What a format is made from. The tokenizer must outlive it. */
typedef struct chat_model {
    const checkpoint *source;
    const tokenizer *vocabulary;
    const special_tokens *special;
} chat_model;

/* `template_file` may be NULL. */
snug_status chat_format_open(ledger *book, const chat_model *model, const char *template_file,
                             snug_chat **chat, snug_error *error);

#endif
