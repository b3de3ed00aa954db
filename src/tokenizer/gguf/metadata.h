/* How a tokenizer is stored in GGUF metadata: its keys, and how to write and read them. */
#ifndef SNUG_TOKENIZER_GGUF_METADATA_H
#define SNUG_TOKENIZER_GGUF_METADATA_H

#include "base/arena.h"
#include "base/buffer.h"
#include "base/value.h"
#include "tokenizer/tokenizer.h"

/* GGML_KEY spells a standard GGUF key, and OWN_KEY a key that only Snug reads. */
#define GGML_KEY(name) "tokenizer.ggml." name
#define OWN_KEY(name) "tokenizer.snug." name

/* GGUF's token list has one token per embedding row. Tokens with higher ids go in a second list. */
#define TOKEN_LISTS 2
typedef struct TokenKeys {
    const char *tokens, *types, *scores;
} TokenKeys;
static const TokenKeys token_lists[TOKEN_LISTS] = {
    {GGML_KEY("tokens"), GGML_KEY("token_type"), GGML_KEY("scores")},
    {OWN_KEY("extra_tokens"), OWN_KEY("extra_token_type"), OWN_KEY("extra_scores")},
};

/* llama.cpp stores up to three end tokens, one in each of these keys. Ollama stores a list. */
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

/* Stores the tokenizer's "rules" in tokenizer.snug.* keys: its normalising and splitting steps, its
 * options and how each added token is matched. `model` and `pre` are the file's
 * tokenizer.ggml.model and tokenizer.ggml.pre. A tokenizer that these keys cannot describe is
 * SNUG_BAD_MODEL. */
snug_status tokenizer_rules_put(PairList *list, const Tokenizer *tokenizer, const char *model,
                                const char *pre, snug_error *error);

/* Whether tokenizer_rules_put's keys exist, and tokenizer.ggml.model and .pre are unedited. */
bool tokenizer_rules_apply_to(const Value *metadata);

/* Reads what tokenizer_rules_put stored. The tokenizer's token table must be filled first. */
snug_status tokenizer_rules_read(Tokenizer *tokenizer, const Value *metadata, snug_error *error);

#endif
