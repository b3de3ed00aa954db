/* Byte-pair encoding of one word, in n log n time and about 17 bytes a character. */
#ifndef SNUG_TOKENIZER_BPE_H
#define SNUG_TOKENIZER_BPE_H

#include "tokenizer/token_table.h"
#include "tokenizer/unicode.h"

typedef struct BpeModel {
    TokenTable table;
    bool by_score;      /* merge by the resulting token's score, as SentencePiece does */
    bool ignore_merges; /* a word that is itself a token is not split */
    bool byte_fallback; /* an unknown character becomes <0xNN> tokens */
    bool fuse_unknown;
    int32_t unknown; /* the id for unknown characters; with -1, they are dropped */

    /* bpe_prepare fills in the lookup tables below. */
    int32_t byte_ids[256];
    int32_t character_ids[BYTE_ALPHABET_END];
    bool ends_word[256]; /* by byte: SPACE_MARK is a token, but no token has it after the byte */
} BpeModel;

typedef struct BpeScratch {
    Buffer symbols, tree;
} BpeScratch;

void bpe_prepare(BpeModel *model);

/* Appends the int32_t ids of a valid UTF-8 word shorter than 4 GiB. False if memory runs out. */
bool bpe_encode(const BpeModel *model, TextView word, BpeScratch *scratch, Buffer *ids);

#define BPE_SHORT_WORD_BYTES 600
/* The same for a short word, with scratch on the stack. `ids` must have room for an id a byte. */
void bpe_encode_short(const BpeModel *model, TextView word, Buffer *ids);

#endif
