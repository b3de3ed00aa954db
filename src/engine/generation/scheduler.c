/* Continuous batching with chunked prefill. A step decodes a token for all jobs that are past their
 * prompts, and prefills a chunk of the others, in one pass where it can. In a cluster several
 * passes are in flight at once, and a step completes only the oldest. */
#include "engine/generation/scheduler.h"

#include "engine/generation/admission.h"
#include "engine/generation/trouble.h"

#include <string.h>

/* While other jobs decode, a prefill chunk is the batch divided by this. */
#define CHUNK_DIVISOR 4
/* Chunks of fewer tokens would waste the kernels' time. */
#define LEAST_CHUNK 64
/* Prompts that share a pass get at least this many of its tokens each. */
#define LEAST_SHARE 8
/* Ranks idle while a pipeline fills and drains. A prompt is cut into this many chunks for each rank
 * beyond the first, which keeps the idle time to about 1/16 of the prefill. */
#define CHUNKS_PER_STAGE 16

/* A pass that is being filled. */
typedef struct BatchBuilder {
    snug_session *session;
    Span spans[PLAN_MAX_SEQUENCES + MOST_GUESSES];
    uint32_t span_count;
    uint32_t tokens, room; /* how many tokens it has, and how many more it can take */
} BatchBuilder;

static BatchBuilder empty_batch(snug_session *session) {
    return (BatchBuilder){.session = session, .room = session->plan->plan->batch};
}

static bool has_no_new_tokens(const snug_job *job) {
    return job->length == job->prompt_length;
}

static bool needs_prefill(const snug_job *job) {
    return has_no_new_tokens(job) || job->recomputing;
}

static uint32_t unsubmitted_tokens(const snug_job *job) {
    return job->length - job->sequence->length - job->in_flight;
}

/* Adds up to `most` of a job's pending tokens, and asks for logits only if that is all of them. */
static void add_span(BatchBuilder *batch, snug_job *job, uint32_t most) {
    const uint32_t left = unsubmitted_tokens(job);
    const uint32_t count = (uint32_t)size_min(size_min(most, left), batch->room);
    if (count == 0) {
        return;
    }
    Span *span = &batch->spans[batch->span_count++];
    *span = sequence_span(job->sequence, count, count == left);
    span->position += job->in_flight;
    memcpy(batch->session->buffers.batch_tokens + batch->tokens,
           job->sequence->tokens + span->position, count * sizeof *job->sequence->tokens);
    const uint32_t guesses = job->draft.guesses;
    if (guesses > 0) {
        batch->span_count +=
            speculator_add_spans(batch->session->speculator, job, span,
                                 batch->session->buffers.batch_tokens + batch->tokens + count);
    }
    job->in_flight +=
        span_take_branches(&(const Span *){span}, batch->spans + batch->span_count).count;
    batch->tokens += count + guesses;
    batch->room -= count + guesses;
}

/* Samples from the job's rows of logits, for as long as its tokens were guessed. */
static void sample_tokens(snug_job *job, const float *logits) {
    uint64_t row = 0;
    do {
        const int32_t id = job_sample(job, logits + row * job->sampler.vocabulary);
        row = id >= 0 && job->draft.has_root ? speculator_accept(job->session->speculator, job, id)
                                             : 0;
    } while (row > 0 && !job->done);
}

static void complete_pass(snug_session *session) {
    Runtime *runtime = session_runtime(session);
    TokenBatch batch;
    const float *logits;
    snug_error cause;
    const bool is_clean = runtime_complete(runtime, &batch, &logits, &cause) == SNUG_OK;
    const bool is_troubled = !is_clean && runtime->fault.status == SNUG_OK;
    /* Callbacks and the prompt cache use the KV cache below, and may change its `trouble`. */
    const CacheTrouble trouble = runtime->cache.store.trouble;
    if (session->speculator != NULL) {
        speculator_end_pass(session->speculator, &batch);
    }
    for (const Span *next = batch.spans; next < batch.spans + batch.span_count;) {
        const Span span = span_take_branches(&next, batch.spans + batch.span_count);
        snug_job *job = &session->buffers.jobs[span.sequence];
        const uint32_t text_length = job->length;
        job->in_flight -= span.count;
        const bool ran = is_clean || (is_troubled && runtime->ran_last_pass &&
                                      !kv_cache_has_lost_page(&runtime->cache, span.sequence));
        if (ran) {
            job->sequence->length += span.count;
            job_snapshot_if_due(job);
            job->short_since = 0;
        } else if (!is_troubled) {
            job_fail(job, &cause);
        }
        if (!job->done && (!has_no_new_tokens(job) || job_report_prefill(job)) && ran &&
            span.outputs > 0) {
            job->recomputing = false;
            sample_tokens(job, logits);
        }
        if (job->draft.has_root) {
            speculator_settle(session->speculator, job, text_length);
        }
        if (ran) {
            prompt_saver_update(&job->saver, job->sequence);
        }
        logits += (size_t)span.outputs * session->plan->model->graph->vocabulary;
    }
    if (is_troubled) {
        trouble_handle(session, trouble, &cause);
    }
}

/* Submits a pass unless it is empty, and completes the oldest if the pipeline is full. */
static void submit_pass(BatchBuilder *batch) {
    snug_session *session = batch->session;
    Runtime *runtime = session_runtime(session);
    if (batch->span_count == 0) {
        return;
    }
    admission_make_room(session, batch->spans, batch->span_count);
    const CopyUse copy =
        session->speculator != NULL ? speculator_begin_pass(session->speculator) : COPY_UNUSED;
    runtime_submit(runtime, &(TokenBatch){.tokens = session->buffers.batch_tokens,
                                          .spans = batch->spans,
                                          .span_count = batch->span_count,
                                          .copy = copy});
    if (runtime->in_flight == runtime_depth(runtime)) {
        complete_pass(session);
    }
}

/* ---- Decode ---- */

/* Past a certain length LongRoPE changes the angles of every position, so the KV cache is stale. */
static void recompute_if_extended(snug_job *job) {
    if (!job->sequence->extended &&
        length_is_extended(job->session->plan->model->graph, job->length)) {
        job->sequence->extended = true;
        job_recompute(job);
    }
}

/* Shortens a list of jobs to the `wanted` that have waited longest, and keeps their order. */
static void keep_longest_waiting(snug_job **jobs, uint32_t count, uint32_t wanted) {
    while (count > wanted) {
        uint32_t latest = 0;
        for (uint32_t i = 1; i < count; i++) {
            latest = jobs[i]->decoded_at >= jobs[latest]->decoded_at ? i : latest;
        }
        memmove(&jobs[latest], &jobs[latest + 1], (--count - latest) * sizeof(snug_job *));
    }
}

/* Returns whether any job had a token to decode. Adds the jobs past their prefill to `*decoding`.
 */
static bool add_decodes(BatchBuilder *batch, uint32_t *decoding) {
    snug_session *session = batch->session;
    snug_job *ready[PLAN_MAX_SEQUENCES];
    uint32_t count = 0, running = 0;
    EACH_JOB(session, job) {
        if (job_can_step(job)) {
            running++;
            recompute_if_extended(job);
            ready[count] = job;
            count += !needs_prefill(job) && job->in_flight == 0;
            *decoding += !needs_prefill(job);
        }
    }
    /* In a cluster the jobs are split into a group for each rank, so that all ranks have work. */
    const uint32_t taken =
        (uint32_t)size_min(count, size_div_up(*decoding, runtime_depth(session_runtime(session))));
    keep_longest_waiting(ready, count, taken);
    /* Guesses use arithmetic that is idle, and a prompt or a cluster's other passes leave none. */
    if (session->speculator != NULL && taken > 0 && taken == running &&
        session_runtime(session)->in_flight == 0) {
        speculator_draft(session->speculator, ready, taken);
    }
    for (uint32_t i = 0; i < taken; i++) {
        ready[i]->decoded_at = ++session->clock;
        if (job_can_step(ready[i]) && !needs_prefill(ready[i])) {
            add_span(batch, ready[i], batch->room - (taken - 1 - i));
        }
    }
    return taken > 0;
}

/* ---- Prefill ---- */

/* How many tokens a job can prefill now. It stops to keep its state. */
static uint32_t prefill_tokens_ready(const snug_job *job) {
    const uint32_t done = job->sequence->length;
    const uint32_t stop = job->snapshot_at > done ? job->snapshot_at : job->length;
    const uint32_t save_at = prompt_saver_next_stop(&job->saver, job->sequence);
    return (uint32_t)size_min(stop, save_at) - done - job->in_flight;
}

/* The oldest job that can prefill, or NULL. If `after` is given, only younger jobs count. */
static snug_job *next_prefill(const snug_session *session, const snug_job *after) {
    snug_job *oldest = NULL;
    EACH_JOB(session, job) {
        if (job_can_step(job) && needs_prefill(job) && prefill_tokens_ready(job) > 0 &&
            (after == NULL || job->started_at > after->started_at) &&
            (oldest == NULL || job->started_at < oldest->started_at)) {
            oldest = job;
        }
    }
    return oldest;
}

static void add_prefill(BatchBuilder *batch, snug_job *job, uint64_t most) {
    if (job->done) {
        return; /* an earlier job's callback has ended it */
    }
    if (!job->prefill_begun) {
        job->prefill_begun = true;
        job_snapshot_if_due(job);
        prompt_saver_update(&job->saver, job->sequence);
        if (!job_report_prefill(job)) {
            return;
        }
    }
    add_span(batch, job, (uint32_t)size_min(prefill_tokens_ready(job), most));
}

uint32_t scheduler_chunk_tokens(const snug_session *session, uint32_t prompt_tokens,
                                bool others_decode) {
    const uint32_t batch = session->plan->plan->batch;
    /* Where weights are streamed, a pass costs about the same whatever its size. */
    if (session_streams_weights(session)) {
        return batch;
    }
    uint64_t most = others_decode ? batch / CHUNK_DIVISOR : batch;
    const uint32_t depth = runtime_depth(session_runtime(session));
    if (depth > 1) {
        const uint32_t chunks = CHUNKS_PER_STAGE * (depth - 1);
        most = size_min(most, size_round_down(prompt_tokens / chunks, LEAST_CHUNK / 2));
    }
    return (uint32_t)size_min(batch, size_max(most, LEAST_CHUNK));
}

/* Lists the jobs that can prefill, the oldest first. One that has not begun waits while an older
 * one is evaluating a prefix that they share. */
static uint32_t list_prefills(const snug_session *session, snug_job **jobs) {
    uint32_t count = 0;
    for (snug_job *job = NULL; (job = next_prefill(session, job)) != NULL;) {
        bool waits = false;
        if (!job->prefill_begun) {
            admission_refresh_prefix(job);
            for (uint32_t i = 0; i < count && !waits; i++) {
                waits = admission_gains_from(job, jobs[i]);
            }
        }
        jobs[count] = job;
        count += !waits;
    }
    return count;
}

/* Adds a chunk of the prompts, and returns whether any job had tokens to prefill. Younger prompts
 * that fit whole into half of the chunk go first, and all others share the rest evenly. */
static bool add_prefills(BatchBuilder *batch, bool others_decode) {
    snug_job *jobs[PLAN_MAX_SEQUENCES];
    const uint32_t count = list_prefills(batch->session, jobs);
    if (count == 0) {
        return false;
    }
    const uint32_t uncached = jobs[0]->length - jobs[0]->result.reused_tokens;
    batch->room = (uint32_t)size_min(
        batch->room, scheduler_chunk_tokens(batch->session, uncached, others_decode));
    const uint64_t kept = size_min(unsubmitted_tokens(jobs[0]), size_div_up(batch->room, 2));
    uint64_t sharing = 1;
    for (uint32_t i = 1; i < count; i++) {
        if (unsubmitted_tokens(jobs[i]) <= batch->room - kept) {
            add_prefill(batch, jobs[i], batch->room);
        } else {
            jobs[sharing++] = jobs[i];
        }
    }
    /* An oldest prompt that is nearly done is not cut short by a share. */
    const uint64_t least = unsubmitted_tokens(jobs[0]) == kept ? kept : 0;
    sharing = size_min(sharing, size_max(batch->room / LEAST_SHARE, 1));
    for (uint32_t i = 0; i < sharing; i++) {
        add_prefill(batch, jobs[i],
                    size_max(size_div_up(batch->room, sharing - i), i == 0 ? least : 0));
    }
    return true;
}

/* ---- A step ---- */

/* Whether prompts may join a pass of decoding jobs, which saves a read of the weights. A cluster
 * needs separate passes to keep its ranks busy, and a device rounds by the shape of the pass. */
static bool has_room_for_prompts(const BatchBuilder *batch) {
    const snug_session *session = batch->session;
    return batch->room >= batch->tokens && runtime_depth(session_runtime(session)) == 1 &&
           !plan_uses_devices(session->plan->plan);
}

bool snug_session_step(snug_session *session) {
    if (session->tenants[TENANT_TARGET].users == 0) {
        return false; /* without jobs, the session may be unloaded */
    }
    session->is_stepping = true;
    admission_grant_pages(session);
    trouble_resume_if_due(session);
    uint32_t decoding = 0;
    BatchBuilder batch = empty_batch(session);
    const bool decoded = add_decodes(&batch, &decoding);
    if (!has_room_for_prompts(&batch)) {
        submit_pass(&batch);
        batch = empty_batch(session);
    }
    bool worked = add_prefills(&batch, decoding > 0) || decoded;
    submit_pass(&batch);
    if (!worked && session_runtime(session)->in_flight > 0) {
        complete_pass(session);
        worked = true;
    }
    session->is_stepping = false;
    EACH_JOB(session, job) {
        if (job->sequence != NULL && job->abandoned && job->in_flight == 0) {
            admission_release(job);
        }
    }
    return worked;
}
