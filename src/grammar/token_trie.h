/* The vocabulary sorted by its bytes, so that a token mask parses each shared prefix once. */
#ifndef SNUG_GRAMMAR_TOKEN_TRIE_H
#define SNUG_GRAMMAR_TOKEN_TRIE_H

#include "grammar/grammar.h"
#include "tokenizer/tokenizer.h"

/* Tokens longer than this are always masked, as are special and empty ones. */
#define TRIE_MAX_BYTES 128

typedef struct TokenTrie {
    Buffer entries; /* a TrieEntry for every token; those always masked come last */
    Buffer tails;   /* each token's bytes after the prefix shared with the previous one */
    uint32_t count; /* the number of tokens that are not always masked */
    size_t longest; /* the length in bytes of the longest token of all */
} TokenTrie;

/* A parser that the mask drives. `states` has room for a state after each length up to
 * TRIE_MAX_BYTES, and the caller sets the one for length 0. */
typedef struct TrieReader {
    /* Derives the state for `length + 1` from that for `length`. False if the byte is refused. */
    bool (*push)(void *states, size_t length, uint8_t byte);
    FreeRun (*run_after)(void *states, size_t length);
    void *states;
} TrieReader;

/* Release `trie` after a failure too. */
snug_status token_trie_build(Ledger *ledger, const Tokenizer *tokenizer, TokenTrie *trie,
                             snug_error *error);
void token_trie_release(TokenTrie *trie);
/* Sets to -infinity the logits of the tokens that the reader refuses or that the trie leaves out.
 * Returns whether any token is allowed. */
bool token_trie_mask(const TokenTrie *trie, const TrieReader *reader, float *logits,
                     uint32_t count);

#endif
