/* Tokens that a checkpoint says never to write, such as Gemma 4's placeholders for images. */
#ifndef SNUG_SAMPLING_SUPPRESSED_TOKENS_H
#define SNUG_SAMPLING_SUPPRESSED_TOKENS_H

#include "format/checkpoint.h"
#include "format/gguf/gguf_metadata.h"

/* A list that is not empty, or NULL. */
const Value *suppressed_tokens_find(const Checkpoint *checkpoint);

/* The id of one of its items, or -1 for what is no id in the vocabulary. */
int32_t suppressed_token_id(const Value *item, uint32_t vocabulary);

/* Accepts a NULL list. */
void suppressed_tokens_mask(const Value *list, float *logits, uint32_t vocabulary);

#endif
