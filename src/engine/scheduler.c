/* Fills passes with the work of a session's jobs. A step is one pass that decodes and one for
 * prompts. The two round differently, so mixing them would let a neighbour change a job's tokens.
 * In a cluster several passes are under way at once, and a step ends only the oldest. */
#include "engine/scheduler.h"

#include "base/size.h"
#include "engine/admission.h"
#include "engine/session.h"

#include <string.h>

/* While others wait for their next token, a prompt gets this part of a batch, */
#define CHUNK_DIVISOR 4
/* but no less than this, since small chunks waste the kernels' time. */
#define LEAST_CHUNK 64
/* Ranks idle while a pipeline fills and drains, for one chunk in about this many. */
#define CHUNKS_PER_STAGE 16

typedef struct PassWork {
    snug_session *session;
    Span spans[PLAN_MAX_SEQUENCES];
    uint32_t span_count, tokens, room;
    MatmulPath path;
} PassWork;

static bool is_in_prompt(const snug_job *job) {
    return job->length == job->prompt_length;
}

/* Has more to evaluate than a pass that decodes should take along. */
static bool is_catching_up(const snug_job *job) {
    return is_in_prompt(job) || job->restarted;
}

static uint32_t tokens_left(const snug_job *job) {
    return job->length + job->guessed - job->sequence.length - job->in_flight;
}

static void add_span(PassWork *pass, snug_job *job, uint32_t most) {
    const uint32_t count = (uint32_t)size_min(size_min(most, tokens_left(job)), pass->room);
    if (count == 0) {
        return;
    }
    Span *span = &pass->spans[pass->span_count++];
    *span = sequence_span(&job->sequence, count, count == tokens_left(job) ? job->guessed + 1 : 0);
    span->position += job->in_flight;
    memcpy(pass->session->pass_tokens + pass->tokens, job->sequence.tokens + span->position,
           count * sizeof *job->sequence.tokens);
    job->in_flight += count;
    pass->tokens += count;
    pass->room -= count;
}

static void save_snapshot_if_due(snug_job *job) {
    if (job->snapshot_at != 0 && job->snapshot_at == job->sequence.length) {
        job_save_snapshot(job);
    }
}

static void land_pass(snug_session *session) {
    TokenBatch batch;
    const float *logits;
    snug_error cause;
    const bool ran = relay_land(&session->relay, &batch, &logits, &cause) == SNUG_OK;
    for (const Span *span = batch.spans; span < batch.spans + batch.span_count; span++) {
        snug_job *job = &session->jobs[span->sequence];
        job->in_flight -= span->count;
        if (ran) {
            sequence_advance(&job->sequence, span->count, batch.path);
            save_snapshot_if_due(job);
        } else {
            job_fail(job, &cause);
        }
        if (!job->done && (!is_in_prompt(job) || job_report_prompt(job)) && span->outputs > 0) {
            job->restarted = false;
            job_take_tokens(job, logits);
        }
        job_release_if_abandoned(job);
        logits += (size_t)span->outputs * session->plan->model->ops->vocabulary;
    }
}

static bool launch_pass(PassWork *pass) {
    snug_session *session = pass->session;
    if (pass->span_count == 0) {
        return false;
    }
    admission_make_room(session, pass->spans, pass->span_count);
    const TokenBatch batch = {session->pass_tokens, pass->spans, pass->span_count, pass->path,
                              MATMUL_FUSED};
    relay_launch(&session->relay, &batch);
    if (relay_is_full(&session->relay)) {
        land_pass(session);
    }
    return true;
}

/* LongRoPE changes the angles of every position at once, which makes the cache stale. */
static void restart_if_extended(snug_job *job) {
    if (!job->sequence.extended && sequence_is_extended(&job->sequence, job->length)) {
        job->sequence.extended = true;
        job->prompt_path_end = job->length;
        job_start_over(job);
    }
}

/* Keeps the `wanted` jobs that have waited longest, in their order. */
static void keep_longest_waiting(snug_job **ready, uint32_t count, uint32_t wanted) {
    while (count > wanted) {
        uint32_t latest = 0;
        for (uint32_t i = 1; i < count; i++) {
            latest = ready[i]->decoded_at >= ready[latest]->decoded_at ? i : latest;
        }
        memmove(&ready[latest], &ready[latest + 1], (--count - latest) * sizeof(snug_job *));
    }
}

/* `*decoding` counts the jobs that are past their prompts. */
static bool decode(snug_session *session, uint32_t *decoding) {
    const Plan *plan = session->runtime->plan;
    snug_job *ready[PLAN_MAX_SEQUENCES];
    uint32_t count = 0;
    for (snug_job *job = session->jobs; job < session->jobs + plan->request.sequences; job++) {
        if (job_is_running(job) && !job_waits_for_pages(job)) {
            restart_if_extended(job);
            ready[count] = job;
            count += !is_catching_up(job) && job->in_flight == 0;
            *decoding += !is_catching_up(job);
        }
    }
    /* Several jobs already share the reading of the weights, which is all that guessing saves. */
    if (count == 1 && *decoding == 1) {
        job_guess(ready[0]);
    }
    /* Each rank of a cluster gets a group of jobs to work on. */
    const uint32_t taken = (uint32_t)size_min(count, size_div_up(*decoding, session->relay.depth));
    keep_longest_waiting(ready, count, taken);
    PassWork pass = {.session = session, .room = plan->batch, .path = MATMUL_FUSED};
    for (uint32_t i = 0; i < taken; i++) {
        ready[i]->decoded_at = ++session->clock;
        if (!ready[i]->done) {
            add_span(&pass, ready[i], pass.room - (taken - 1 - i));
        }
    }
    return launch_pass(&pass) || taken > 0;
}

/* A job that starts over evaluates what it once decoded in the same way, to get the same bits. */
static MatmulPath next_path(const snug_job *job) {
    return job->sequence.length < job->prompt_path_end ? job->prompt_path : MATMUL_FUSED;
}

/* How much of its prompt a job can launch now. A snapshot or another path waits until all before it
 * has landed. */
static uint32_t prompt_tokens_ready(const snug_job *job) {
    const uint32_t done = job->sequence.length;
    const uint32_t stop = job->snapshot_at > done       ? job->snapshot_at
                          : job->prompt_path_end > done ? job->prompt_path_end
                                                        : job->length;
    return job_waits_for_pages(job) ? 0 : stop - done - job->in_flight;
}

/* The oldest job that has a prompt to evaluate and started after `stamp`; or NULL. */
static snug_job *next_prompt(const snug_session *session, uint64_t stamp) {
    snug_job *oldest = NULL;
    for (uint32_t i = 0; i < session->runtime->cache.sequences; i++) {
        snug_job *job = &session->jobs[i];
        if (job_is_running(job) && is_catching_up(job) && prompt_tokens_ready(job) > 0 &&
            job->stamp > stamp && (oldest == NULL || job->stamp < oldest->stamp)) {
            oldest = job;
        }
    }
    return oldest;
}

static void add_prompt(PassWork *pass, snug_job *job) {
    if (!job->prompt_begun) {
        job->prompt_begun = true;
        save_snapshot_if_due(job);
        if (!job_report_prompt(job)) {
            return;
        }
    }
    add_span(pass, job, prompt_tokens_ready(job));
}

uint32_t scheduler_chunk_tokens(const snug_session *session, uint32_t prompt_tokens,
                                bool others_wait) {
    const Plan *plan = session->runtime->plan;
    /* Where weights are streamed, a pass costs about the same whatever its size. */
    if (session->plan->info.streamed_bytes_per_token > 0) {
        return plan->batch;
    }
    uint64_t most = others_wait ? plan->batch / CHUNK_DIVISOR : plan->batch;
    if (session->relay.depth > 1) {
        const uint32_t chunks = CHUNKS_PER_STAGE * (session->relay.depth - 1);
        most = size_min(most, size_round_down(prompt_tokens / chunks, LEAST_CHUNK / 2));
    }
    return (uint32_t)size_min(plan->batch, size_max(most, LEAST_CHUNK));
}

/* The oldest prompt gets at least half of a pass. Short ones need not wait for it to end. */
static bool evaluate_prompts(snug_session *session, bool others_wait) {
    snug_job *first = next_prompt(session, 0);
    for (snug_job *job = first; job != NULL; job = next_prompt(session, job->stamp)) {
        if (!job->prompt_begun) {
            admission_catch_up(job);
        }
    }
    if (first == NULL) {
        return false;
    }
    PassWork pass = {.session = session,
                     .room = scheduler_chunk_tokens(
                         session, first->length - first->result.reused_tokens, others_wait),
                     .path = next_path(first)};
    const uint32_t kept = (uint32_t)size_min(tokens_left(first), size_div_up(pass.room, 2));
    for (snug_job *job = next_prompt(session, first->stamp); job != NULL;
         job = next_prompt(session, job->stamp)) {
        if (next_path(job) == pass.path && tokens_left(job) <= pass.room - kept) {
            add_prompt(&pass, job);
        }
    }
    add_prompt(&pass, first);
    (void)launch_pass(&pass);
    return true;
}

bool snug_session_step(snug_session *session) {
    admission_extend(session);
    uint32_t decoding = 0;
    const bool decoded = decode(session, &decoding);
    if (evaluate_prompts(session, decoding > 0) || decoded) {
        return true;
    }
    const bool under_way = session->relay.count > 0;
    if (under_way) {
        land_pass(session);
    }
    return under_way;
}
