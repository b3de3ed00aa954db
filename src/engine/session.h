/* A session carries out a plan: it has a tenant for each model of the plan, and the buffers that
 * generation needs, all allocated up front. */
#ifndef SNUG_ENGINE_SESSION_H
#define SNUG_ENGINE_SESSION_H

#include "engine/engine.h"
#include "engine/generation/job.h"
#include "engine/planning.h"

enum { TENANT_TARGET, TENANT_DRAFT, MAX_TENANTS };

struct snug_session {
    const snug_plan *plan;
    snug_plan *second_plan; /* owns `plan` if a device ran out of memory and it was remade */
    snug_engine *engine;
    Lease lease; /* pays for `buffers`, and for the memory that the caller declared */
    Tenant tenants[MAX_TENANTS];
    uint32_t tenant_count;
    uint64_t loan_bytes; /* charged to the engine for snug_session_borrow */
    bool reload_failed;
    bool is_stepping; /* inside snug_session_step, whose callbacks may end jobs */

    PromptCache prompt_cache;
    bool has_prompt_cache;

    JobBuffers buffers;
    Speculator *speculator; /* NULL if the plan makes no guesses */
    double paused_at;       /* when a job was last paused for lack of memory */
    uint64_t clock;         /* orders the starts of jobs and their decode steps */

    /* The KV cache holds a benchmark's random tokens, which the prefix cache knows nothing of. */
    bool holds_bench;
    uint32_t bench_depth;        /* how many of those tokens every sequence has */
    uint64_t bench_random_state; /* never reset: repeated tokens would flatter an expert cache */
};

#define EACH_JOB(session, job)                                                                     \
    for (snug_job * (job) = (session)->buffers.jobs;                                               \
         (job) < (session)->buffers.jobs + (session)->plan->info.sequences; (job)++)

static inline uint32_t session_paused_jobs(const snug_session *session) {
    uint32_t count = 0;
    EACH_JOB(session, job) {
        count += job_is_running(job) && job->is_paused;
    }
    return count;
}

static inline void session_resume_jobs(snug_session *session) {
    EACH_JOB(session, job) {
        job->is_paused = false;
    }
}

/* The target model's runtime, or NULL while it is unloaded. */
static inline Runtime *session_runtime(const snug_session *session) {
    return session->tenants[TENANT_TARGET].runtime;
}

static inline Devices *session_devices(const snug_session *session) {
    return session_runtime(session) != NULL ? session_runtime(session)->devices : NULL;
}

static inline PrefixCache *session_prefixes(snug_session *session) {
    return &session->tenants[TENANT_TARGET].prefixes;
}

/* Whether a pass reads weights from the disk, here or on another rank. */
static inline bool session_streams_weights(const snug_session *session) {
    return (session->plan->ranks > 1
                ? session->plan->info.streamed_bytes_per_token
                : session_runtime(session)->plan->streamed_bytes_per_token) > 0;
}

/* Loads this process's part of a plan. */
snug_status session_create(const snug_plan *plan, const snug_progress *progress,
                           snug_session **session, snug_error *error);
/* Accepts NULL. */
void session_free(snug_session *session);

/* Call session_begin_use before running passes, and session_end_use after. In a shared engine,
 * beginning reloads what other models have evicted, and reports that to `progress`. */
snug_status session_begin_use(snug_session *session, const snug_progress *progress,
                              snug_error *error);
void session_end_use(snug_session *session);

/* Fails while the session has jobs. */
snug_status session_check_idle(const snug_session *session, snug_error *error);
/* Empties the KV cache of a session that is in use and has no jobs. */
void session_clear_cache(snug_session *session);

/* Fails with SNUG_NO_FIT for more tokens than the context holds. `what` names the text. */
snug_status session_check_length(const snug_session *session, const char *what, size_t tokens,
                                 snug_error *error);

#endif
