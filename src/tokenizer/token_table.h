/* A vocabulary's tokens and merges, packed tightly and hashed. */
#ifndef SNUG_TOKENIZER_TOKEN_TABLE_H
#define SNUG_TOKENIZER_TOKEN_TABLE_H

#include "base/buffer.h"
#include "base/utf8.h"

/* For tokens and for merges. The largest real vocabularies have a quarter of a million tokens. */
#define TOKEN_MAX_COUNT 2000000
#define TOKEN_MAX_BYTES 4096

/* GGUF and SentencePiece number them like this. */
typedef enum token_type {
    TOKEN_ABSENT,
    TOKEN_NORMAL,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER_DEFINED,
    TOKEN_UNUSED,
    TOKEN_BYTE
} token_type;

/* How an added token, which is found in text as a whole, is matched. */
enum {
    MATCH_RAW = 1,        /* before the text is normalised */
    MATCH_NORMALIZED = 2, /* afterwards, and normalised itself */
    MATCH_VERBATIM = 4,   /* afterwards, as it is spelled */
    MATCH_STRIP_LEFT = 8, /* swallows the white space before it */
    MATCH_STRIP_RIGHT = 16,
    MATCH_SINGLE_WORD = 32
};

typedef struct token_entry {
    uint32_t offset;
    uint16_t length;
    uint8_t type;
    uint8_t match; /* 0 unless the token is an added one */
} token_entry;

typedef struct hash_index {
    uint32_t *slots;
    uint32_t mask;
} hash_index;

typedef struct token_table {
    buffer texts, entries, merges;
    buffer scores; /* floats; tokens past its end score 0 */
    hash_index by_text, by_pair;
    uint32_t count, longest;
    uint32_t indexed; /* insertions into `by_text` */
    uint64_t seed;
} token_table;

typedef struct token_merge {
    int32_t left, right, merged;
} token_merge;

void token_table_init(token_table *table, ledger *book);
void token_table_release(token_table *table);

/* Ids may come in any order. Tokens are found only after token_table_index, which is called once
 * after the bulk of them. Of two equal spellings, the later id is found. */
snug_status token_table_set(token_table *table, int64_t id, text_view text, token_type type,
                            snug_error *error);
snug_status token_table_index(token_table *table, snug_error *error);
/* Scores come in the order of ids. */
snug_status token_table_add_score(token_table *table, double score, snug_error *error);
/* Merges come best first. `*known` is false, and nothing is added, if a token is missing. */
snug_status token_table_add_merge(token_table *table, text_view left, text_view right, bool *known,
                                  snug_error *error);
/* Splits "left right". The right half is empty if there is no space. */
void token_merge_parse(text_view line, text_view *left, text_view *right);
/* Indexes the merges, and gives back spare room. */
snug_status token_table_finish(token_table *table, snug_error *error);

/* Both give -1 if there is none. */
int32_t token_table_find(const token_table *table, text_view text);
int32_t token_table_find_merge(const token_table *table, int32_t left, int32_t right);

uint32_t token_table_merge_count(const token_table *table);
token_merge token_table_merge(const token_table *table, uint32_t rank);
float token_table_score(const token_table *table, int32_t id);

static inline token_entry *token_table_entry(const token_table *table, int32_t id) {
    return (token_entry *)table->entries.data + id;
}

static inline text_view token_table_text(const token_table *table, int32_t id) {
    const token_entry *entry = token_table_entry(table, id);
    return (text_view){(const char *)table->texts.data + entry->offset, entry->length};
}

static inline bool token_is_special(const token_entry *entry) {
    return entry->type == TOKEN_CONTROL || entry->type == TOKEN_UNKNOWN;
}

#endif
