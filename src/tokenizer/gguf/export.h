/* The values of GGUF's tokenizer.* keys, for converting a folder or completing a GGUF file. */
#ifndef SNUG_TOKENIZER_GGUF_EXPORT_H
#define SNUG_TOKENIZER_GGUF_EXPORT_H

#include "tokenizer/tokenizer.h"

/* Builds an object whose members are the metadata entries to write, such as tokenizer.ggml.tokens
 * and tokenizer.chat_template. Store a lone integer as u32, an array of integers as i32 and one of
 * reals as f32. The object lives in `arena` and borrows nothing.
 *
 * `rows` is the height of the model's embedding, to which the tokens are padded or cut.
 * Snug tokenizes with the result exactly as with `tokenizer`, which may be NULL. `*caveat` is
 * NULL, or a sentence for the user on what llama.cpp will do differently. A tokenizer that GGUF
 * cannot describe is SNUG_BAD_MODEL. */
snug_status tokenizer_export(Arena *arena, const Checkpoint *checkpoint, const Tokenizer *tokenizer,
                             uint32_t rows, const Value **metadata, const char **caveat,
                             snug_error *error);

/* Infers the tokenizer.ggml.pre entry that GGUF metadata lacks. `pre->key` is NULL if the metadata
 * already names a pre-tokenizer, needs none, or is of no known family. */
snug_status split_infer(Ledger *ledger, const Value *metadata, Value *pre, snug_error *error);

#endif
