/* Finds added tokens, which are matched whole before BPE: the leftmost, and then the longest. */
#ifndef SNUG_TOKENIZER_ADDED_TOKENS_H
#define SNUG_TOKENIZER_ADDED_TOKENS_H

#include "tokenizer/token_table.h"

typedef struct AddedToken {
    TextView text; /* the spelling: valid UTF-8, not empty, and outliving the AddedSet */
    int32_t id;
    uint8_t match;
    bool special;
} AddedToken;

/* A searchable set of added tokens. Append AddedToken records to `tokens`, then added_set_sort. */
typedef struct AddedSet {
    Buffer tokens;
    bool is_first_byte[256]; /* some token starts with this byte */
} AddedSet;

void added_set_sort(AddedSet *set);

/* The longest token that `text` starts with, or NULL. */
const AddedToken *added_set_longest(const AddedSet *set, TextView text);

typedef struct AddedMatch {
    int32_t id;        /* -1 if nothing matched; both offsets are then the end of the text */
    size_t start, end; /* byte offsets, including any white space that the token strips */
} AddedMatch;

/* Decides which occurrences of added tokens are matched as tokens. */
typedef struct AddedFilter {
    bool with_special;
    /* A byte's mark says who wrote it; higher is less trusted. Token i is not matched where any of
     * its bytes has a mark >= barred_marks[i]. NULL, or an entry of 0, bars nothing. */
    const uint8_t *barred_marks;
    const uint8_t *marks; /* a mark for each byte of the text; NULL means the highest mark */
} AddedFilter;

bool added_filter_bars(const AddedFilter *filter, const AddedToken *token, size_t at);

AddedMatch added_set_find(const AddedSet *set, TextView text, size_t from,
                          const AddedFilter *filter);

#endif
