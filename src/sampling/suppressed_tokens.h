/* Tokens that a checkpoint says never to write, such as Gemma 4's placeholders for images. */
#ifndef SNUG_SAMPLING_SUPPRESSED_TOKENS_H
#define SNUG_SAMPLING_SUPPRESSED_TOKENS_H

#include "format/checkpoint.h"
#include "format/gguf/gguf_metadata.h"

/* The checkpoint's array of suppressed ids, or NULL if it is absent or empty. */
const Value *suppressed_tokens_find(const Checkpoint *checkpoint);

/* The id in one item of that array, or -1 if it is not an id of the vocabulary. */
int32_t suppressed_token_id(const Value *item, uint32_t vocabulary);

/* Accepts a NULL list. */
void suppressed_tokens_mask(const Value *list, float *logits, uint32_t vocabulary);

#endif
