/* A plan being carried out, with everything that generation needs allocated up front. */
#ifndef SNUG_ENGINE_SESSION_H
#define SNUG_ENGINE_SESSION_H

#include "engine/file_watch.h"
#include "engine/job.h"
#include "engine/planning.h"
#include "runtime/relay.h"

struct snug_session {
    Ledger ledger; /* its limit is what the plan gave the session, so nothing can go uncounted */
    const snug_plan *plan;
    snug_plan *second_plan; /* `planned`, if the session made it after a shortage; else NULL */
    Pool *pool;
    Runtime *runtime;
    Relay relay;
    bool leads_ranks;             /* they have loaded their parts */
    Sequence draft;               /* its `machine` is NULL without a draft model */
    FileWatch files, draft_files; /* from the first check on */

    snug_job *jobs;       /* one for each sequence */
    uint64_t clock;       /* counts their starts and ends */
    int32_t *tokens;      /* of every sequence */
    int32_t *pass_tokens; /* room for a batch */
    void *sampler_scratch;
    float *adjusted_logits;
    char *speech_memory;
    OutputBuffers speech;

    bool holds_bench;     /* the cache has a benchmark's random tokens, which no job knows of */
    uint32_t bench_depth; /* so many of them in every sequence */
    uint64_t bench_random_state; /* goes on, since repeated tokens would flatter an expert cache */
};

/* What a session takes beside its runtimes: once, and for each token of the context. */
uint64_t session_fixed_bytes(const snug_plan *plan, const PlanRequest *request);
uint64_t session_token_bytes(const PlanRequest *request);

/* SNUG_NO_FIT, with both counts, for more tokens than the context holds. */
snug_status session_check_length(const snug_session *session, const char *what, size_t tokens,
                                 snug_error *error);

#endif
