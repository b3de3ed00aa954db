/* One generation in a session: its sequence, how far it has come, and what picks its tokens. */
#ifndef SNUG_ENGINE_JOB_H
#define SNUG_ENGINE_JOB_H

#include "engine/drafter.h"
#include "engine/speaker.h"
#include "sampling/sampler.h"

/* There is one for each of the plan's sequences. An idle one's sequence is kept for reuse. */
struct snug_job {
    snug_session *session;
    Sequence sequence;   /* its tokens are the prompt, then the new ones */
    uint64_t stamp;      /* of its start while it is busy, else of its end */
    uint64_t decoded_at; /* likewise, of its last pass that decoded */
    bool busy, done;

    snug_generate_options options;
    uint32_t prompt_length, length; /* of the tokens */
    uint32_t stable_length;         /* of the prompt's start, which the next turn should repeat */
    uint32_t opening_length;        /* of that, which prompts that branch off should repeat */
    uint32_t reserved_pages;
    uint32_t snapshot_at; /* where in the prompt to save a snapshot, or 0 */
    MatmulPath prompt_path;
    uint32_t prompt_path_end; /* tokens from here on take the path of decoding */
    bool prompt_begun;
    bool restarted;     /* its tokens so far are being evaluated again, like a prompt */
    uint32_t in_flight; /* tokens past the evaluated ones, in passes that have not landed */
    bool abandoned;     /* its caller has ended it, and it stays busy only until those land */
    uint32_t guessed;   /* tokens past `length` that the coming pass checks */

    Sampler sampler;
    Drafter drafter;
    OutputStream output;

    double started, first_token;
    uint64_t read_bytes_before;
    snug_result result;
    snug_error failure;
};

static inline bool job_is_running(const snug_job *job) {
    return job->busy && !job->done;
}

/* Its next token needs a page that it has not been granted. */
static inline bool job_waits_for_pages(const snug_job *job) {
    return job_is_running(job) && (uint64_t)job->reserved_pages * CACHE_PAGE_TOKENS < job->length;
}

/* Chooses how the rest of the prompt is evaluated, from what the sequence holds now. `repeated`
 * says that the whole prompt was in the cache. */
void job_begin_prompt(snug_job *job, bool repeated);

/* Empties its sequence, to be evaluated again as it would have been from a cold cache. */
void job_start_over(snug_job *job);
/* For a job that can never get the pages that it waits for. */
void job_cut_short(snug_job *job);

/* For a job whose sequence has come to `snapshot_at`. */
void job_save_snapshot(snug_job *job);

/* Tells the caller how far the prompt is. Returns false if that cancelled the job. */
bool job_report_prompt(snug_job *job);

/* Appends guesses to the tokens, if the plan speculates and they seem worth it. */
void job_guess(snug_job *job);

/* Samples from each row of logits in turn, for as long as the samples match the guesses. */
void job_take_tokens(snug_job *job, const float *logits);

/* Makes a job idle, if it is abandoned and has nothing in flight. */
void job_release_if_abandoned(snug_job *job);

void job_fail(snug_job *job, const snug_error *cause);

#endif
