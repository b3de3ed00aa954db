/* Infers a GGUF file's pre-tokenizer from a well-known vocabulary, each of which was trained with
 * only one. Old converters, and Ollama's, omit tokenizer.ggml.pre or write "default". */
#ifndef SNUG_TOKENIZER_GGUF_SPLIT_INFERENCE_H
#define SNUG_TOKENIZER_GGUF_SPLIT_INFERENCE_H

#include "base/ledger.h"
#include "base/value.h"

/* Sets `*pre` to the tokenizer.ggml.pre entry that the metadata should have. Its key is NULL if the
 * file already names a pre-tokenizer, needs none, or is of no known family. */
snug_status split_infer(Ledger *ledger, const Value *metadata, Value *pre, snug_error *error);

#endif
