/* How a tokenizer is stored in GGUF metadata: its keys, and how to write and read them. */
#ifndef SNUG_TOKENIZER_GGUF_METADATA_H
#define SNUG_TOKENIZER_GGUF_METADATA_H

#include "base/arena.h"
#include "base/buffer.h"
#include "base/value.h"
#include "tokenizer/tokenizer.h"

/* The standard keys, and those that only Snug reads. */
#define GGML_KEY(name) "tokenizer.ggml." name
#define OWN_KEY(name) "tokenizer.snug." name

/* The standard list has a token for each row of the embedding. A second has any tokens beyond. */
#define TOKEN_LISTS 2
typedef struct TokenKeys {
    const char *tokens, *types, *scores;
} TokenKeys;
static const TokenKeys token_lists[TOKEN_LISTS] = {
    {GGML_KEY("tokens"), GGML_KEY("token_type"), GGML_KEY("scores")},
    {OWN_KEY("extra_tokens"), OWN_KEY("extra_token_type"), OWN_KEY("extra_scores")},
};

/* llama.cpp's keys for one end token each, and Ollama's for a list. */
static const char *const end_token_keys[] = {GGML_KEY("eos_token_id"), GGML_KEY("eot_token_id"),
                                             GGML_KEY("eom_token_id")};
#define END_TOKEN_LIST_KEY GGML_KEY("eos_token_ids")

/* ---- pair_list.c ---- */

/* The key-value pairs to be written. Start one zeroed, with `arena` and `pairs.ledger` set. Running
 * out of memory is reported once, by pair_list_finish. */
typedef struct PairList {
    Arena *arena; /* holds copies of all keys and texts */
    Buffer pairs;
    bool out_of_memory;
} PairList;

static inline Value value_of_integer(int64_t integer) {
    return (Value){.kind = VALUE_INTEGER, .integer = integer};
}

Value pair_list_string(PairList *list, TextView text);

void pair_list_put(PairList *list, const char *key, Value item);
void pair_list_put_text(PairList *list, const char *key, TextView text);
void pair_list_put_flag(PairList *list, const char *key, bool flag);
/* Returns the items for the caller to fill in, or NULL if memory ran out. */
Value *pair_list_put_array(PairList *list, const char *key, uint32_t count);

/* Ends the list. Returns its pairs as an object, or NULL if memory ran out. */
const Value *pair_list_finish(PairList *list);

/* ---- rules.c ---- */

/* Stores what the standard keys cannot say, in keys that other programs ignore: the steps, the
 * options and how each added token is matched. `model` and `pre` are the file's
 * tokenizer.ggml.model and tokenizer.ggml.pre. A tokenizer that the rules cannot describe is
 * SNUG_BAD_MODEL. */
snug_status tokenizer_rules_put(PairList *list, const Tokenizer *tokenizer, const char *model,
                                const char *pre, snug_error *error);

/* False for other converters' files, and if `model` or `pre` was edited after conversion. */
bool tokenizer_rules_apply_to(const Value *metadata);

/* The tokens must already be in the table. */
snug_status tokenizer_rules_read(Tokenizer *tokenizer, const Value *metadata, snug_error *error);

#endif
