/* Finds added tokens in text: the leftmost, and of those the longest. */
#ifndef SNUG_TOKENIZER_ADDED_TOKENS_H
#define SNUG_TOKENIZER_ADDED_TOKENS_H

#include "tokenizer/token_table.h"

typedef struct added_token {
    text_view text; /* not empty, and valid UTF-8; it outlives the set */
    int32_t id;
    uint8_t match;
    bool special;
} added_token;

/* Append added_token records to `tokens`, then sort them. */
typedef struct added_set {
    buffer tokens;
    bool starts_one[256];
} added_set;

void added_set_sort(added_set *set);

/* The longest token that `text` starts with, or NULL. */
const added_token *added_set_longest(const added_set *set, text_view text);

typedef struct added_match {
    int32_t id;        /* -1 if there is none; both offsets are then the end of the text */
    size_t start, end; /* with the white space that the token swallows */
} added_match;

/* Which spellings count as their tokens. */
typedef struct added_filter {
    bool with_special;
    /* For each id, the least mark that a byte of its spelling may not have, or 0. May be NULL. */
    const uint8_t *barred_marks;
    const uint8_t *marks; /* one for each byte of the text; NULL stands for the highest */
} added_filter;

bool added_filter_bars(const added_filter *filter, const added_token *token, size_t at);

added_match added_set_find(const added_set *set, text_view text, size_t from,
                           const added_filter *filter);

#endif
