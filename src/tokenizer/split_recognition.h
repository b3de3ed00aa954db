/* Tells which of GGUF's fixed pipelines a tokenizer has, by comparing what they do to a text. */
#ifndef SNUG_TOKENIZER_SPLIT_RECOGNITION_H
#define SNUG_TOKENIZER_SPLIT_RECOGNITION_H

#include "tokenizer/split_presets.h"
#include "tokenizer/tokenizer_parts.h"

typedef struct gguf_pipeline {
    const split_preset *preset; /* NULL for SentencePiece's */
    bool adds_space;
} gguf_pipeline;

/* SNUG_BAD_MODEL if it has none of them. */
snug_status split_recognize(ledger *book, const tokenizer *vocabulary, gguf_pipeline *found,
                            snug_error *error);

#endif
