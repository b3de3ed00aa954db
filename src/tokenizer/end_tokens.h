/* Finds a checkpoint's BOS and end-of-text tokens. GGUF has keys for only three end tokens, so,
 * like llama.cpp, Snug also recognises them by their spelling. */
#ifndef SNUG_TOKENIZER_END_TOKENS_H
#define SNUG_TOKENIZER_END_TOKENS_H

#include "tokenizer/token_table.h"

/* llama.cpp's keys for one end token each, and Ollama's for a list. */
extern const char *const end_token_keys[3];
#define END_TOKEN_LIST_KEY "tokenizer.ggml.eos_token_ids"

/* Makes every token with such a spelling a control token, which older converters failed to do. */
void end_tokens_mark(TokenTable *table);

#endif
