/* `snug convert` stores what the standard GGUF keys cannot say about a tokenizer: its steps, its
 * options and how each added token is matched. Other programs ignore the keys of these rules. */
#ifndef SNUG_TOKENIZER_GGUF_RULES_H
#define SNUG_TOKENIZER_GGUF_RULES_H

#include "tokenizer/gguf/keys.h"
#include "tokenizer/gguf/pair_list.h"
#include "tokenizer/internal.h"

/* `model` and `pre` are the file's tokenizer.ggml.model and tokenizer.ggml.pre. A tokenizer that
 * the rules cannot describe is SNUG_BAD_MODEL. */
snug_status tokenizer_rules_put(PairList *list, const Tokenizer *tokenizer, const char *model,
                                const char *pre, snug_error *error);

/* False for other converters' files, and if `model` or `pre` was edited after conversion. */
bool tokenizer_rules_apply_to(const Value *metadata);

/* The tokens must already be in the table. */
snug_status tokenizer_rules_read(Tokenizer *tokenizer, const Value *metadata, snug_error *error);

#endif
