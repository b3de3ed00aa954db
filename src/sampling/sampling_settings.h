/* A checkpoint's defaults for sampling, from generation_config.json or from GGUF metadata. */
#ifndef SNUG_SAMPLING_SAMPLING_SETTINGS_H
#define SNUG_SAMPLING_SAMPLING_SETTINGS_H

#include "format/checkpoint.h"
#include "format/gguf/gguf.h"

#define SAMPLING_SETTING_COUNT 8

typedef struct SamplingSettings {
    Value pairs[SAMPLING_SETTING_COUNT]; /* each has its GGUF key; VALUE_NULL if not set */
    const char *unusable;                /* a key whose value is out of range, or NULL */
} SamplingSettings;

SamplingSettings sampling_settings_read(const Checkpoint *checkpoint);
/* Overwrites the options that the checkpoint has a value for. */
void sampling_settings_apply(const SamplingSettings *settings, snug_generate_options *options);

/* The array of ids that the checkpoint says never to generate, such as Gemma 4's placeholders for
 * images. NULL if it is absent or empty. */
const Value *suppressed_tokens_find(const Checkpoint *checkpoint);
/* The id in an item of the suppressed tokens, or -1 if it is not in the vocabulary. */
int32_t suppressed_token_id(const Value *item, uint32_t vocabulary);
/* Sets the logits of the suppressed tokens in `list`, which may be NULL, to -infinity. */
void suppressed_tokens_mask(const Value *list, float *logits, uint32_t vocabulary);

#endif
