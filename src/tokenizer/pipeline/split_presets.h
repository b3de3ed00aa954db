/* The pre-tokenizers that GGUF names in tokenizer.ggml.pre. */
#ifndef SNUG_TOKENIZER_PIPELINE_SPLIT_PRESETS_H
#define SNUG_TOKENIZER_PIPELINE_SPLIT_PRESETS_H

#include "tokenizer/pipeline/pipeline.h"

#define GPT2_PATTERN                                                                               \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

typedef struct SplitPreset {
    const char *name;
    const char *aliases; /* separated by spaces */
    const char *patterns[6];
    bool ignore_merges;
    bool adds_bos; /* the default if the file has no add_bos_token */
} SplitPreset;

/* Both return NULL if there is no such preset. */
const SplitPreset *split_preset_at(size_t index);
const SplitPreset *split_preset_find(const char *name);

/* Adds the preset's splits and the byte alphabet. */
snug_status split_preset_apply(const SplitPreset *preset, Pipeline *pipeline, snug_error *error);

#endif
