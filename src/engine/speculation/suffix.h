/* Suffix matching: finds where the end of a text has occurred before, so that what followed there
 * can be guessed. It also keeps a session's recent answers to look in. */
#ifndef SNUG_ENGINE_SPECULATION_SUFFIX_H
#define SNUG_ENGINE_SPECULATION_SUFFIX_H

#include <stdbool.h>
#include <stdint.h>

/* A longer match is no better evidence than one of this many tokens. */
#define SUFFIX_MOST_MATCH 32
#define HISTORY_TOKENS 32768
#define HISTORY_ANSWERS 128

typedef struct Tokens {
    const int32_t *ids;
    uint32_t count;
} Tokens;

typedef struct SuffixMatch {
    uint32_t length; /* 0 if nothing matches */
    Tokens following;
} SuffixMatch;

/* Replaces `*best`, and returns true, if `source` has a longer match for the end of `text`. Of
 * equal matches it takes the last. `source` may be `text`. */
bool suffix_find(Tokens text, Tokens source, SuffixMatch *best);

/* As suffix_find, in a text that the last `answered` tokens of `text` were expected to equal. Its
 * start matches the start of the answer. */
bool suffix_find_in_prediction(Tokens text, uint32_t answered, Tokens prediction,
                               SuffixMatch *best);

/* Earlier answers, the oldest first. All zeros is empty. */
typedef struct AnswerHistory {
    struct {
        uint64_t scope;
        uint32_t count;
    } answers[HISTORY_ANSWERS];
    uint32_t answer_count, token_count;
    int32_t tokens[HISTORY_TOKENS];
} AnswerHistory;

/* Keeps the last `answered` tokens of `text`, and the end of the prompt before them. */
void history_add(AnswerHistory *history, uint64_t scope, Tokens text, uint32_t answered);
/* As suffix_find, in the answers of one scope. */
bool history_find(const AnswerHistory *history, uint64_t scope, Tokens text, SuffixMatch *best);

#endif
