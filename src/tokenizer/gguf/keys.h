/* The names of the GGUF keys that hold a tokenizer. */
#ifndef SNUG_TOKENIZER_GGUF_KEYS_H
#define SNUG_TOKENIZER_GGUF_KEYS_H

/* The standard keys, and those that only Snug reads. */
#define GGML_KEY(name) "tokenizer.ggml." name
#define OWN_KEY(name) "tokenizer.snug." name

/* The standard list has a token for each row of the embedding. A second has any tokens beyond. */
#define TOKEN_LISTS 2
static const struct TokenKeys {
    const char *tokens, *types, *scores;
} token_lists[TOKEN_LISTS] = {
    {GGML_KEY("tokens"), GGML_KEY("token_type"), GGML_KEY("scores")},
    {OWN_KEY("extra_tokens"), OWN_KEY("extra_token_type"), OWN_KEY("extra_scores")},
};
typedef struct TokenKeys TokenKeys;

/* llama.cpp's keys for one end token each, and Ollama's for a list. */
static const char *const end_token_keys[] = {GGML_KEY("eos_token_id"), GGML_KEY("eot_token_id"),
                                             GGML_KEY("eom_token_id")};
#define END_TOKEN_LIST_KEY GGML_KEY("eos_token_ids")

#endif
