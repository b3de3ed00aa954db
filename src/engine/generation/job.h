/* A job is one generation: a prompt to prefill, then tokens to decode. This file has what a job
 * does by itself, such as sampling. admission.c starts jobs, and scheduler.c batches them. */
#ifndef SNUG_ENGINE_GENERATION_JOB_H
#define SNUG_ENGINE_GENERATION_JOB_H

#include "engine/generation/output.h"
#include "engine/generation/prefill.h"
#include "engine/speculation/speculator.h"
#include "kv/prompt_pages.h"
#include "sampling/sampler.h"

struct snug_job {
    snug_session *session;
    Sequence *sequence; /* holds the prompt and then the new tokens; NULL if the job is unused */
    uint64_t started_at, decoded_at; /* the session's clock at admission and at the last decode */
    bool done;
    bool abandoned; /* the caller has ended the job, but a pass with its tokens is in flight */

    snug_generate_options options;
    uint32_t prompt_length;
    uint32_t length; /* the number of prompt tokens plus generated tokens */
    /* How many leading tokens other prompts are likely to share, such as a system prompt. */
    uint32_t opening_length;
    uint32_t found_length;   /* the tokens that the prefix cache had when the job was admitted */
    uint32_t reserved_pages; /* KV cache pages that the job may fill */
    uint32_t snapshot_at;    /* the position of the next snapshot to take, or 0 */
    bool prefill_begun;
    bool is_paused;     /* it waits for memory, and its pages may go to the disk meanwhile */
    bool has_lost_page; /* the disk has failed it once already */
    bool recomputing;   /* the job lost its KV cache, and its tokens are being evaluated again */
    uint32_t in_flight; /* tokens in passes that were submitted and have not completed */

    PromptSaver saver;
    Sampler sampler;
    JobDraft draft;
    OutputStream output;

    double short_since; /* when it began to wait for memory with no job left to pause; or 0 */
    double start_time, first_token_time;
    uint64_t read_bytes_at_start;
    snug_result result;
    snug_error failure;
};

/* A session's memory for generating. Jobs sample one at a time, so they share most of it. */
typedef struct JobBuffers {
    snug_job *jobs; /* job `i` runs on sequence `i` */
    int32_t *batch_tokens;
    void *sampler_scratch;
    float *adjusted_logits; /* a row of logits after biases, penalties and masks */
    OutputBuffers output;
} JobBuffers;

uint64_t job_buffers_bytes(const snug_model *model, const PlanRequest *request);
/* Makes all the buffers in one allocation. Free it by passing `buffers->jobs` to ledger_free. */
snug_status job_buffers_init(JobBuffers *buffers, Ledger *ledger, const snug_model *model,
                             const Plan *plan, snug_error *error);

static inline bool job_is_running(const snug_job *job) {
    return job->sequence != NULL && !job->done;
}

/* Whether a job's next token needs a page that it has not been granted. */
static inline bool job_waits_for_pages(const snug_job *job) {
    return job_is_running(job) && cache_pages_for(job->length) > job->reserved_pages;
}

static inline bool job_can_step(const snug_job *job) {
    return job_is_running(job) && !job->is_paused && !job_waits_for_pages(job);
}

/* Chooses where to take snapshots and what to save, for the uncached part of a job's prompt. */
void job_begin_prefill(snug_job *job);
/* Empties a job's sequence. Its tokens are then evaluated again, as if none had been cached. */
void job_recompute(snug_job *job);
/* Takes the snapshot at `snapshot_at`, if the sequence has just come that far. */
void job_snapshot_if_due(snug_job *job);
/* Tells the caller how far the prefill is. Returns false if the caller cancelled the job. */
bool job_report_prefill(snug_job *job);

/* Applies the job's biases, penalties and schema to the logits that follow its first `length`
 * tokens, of which those after its own text are guesses. A drafter's rows may have another `width`
 * than the model's. The result is `logits`, or is valid until the next call. */
const float *job_adjust_logits(const snug_job *job, const float *logits, uint32_t width,
                               uint32_t length);
/* Samples and emits the job's next token, and returns it. Returns -1 if the job ends without one.
 */
int32_t job_sample(snug_job *job, const float *logits);

/* Marks a job as done for `reason`. A job that is already done keeps its earlier reason. */
void job_finish(snug_job *job, snug_finish reason);
void job_fail(snug_job *job, const snug_error *cause);

#endif
