/* A vocabulary's tokens and merges, packed tightly and hashed. */
#ifndef SNUG_TOKENIZER_TOKEN_TABLE_H
#define SNUG_TOKENIZER_TOKEN_TABLE_H

#include "base/buffer.h"
#include "base/utf8.h"

/* For tokens and for merges. The largest real vocabularies have a quarter of a million tokens. */
#define TOKEN_MAX_COUNT 2000000
#define TOKEN_MAX_BYTES 4096

/* GGUF and SentencePiece number them like this. */
typedef enum TokenType {
    TOKEN_ABSENT,
    TOKEN_NORMAL,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER_DEFINED,
    TOKEN_UNUSED,
    TOKEN_BYTE
} TokenType;

/* How an added token, which is found in text as a whole, is matched. */
enum {
    MATCH_RAW = 1,        /* before the text is normalised */
    MATCH_NORMALIZED = 2, /* afterwards, and normalised itself */
    MATCH_VERBATIM = 4,   /* afterwards, as it is spelled */
    MATCH_STRIP_LEFT = 8, /* swallows the white space before it */
    MATCH_STRIP_RIGHT = 16,
    MATCH_SINGLE_WORD = 32
};

typedef struct TokenEntry {
    uint32_t offset;
    uint16_t length;
    uint8_t type;
    uint8_t match; /* 0 unless the token is an added one */
} TokenEntry;

typedef struct HashIndex {
    uint32_t *slots;
    uint32_t mask;
} HashIndex;

typedef struct TokenTable {
    Buffer texts, entries, merges;
    Buffer scores; /* floats; tokens past its end score 0 */
    HashIndex by_text, by_pair;
    uint32_t count, longest;
    uint32_t indexed; /* insertions into `by_text` */
    uint64_t seed;
} TokenTable;

typedef struct TokenMerge {
    int32_t left, right, merged;
} TokenMerge;

void token_table_init(TokenTable *table, Ledger *ledger);
void token_table_release(TokenTable *table);

/* Ids may come in any order. Tokens are found only after token_table_index, which is called once
 * after the bulk of them. Of two equal spellings, the later id is found. */
snug_status token_table_set(TokenTable *table, int64_t id, TextView text, TokenType type,
                            snug_error *error);
snug_status token_table_index(TokenTable *table, snug_error *error);
/* Scores come in the order of ids. */
snug_status token_table_add_score(TokenTable *table, double score, snug_error *error);
/* Merges come best first. `*known` is false, and nothing is added, if a token is missing. */
snug_status token_table_add_merge(TokenTable *table, TextView left, TextView right, bool *known,
                                  snug_error *error);
/* Splits "left right". The right half is empty if there is no space. */
void token_merge_parse(TextView line, TextView *left, TextView *right);
/* Indexes the merges, and gives back spare room. */
snug_status token_table_finish(TokenTable *table, snug_error *error);

/* Both give -1 if there is none. */
int32_t token_table_find(const TokenTable *table, TextView text);
int32_t token_table_find_merge(const TokenTable *table, int32_t left, int32_t right);

uint32_t token_table_merge_count(const TokenTable *table);
TokenMerge token_table_merge(const TokenTable *table, uint32_t rank);
float token_table_score(const TokenTable *table, int32_t id);

static inline TokenEntry *token_table_entry(const TokenTable *table, int32_t id) {
    return (TokenEntry *)table->entries.data + id;
}

static inline TextView token_table_text(const TokenTable *table, int32_t id) {
    const TokenEntry *entry = token_table_entry(table, id);
    return (TextView){(const char *)table->texts.data + entry->offset, entry->length};
}

static inline bool token_is_special(const TokenEntry *entry) {
    return entry->type == TOKEN_CONTROL || entry->type == TOKEN_UNKNOWN;
}

#endif
