/* Tells which of GGUF's fixed pipelines a tokenizer has, by comparing what they do to a text. */
#ifndef SNUG_TOKENIZER_SPLIT_RECOGNITION_H
#define SNUG_TOKENIZER_SPLIT_RECOGNITION_H

#include "tokenizer/split_presets.h"
#include "tokenizer/tokenizer_parts.h"

typedef struct GgufPipeline {
    const SplitPreset *preset; /* NULL for SentencePiece's */
    bool adds_space;
} GgufPipeline;

/* SNUG_BAD_MODEL if it has none of them. */
snug_status split_recognize(Ledger *ledger, const Tokenizer *tokenizer, GgufPipeline *found,
                            snug_error *error);

#endif
