/* Finds a checkpoint's chat templates where transformers and llama.cpp look for them. */
#ifndef SNUG_TOKENIZER_CHAT_TEMPLATES_H
#define SNUG_TOKENIZER_CHAT_TEMPLATES_H

#include "base/utf8.h"
#include "format/checkpoint.h"
#include "tokenizer/pair_list.h"

typedef enum template_variant {
    TEMPLATE_DEFAULT,
    TEMPLATE_TOOL_USE, /* takes its place in a request that has tools */
    TEMPLATE_VARIANTS
} template_variant;

typedef struct chat_templates {
    text_view texts[TEMPLATE_VARIANTS]; /* empty where there is none */
    const value *config;                /* tokenizer_config.json or its named tokens; or NULL */
} chat_templates;

/* What it finds is in `memory` or in `source`. */
snug_status chat_templates_find(arena *memory, const checkpoint *source, chat_templates *found,
                                snug_error *error);

/* The ids that start the turns of a model without a template, as Baichuan's do. False if the
 * checkpoint states none. */
bool chat_role_ids_find(const checkpoint *source, int64_t *user, int64_t *assistant);

/* Adds the GGUF metadata from which both of those find the same again. */
snug_status chat_templates_put(pair_list *list, const checkpoint *source, snug_error *error);

#endif
