/* What GGUF's own keys cannot say of a tokenizer: its steps, its options and how each added token
 * is matched. `snug convert` writes these rules under keys that other programs pass over. */
#ifndef SNUG_TOKENIZER_TOKENIZER_RULES_H
#define SNUG_TOKENIZER_TOKENIZER_RULES_H

#include "tokenizer/pair_list.h"
#include "tokenizer/tokenizer_parts.h"

/* `model` and `pre` are the values of the tokenizer.ggml keys that the rules make exact. A
 * tokenizer that the rules cannot describe is SNUG_BAD_MODEL. */
snug_status tokenizer_rules_put(PairList *list, const Tokenizer *tokenizer, const char *model,
                                const char *pre, snug_error *error);

/* False for other converters' files, and once somebody has changed those two keys. */
bool tokenizer_rules_apply_to(const Value *metadata);

/* The tokens are in the table already. */
snug_status tokenizer_rules_read(Tokenizer *tokenizer, const Value *metadata, snug_error *error);

#endif
