/* A vocabulary in the order of its bytes, so that a mask reads each shared start only once. */
#ifndef SNUG_GRAMMAR_TOKEN_TRIE_H
#define SNUG_GRAMMAR_TOKEN_TRIE_H

#include "grammar/free_run.h"
#include "tokenizer/tokenizer.h"

/* Longer tokens are left out, like special and empty ones. */
#define TRIE_MAX_BYTES 128

typedef struct TokenTrie {
    Buffer entries; /* a trie_entry for every token; those left out come last */
    Buffer tails;   /* the bytes of each that the one before it does not share */
    uint32_t count; /* without those left out */
    size_t longest; /* of all tokens, in bytes */
} TokenTrie;

/* Follows a text. It has a state for each length up to TRIE_MAX_BYTES, and that for 0 is set. */
typedef struct TrieReader {
    /* Sets the state for `length + 1`, unless the byte is refused. */
    bool (*push)(void *states, size_t length, uint8_t byte);
    FreeRun (*run_after)(void *states, size_t length);
    void *states;
} TrieReader;

snug_status token_trie_build(Ledger *ledger, const Tokenizer *tokenizer, TokenTrie *trie,
                             snug_error *error);
void token_trie_release(TokenTrie *trie);
/* Sets the logits of refused tokens, and of all others, to -infinity. Returns whether any token is
 * left. */
bool token_trie_mask(const TokenTrie *trie, const TrieReader *reader, float *logits,
                     uint32_t count);

#endif
