/* A model's chat format: the inside of a snug_chat. */
#ifndef SNUG_CHAT_FORMAT_H
#define SNUG_CHAT_FORMAT_H

#include "chat/reply.h"
#include "jinja/jinja.h"
#include "tokenizer/chat_templates.h"
#include "tokenizer/marker_guard.h"

#define MAX_TOKEN_VARIABLES 32

typedef struct ChatVariant {
    const char *text; /* NULL for a format of role ids, and so is `compiled` */
    JinjaTemplate *compiled;
    MarkerGuard guard;
    ReplyFormat *replies;            /* NULL if the model has no such variant */
    bool takes_strings, takes_parts; /* as a message's content */
    bool moves_system;               /* to the last question */
    bool reasons_beside_calls; /* it shows the text beside a call only until it has answered */
} ChatVariant;

struct snug_chat {
    Arena arena;
    const Tokenizer *tokenizer;
    ChatVariant variants[TEMPLATE_VARIANTS];
    Value token_variables[MAX_TOKEN_VARIABLES]; /* bos_token and the like */
    uint32_t token_variable_count;
    int32_t user_id, assistant_id; /* Baichuan's, which has no template */
};

/* What a format is made from. The tokenizer must outlive it. */
typedef struct ChatModel {
    const Checkpoint *checkpoint;
    const Tokenizer *tokenizer;
    const SpecialTokens *special;
} ChatModel;

/* `template_file` may be NULL. */
snug_status chat_format_open(Ledger *ledger, const ChatModel *model, const char *template_file,
                             snug_chat **chat, snug_error *error);

#endif
