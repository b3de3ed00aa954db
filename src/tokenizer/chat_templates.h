/* Finds a checkpoint's chat templates where transformers and llama.cpp look for them. */
#ifndef SNUG_TOKENIZER_CHAT_TEMPLATES_H
#define SNUG_TOKENIZER_CHAT_TEMPLATES_H

#include "base/utf8.h"
#include "format/checkpoint.h"
#include "tokenizer/gguf/metadata.h"

typedef enum TemplateVariant {
    TEMPLATE_DEFAULT,
    TEMPLATE_TOOL_USE, /* replaces the default in a request that has tools */
    TEMPLATE_VARIANTS
} TemplateVariant;

typedef struct ChatTemplates {
    TextView texts[TEMPLATE_VARIANTS]; /* empty where there is none */
    const Value *config;               /* an object with bos_token and the like, or NULL */
} ChatTemplates;

/* The results point into `arena` or `checkpoint`. */
snug_status chat_templates_find(Arena *arena, const Checkpoint *checkpoint,
                                ChatTemplates *templates, snug_error *error);

/* Reads the ids that start user and assistant turns, as in Baichuan. False if either is missing. */
bool chat_role_ids_find(const Checkpoint *checkpoint, int64_t *user, int64_t *assistant);

/* Adds the GGUF metadata that chat_templates_find and chat_role_ids_find read back. */
snug_status chat_templates_put(PairList *list, const Checkpoint *checkpoint, snug_error *error);

#endif
