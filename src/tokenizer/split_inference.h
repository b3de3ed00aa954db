/* Old converters, and Ollama's, leave tokenizer.ggml.pre out or write "default". A vocabulary was
 * trained with one pre-tokenizer, so a well-known one still says which. */
#ifndef SNUG_TOKENIZER_SPLIT_INFERENCE_H
#define SNUG_TOKENIZER_SPLIT_INFERENCE_H

#include "base/ledger.h"
#include "base/value.h"

/* `*pre` becomes the pair that the metadata should have. Its key is NULL if the file names a
 * pre-tokenizer itself, needs none, or is of no known family. */
snug_status split_infer(Ledger *ledger, const Value *metadata, Value *pre, snug_error *error);

#endif
