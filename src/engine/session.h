/* A plan being carried out, with everything that generation needs allocated up front. */
#ifndef SNUG_ENGINE_SESSION_H
#define SNUG_ENGINE_SESSION_H

#include "engine/planning.h"
#include "engine/sequence.h"

/* The text, and what the model and a draft model have seen of it. */
#define SESSION_BYTES_PER_TOKEN (3 * sizeof(int32_t))

struct snug_session {
    ledger book; /* its limit is what the plan gave the session, so nothing can go uncounted */
    const snug_plan *planned;
    snug_plan *second_plan; /* `planned`, if the session made it after a shortage; else NULL */
    pool *workers;
    sequence target;
    sequence draft; /* its `machine` is NULL without a draft model */
    int32_t *text;  /* the prompt, then the new tokens; room for the context and one more */
    void *sampler_scratch;
    char *piece_scratch, *stop_scratch;
    uint32_t bench_depth; /* random tokens that every sequence still holds from a benchmark */
};

/* What a session takes beside its runtimes and its bytes for each token. */
uint64_t session_fixed_bytes(const snug_model *model);

/* SNUG_NO_FIT, with both counts, for more tokens than the context holds. */
snug_status session_check_length(const snug_session *session, const char *what, size_t tokens,
                                 snug_error *error);

#endif
