/* Finds a checkpoint's chat templates where transformers and llama.cpp look for them. */
#ifndef SNUG_TOKENIZER_CHAT_TEMPLATES_H
#define SNUG_TOKENIZER_CHAT_TEMPLATES_H

#include "base/utf8.h"
#include "format/checkpoint.h"
#include "tokenizer/pair_list.h"

typedef enum TemplateVariant {
    TEMPLATE_DEFAULT,
    TEMPLATE_TOOL_USE, /* takes its place in a request that has tools */
    TEMPLATE_VARIANTS
} TemplateVariant;

typedef struct ChatTemplates {
    TextView texts[TEMPLATE_VARIANTS]; /* empty where there is none */
    const Value *config;               /* tokenizer_config.json or its named tokens; or NULL */
} ChatTemplates;

/* What it finds is in `arena` or in `checkpoint`. */
snug_status chat_templates_find(Arena *arena, const Checkpoint *checkpoint,
                                ChatTemplates *templates, snug_error *error);

/* The ids that start the turns of a model without a template, as Baichuan's do. False if the
 * checkpoint states none. */
bool chat_role_ids_find(const Checkpoint *checkpoint, int64_t *user, int64_t *assistant);

/* Adds the GGUF metadata from which both of those find the same again. */
snug_status chat_templates_put(PairList *list, const Checkpoint *checkpoint, snug_error *error);

#endif
