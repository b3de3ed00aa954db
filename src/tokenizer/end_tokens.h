/* GGUF has room for few end-of-text ids, so llama.cpp also knows such tokens by their spelling. */
#ifndef SNUG_TOKENIZER_END_TOKENS_H
#define SNUG_TOKENIZER_END_TOKENS_H

#include "tokenizer/token_table.h"

/* llama.cpp's keys for one end token each, and Ollama's for a list. */
extern const char *const end_token_keys[3];
#define END_TOKEN_LIST_KEY "tokenizer.ggml.eos_token_ids"

/* Makes control tokens of those with such a spelling, which older converters did not. */
void end_tokens_mark(TokenTable *table);

#endif
