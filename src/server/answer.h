/* An answer as it is generated: a compact log that the worker appends to while the HTTP thread
 * reads it. It has room for the whole answer, so the worker never waits for a reader. */
#ifndef SNUG_SERVER_ANSWER_H
#define SNUG_SERVER_ANSWER_H

#include "base/ledger.h"

#define MAX_ALTERNATIVES 20

typedef struct Score {
    int32_t token;
    float log_probability;
} Score;

typedef struct Answer {
    uint8_t *records;
    size_t capacity;
    _Atomic size_t size;
    size_t end; /* of what this run has said; less than `size` while it repeats an earlier one */
    uint32_t kinds; /* a bit for each snug_part_kind that it has text of */
} Answer;

/* One part of the answer. A token's first part also has its scores, if those were asked for. */
typedef struct Piece {
    snug_part part;
    uint32_t score_count;
    Score scores[1 + MAX_ALTERNATIVES]; /* the chosen token's, then the likeliest ones' */
} Piece;

/* What scores add to the log for each token. */
uint64_t answer_score_bytes(uint32_t alternatives);

bool answer_reserve(Answer *answer, Ledger *ledger, uint64_t bytes);
/* Once the worker is done: moves the log to `ledger`, at its real size, if that has room. */
bool answer_settle(Answer *answer, Ledger *ledger);
void answer_release(Answer *answer);

/* For another run of the same request. If the log may have been read, that has to repeat it. */
void answer_restart(Answer *answer, bool may_have_been_read);
/* Once a run is over: whether it failed to repeat the earlier one. */
bool answer_has_diverged(const Answer *answer);

/* Appends a token, with scores unless `alternatives` is negative. False if the log is full, or the
 * token is not the one to repeat. */
bool answer_add(Answer *answer, const snug_token *token, uint32_t vocabulary, int32_t alternatives);

/* Reads the piece at `*offset` and moves past it. False if there is none yet. */
bool answer_read(const Answer *answer, size_t *offset, Piece *found);

#endif
