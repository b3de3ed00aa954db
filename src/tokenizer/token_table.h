/* A vocabulary's tokens and merges, packed tightly and hashed. */
#ifndef SNUG_TOKENIZER_TOKEN_TABLE_H
#define SNUG_TOKENIZER_TOKEN_TABLE_H

#include "base/buffer.h"
#include "base/utf8.h"

/* The limit on tokens, and on merges. The largest real vocabularies have about 260,000 tokens. */
#define TOKEN_MAX_COUNT 2000000
#define TOKEN_MAX_BYTES 4096

/* The kinds of token, numbered as in GGUF's token_type array and in SentencePiece's model file. */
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
    MATCH_NORMALIZED = 2, /* after normalising, with the token's spelling normalised too */
    MATCH_VERBATIM = 4,   /* after normalising, with the token's spelling unchanged */
    MATCH_STRIP_LEFT = 8, /* the token absorbs the white space before it */
    MATCH_STRIP_RIGHT = 16,
    MATCH_SINGLE_WORD = 32
};

typedef struct TokenEntry {
    uint32_t offset;
    uint16_t length;
    uint8_t type;
    uint8_t match; /* MATCH_ flags; 0 unless this is an added token */
} TokenEntry;

typedef struct HashIndex {
    uint32_t *slots;
    uint32_t mask;
} HashIndex;

typedef struct TokenTable {
    Buffer texts, entries, merges;
    Buffer scores; /* a float for each token; tokens past the end score 0 */
    HashIndex by_text, by_pair;
    uint32_t count, longest;
    uint32_t indexed; /* the number of insertions into `by_text` */
    uint64_t seed;
} TokenTable;

typedef struct TokenMerge {
    int32_t left, right, merged;
} TokenMerge;

void token_table_init(TokenTable *table, Ledger *ledger);
void token_table_release(TokenTable *table);

/* Ids may come in any order. Lookups work only after token_table_index, so call that once most
 * tokens are set. If two tokens have the same spelling, lookups find the later id. */
snug_status token_table_set(TokenTable *table, int64_t id, TextView text, TokenType type,
                            snug_error *error);
snug_status token_table_index(TokenTable *table, snug_error *error);
/* Scores must be added in the order of ids. */
snug_status token_table_add_score(TokenTable *table, double score, snug_error *error);
/* Add merges best first. A merge is skipped if either half or their join is not a token. */
snug_status token_table_add_merge(TokenTable *table, TextView left, TextView right,
                                  snug_error *error);
/* Splits a merge written as "left right". `*right` is empty if the line has no space. */
void token_merge_parse(TextView line, TextView *left, TextView *right);
/* Indexes the merges, and frees spare capacity. */
snug_status token_table_finish(TokenTable *table, snug_error *error);

/* The first returns a token's id, and the second a merge's rank. Both return -1 if not found. */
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
