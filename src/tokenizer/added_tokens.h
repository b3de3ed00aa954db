/* Finds added tokens in text: the leftmost, and of those the longest. */
#ifndef SNUG_TOKENIZER_ADDED_TOKENS_H
#define SNUG_TOKENIZER_ADDED_TOKENS_H

#include "tokenizer/token_table.h"

typedef struct AddedToken {
    TextView text; /* not empty, and valid UTF-8; it outlives the set */
    int32_t id;
    uint8_t match;
    bool special;
} AddedToken;

/* Append added_token records to `tokens`, then sort them. */
typedef struct AddedSet {
    Buffer tokens;
    bool starts_one[256];
} AddedSet;

void added_set_sort(AddedSet *set);

/* The longest token that `text` starts with, or NULL. */
const AddedToken *added_set_longest(const AddedSet *set, TextView text);

typedef struct AddedMatch {
    int32_t id;        /* -1 if there is none; both offsets are then the end of the text */
    size_t start, end; /* with the white space that the token swallows */
} AddedMatch;

/* Which spellings count as their tokens. */
typedef struct AddedFilter {
    bool with_special;
    /* For each id, the least mark that a byte of its spelling may not have, or 0. May be NULL. */
    const uint8_t *barred_marks;
    const uint8_t *marks; /* one for each byte of the text; NULL stands for the highest */
} AddedFilter;

bool added_filter_bars(const AddedFilter *filter, const AddedToken *token, size_t at);

AddedMatch added_set_find(const AddedSet *set, TextView text, size_t from,
                          const AddedFilter *filter);

#endif
