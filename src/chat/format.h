/* The inside of a snug_chat: a model's compiled chat templates, and what probing them found. */
#ifndef SNUG_CHAT_FORMAT_H
#define SNUG_CHAT_FORMAT_H

#include "chat/reply.h"
#include "jinja/jinja.h"
#include "tokenizer/chat_templates.h"
#include "tokenizer/marker_guard.h"

#define MAX_TOKEN_VARIABLES 32

/* One chat template. A checkpoint may have a second one for requests with tools. */
typedef struct ChatVariant {
    const char *text; /* NULL, like `compiled`, if the format has role tokens and no template */
    JinjaTemplate *compiled;
    MarkerGuard guard;
    ReplyFormat *replies;            /* NULL if the model has no such variant */
    bool takes_strings, takes_parts; /* which forms of a message's content the template shows */
    bool moves_system;         /* the template puts the system message in the last user's message */
    bool reasons_beside_calls; /* text beside a tool call is shown only until the turn ends */
} ChatVariant;

struct snug_chat {
    Arena arena;
    const Tokenizer *tokenizer;
    ChatVariant variants[TEMPLATE_VARIANTS];
    Value token_variables[MAX_TOKEN_VARIABLES]; /* bos_token and the like */
    uint32_t token_variable_count;
    int32_t user_id, assistant_id; /* role tokens, for Baichuan, which has no template */
};

/* The parts of a model that a chat format is built from. The tokenizer must outlive the format. */
typedef struct ChatModel {
    const Checkpoint *checkpoint;
    const Tokenizer *tokenizer;
    const SpecialTokens *special;
} ChatModel;

/* `template_file` replaces the checkpoint's own chat template, unless it is NULL. */
snug_status chat_format_open(Ledger *ledger, const ChatModel *model, const char *template_file,
                             snug_chat **chat, snug_error *error);

#endif
