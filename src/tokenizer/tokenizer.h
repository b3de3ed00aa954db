/* Text to token ids and back. A loaded tokenizer is read-only, so threads may share it. */
#ifndef SNUG_TOKENIZER_TOKENIZER_H
#define SNUG_TOKENIZER_TOKENIZER_H

#include "format/checkpoint.h"

typedef struct Tokenizer Tokenizer;

#define MAX_END_TOKENS 32

typedef struct SpecialTokens {
    int32_t bos; /* -1 if there is none */
    uint32_t end_count;
    int32_t ends[MAX_END_TOKENS];
} SpecialTokens;

/* Loads from GGUF metadata, tokenizer.json, tokenizer.model or vocab.json. `*loaded` is NULL if the
 * checkpoint has no tokenizer. */
snug_status tokenizer_load(Ledger *ledger, const Checkpoint *checkpoint, Tokenizer **loaded,
                           snug_error *error);
/* Accepts NULL. */
void tokenizer_free(Tokenizer *tokenizer);
const char *tokenizer_kind(const Tokenizer *tokenizer);
uint32_t tokenizer_size(const Tokenizer *tokenizer);

/* Finds the BOS id and every end-of-text id of the checkpoint. `tokenizer` may be NULL. */
snug_status special_tokens_read(const Checkpoint *checkpoint, const Tokenizer *tokenizer,
                                SpecialTokens *found, snug_error *error);

/* Appends int32_t ids. `flags` are SNUG_TOKENIZE_*. Scratch is charged to `tokens->ledger`. */
snug_status tokenizer_encode(const Tokenizer *tokenizer, const char *text, size_t length,
                             unsigned flags, Buffer *tokens, snug_error *error);

#define SHORT_TEXT_MAX_BYTES 200
#define SHORT_TEXT_MAX_TOKENS 600
/* Encodes a short text from the middle of a longer one, without allocating, and returns the number
 * of ids. The split is nearly always tokenizer_encode's, which is good enough for a guess. */
size_t tokenizer_encode_short(const Tokenizer *tokenizer, TextView text,
                              int32_t ids[SHORT_TEXT_MAX_TOKENS]);

/* Writes a token's bytes, which may be part of a character, even for a special token. Returns
 * their number: at most detokenizer_max_bytes / 3, and 0 for an unused or out-of-range id. */
size_t tokenizer_spell(const Tokenizer *tokenizer, int32_t token, char *out);

/* Turns tokens into valid UTF-8, holding back the start of a character until it is whole. */
typedef struct Detokenizer {
    const Tokenizer *tokenizer;
    bool show_special; /* write special tokens instead of dropping them */
    bool at_start;     /* no byte has come yet; a leading space is dropped if encoding adds one */
    uint8_t pending[4];
    uint32_t pending_count;
} Detokenizer;

/* The most bytes that detokenizer_push or detokenizer_finish writes. */
size_t detokenizer_max_bytes(const Tokenizer *tokenizer);
/* Both return the bytes written. An unknown id writes nothing; broken bytes become U+FFFD. */
size_t detokenizer_push(Detokenizer *stream, int32_t token, char *out);
size_t detokenizer_finish(Detokenizer *stream, char *out);

#endif
