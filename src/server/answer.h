/* One answer as it is generated: a compact log that the worker appends to while the HTTP thread
 * reads it. The log grows to hold the whole answer, so the worker never waits for a slow client. */
#ifndef SNUG_SERVER_ANSWER_H
#define SNUG_SERVER_ANSWER_H

#include "base/ledger.h"
#include "base/size.h"
#include "base/text_view.h"

#define MAX_TOP_LOGPROBS 20
/* A log starts with this size, which holds about 4,000 tokens before it has to grow. */
#define FIRST_LOG_BYTES (64 * KIB)

typedef struct TokenLogprob {
    int32_t token;
    float logprob;
} TokenLogprob;

typedef struct Answer {
    uint8_t *records;
    size_t capacity;
    _Atomic size_t size; /* the bytes of `records` that the reader may see */
    size_t write_offset; /* below `size` while a restarted job replays what is already logged */
    uint32_t part_kinds; /* bit k is set once the log has text of snug_part_kind k */
    bool has_overflowed; /* a record did not fit, so the answer is incomplete */
} Answer;

/* One record of the log: a part of the answer. A token's first part carries its logprobs. */
typedef struct AnswerDelta {
    snug_part_kind kind;
    TextView text;
    uint32_t logprob_count;
    TokenLogprob logprobs[1 + MAX_TOP_LOGPROBS]; /* the sampled token, then the likeliest tokens */
} AnswerDelta;

/* Returns the bytes that logprobs add to the log for each token. */
static inline uint64_t answer_logprob_bytes(uint32_t top_logprobs) {
    return (1 + top_logprobs) * sizeof(TokenLogprob);
}

/* Takes the answer's first log from `first_logs`. */
bool answer_reserve(Answer *answer, Ledger *first_logs);
/* Returns what answer_grow would allocate, or 0 if the log has room for another pass. */
uint64_t answer_growth_bytes(const Answer *answer);
/* Enlarges the log in `ledger`, if that has room. Nobody may read the log meanwhile. */
void answer_grow(Answer *answer, Ledger *ledger);
/* Makes a finished answer give up its first log, by moving it to `ledger`, trimmed to its size.
 * Returns false if `ledger` has no room. */
bool answer_compact(Answer *answer, Ledger *ledger);
void answer_release(Answer *answer);

/* Prepares the log for a job that starts over. If a client may have read the log, the log is kept,
 * and the new job has to generate the same records again. */
void answer_restart(Answer *answer, bool may_have_been_read);
/* Returns whether a restarted job has yet to reproduce some of what was logged before. */
bool answer_is_replaying(const Answer *answer);

/* Appends a token, with logprobs unless `top_logprobs` is negative. Returns false if the log is
 * full, or if a restarted job has generated another token than the logged one. */
bool answer_add(Answer *answer, const snug_token *token, uint32_t vocabulary, int32_t top_logprobs);

/* Reads the record at `*offset` and advances the offset. Returns false at the end of the log. */
bool answer_read(const Answer *answer, size_t *offset, AnswerDelta *delta);

#endif
