/* GGUF has room for few end-of-text ids, so llama.cpp also knows such tokens by their spelling. */
#ifndef SNUG_TEXT_END_TOKENS_H
#define SNUG_TEXT_END_TOKENS_H

#include "text/token_table.h"

/* Makes control tokens of them, which older converters did not. */
void end_tokens_mark(token_table *table);

#endif
