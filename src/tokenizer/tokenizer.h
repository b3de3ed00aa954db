/* Text to token ids and back. A loaded tokenizer is read-only, so threads may share it. */
#ifndef SNUG_TOKENIZER_TOKENIZER_H
#define SNUG_TOKENIZER_TOKENIZER_H

#include "format/checkpoint.h"

typedef struct tokenizer tokenizer;

#define MAX_END_TOKENS 32

typedef struct special_tokens {
    int32_t bos; /* or -1 */
    uint32_t end_count;
    int32_t ends[MAX_END_TOKENS];
} special_tokens;

/* From GGUF metadata, tokenizer.json or tokenizer.model. `*loaded` is NULL if there is none. */
snug_status tokenizer_load(ledger *book, const checkpoint *source, tokenizer **loaded,
                           snug_error *error);
/* Accepts NULL. */
void tokenizer_free(tokenizer *vocabulary);
const char *tokenizer_kind(const tokenizer *vocabulary);
uint32_t tokenizer_size(const tokenizer *vocabulary);

/* Every end-of-text id that the checkpoint declares anywhere. `vocabulary` may be NULL. */
snug_status special_tokens_read(const checkpoint *source, const tokenizer *vocabulary,
                                special_tokens *found, snug_error *error);

/* Appends int32_t ids. `flags` are SNUG_TOKENIZE_*. Scratch is charged to `tokens->book`. */
snug_status tokenizer_encode(const tokenizer *vocabulary, const char *text, size_t length,
                             unsigned flags, buffer *tokens, snug_error *error);

/* A token's own bytes, which may split a character; a special token's too. Writes at most a third
 * of detokenizer_max_bytes, and none for an unused or unknown id. */
size_t tokenizer_spell(const tokenizer *vocabulary, int32_t token, char *out);

/* Turns tokens into valid UTF-8, holding back the start of a character until it is whole. */
typedef struct detokenizer {
    const tokenizer *vocabulary;
    bool show_special; /* spell special tokens out instead of dropping them */
    bool at_start;     /* of a text, where the space that encoding added is dropped */
    uint8_t pending[4];
    uint32_t pending_count;
} detokenizer;

/* The most bytes that one call below writes. */
size_t detokenizer_max_bytes(const tokenizer *vocabulary);
/* Both return the bytes written. An unknown id writes nothing; broken bytes become U+FFFD. */
size_t detokenizer_push(detokenizer *stream, int32_t token, char *out);
size_t detokenizer_finish(detokenizer *stream, char *out);

#endif
