#include "engine/generation/job.h"

#include "base/error.h"
#include "engine/session.h"
#include "os/thread.h"
#include "runtime/runtime.h"
#include "sampling/sampling_settings.h"

#include <math.h>
#include <string.h>

/* Covers the session's own struct, its thread pool and the rounding of small allocations. */
#define SESSION_STRUCT_BYTES (128 * KIB)

enum { TURN_SNAPSHOT, OPENING_SNAPSHOT };

uint64_t job_buffers_bytes(const snug_model *model, const PlanRequest *request) {
    const uint32_t vocabulary = model->graph->vocabulary;
    return SESSION_STRUCT_BYTES + ledger_cost((uint64_t)request->sequences * sizeof(snug_job)) +
           size_max(request->batch, MOST_CHOSEN_BATCH) * sizeof(int32_t) +
           ledger_cost(sampler_scratch_bytes(vocabulary)) +
           ledger_cost(vocabulary * sizeof(float)) +
           ledger_cost(output_buffers_bytes(model, request->sequences));
}

snug_status job_buffers_init(JobBuffers *buffers, Ledger *ledger, const snug_model *model,
                             const Plan *plan, snug_error *error) {
    const uint32_t vocabulary = model->graph->vocabulary, sequences = plan->request.sequences;
    const uint64_t sampler_bytes = sampler_scratch_bytes(vocabulary);
    buffers->jobs = ledger_alloc(
        ledger, sequences * sizeof(snug_job) + sampler_bytes + vocabulary * sizeof(float) +
                    plan->batch * sizeof(int32_t) + output_buffers_bytes(model, sequences));
    if (buffers->jobs == NULL) {
        return FAIL_MEMORY(ledger, "sampling", error);
    }
    buffers->sampler_scratch = buffers->jobs + sequences;
    buffers->adjusted_logits = (float *)((char *)buffers->sampler_scratch + sampler_bytes);
    buffers->batch_tokens = (int32_t *)(buffers->adjusted_logits + vocabulary);
    buffers->output = output_buffers_at((char *)(buffers->batch_tokens + plan->batch), model);
    return SNUG_OK;
}

void job_finish(snug_job *job, snug_finish reason) {
    if (!job->done) {
        job->done = true;
        job->result.finish = reason;
    }
}

void job_fail(snug_job *job, const snug_error *cause) {
    job->failure = *cause;
    job->done = true;
}

/* ---- Prefill ---- */

/* The position of the snapshot for the conversation's next turn, or 0. A recurrent state cannot be
 * trimmed, so it is saved exactly where the next prompt will branch off. A sliding window can be
 * trimmed a little, so it is saved at the prompt's end, which needs no extra pass. */
static uint32_t turn_snapshot_position(const snug_job *job) {
    const KvCache *cache = job->sequence->cache;
    if (!job->session->plan->snapshots || !cache->can_copy) {
        return 0;
    }
    return cache->is_recurrent ? job->sequence->stable_length
           : cache->has_rings  ? job->prompt_length
                               : 0;
}

/* Where to snapshot a recurrent model's state for later prompts that share only this prompt's
 * opening, such as its system prompt; or 0. Stopping the prefill there costs an extra pass, so if
 * few tokens of the opening are uncached, the snapshot is taken where the prefill starts. */
static uint32_t opening_snapshot_position(const snug_job *job) {
    const uint32_t start = job->sequence->length;
    if (!job->sequence->cache->is_recurrent || job->opening_length < start) {
        return 0;
    }
    const uint32_t worth_a_pass =
        session_streams_weights(job->session) ? job->session->plan->plan->batch : CACHE_PAGE_TOKENS;
    return job->opening_length - start >= worth_a_pass ? job->opening_length : start;
}

void job_snapshot_if_due(snug_job *job) {
    if (job->snapshot_at == 0 || job->snapshot_at != job->sequence->length) {
        return;
    }
    const uint32_t last = turn_snapshot_position(job);
    const bool is_last = job->snapshot_at == last;
    kv_cache_save(job->sequence->cache, job->sequence->index,
                  is_last ? TURN_SNAPSHOT : OPENING_SNAPSHOT);
    job->snapshot_at = is_last ? 0 : last;
}

/* Besides where snapshots are taken, the prompt cache keeps what starts the same prompt at once. A
 * recurrent state is large, so the turn's serves for that too if it lies close to the end. */
static PromptSaver make_saver(const snug_job *job) {
    const Sequence *sequence = job->sequence;
    const uint32_t stable = sequence->stable_length, last = job->prompt_length - 1;
    const bool is_close = sequence->cache->is_recurrent && last - stable <= CACHE_PAGE_TOKENS;
    const bool saves = job->session->has_prompt_cache && sequence->owner.private_job == 0;
    const uint32_t opening = opening_snapshot_position(job);
    return (PromptSaver){.files = saves ? &job->session->prompt_cache : NULL,
                         .ends = {opening < stable ? opening : 0, stable, is_close ? 0 : last},
                         .distrusts_files = job->saver.distrusts_files};
}

void job_begin_prefill(snug_job *job) {
    job->result.reused_tokens = job->sequence->length;
    const uint32_t opening = opening_snapshot_position(job), last = turn_snapshot_position(job);
    job->snapshot_at = opening != 0 && opening < last ? opening : last;
    job->saver = make_saver(job);
}

void job_recompute(snug_job *job) {
    const uint32_t reused = job->result.reused_tokens;
    sequence_trim(job->sequence, 0);
    job_begin_prefill(job);
    job->result.reused_tokens = reused;
    job->recomputing = true;
}

bool job_report_prefill(snug_job *job) {
    const uint32_t reused = job->result.reused_tokens;
    snug_error cancelled;
    /* A job that recomputes may have fewer tokens than it reused. */
    if (progress_report(&job->options.progress, "prompt", size_sub(job->sequence->length, reused),
                        job->prompt_length - reused, &cancelled) != SNUG_OK) {
        job_fail(job, &cancelled);
    }
    return !job->done;
}

/* ---- Decode ---- */

const float *job_adjust_logits(const snug_job *job, const float *logits, uint32_t width,
                               uint32_t length) {
    const snug_model *model = job->session->plan->model;
    const uint32_t vocabulary = model->graph->vocabulary;
    const int32_t *tokens = job->sequence->tokens;
    Reply *reply = job->output.reply;
    const bool is_constrained = reply != NULL && reply_is_constrained(reply);
    const Value *suppressed = suppressed_tokens_find(model->checkpoint);
    float *adjusted = job->session->buffers.adjusted_logits;
    if (width < vocabulary) {
        /* The sampler's scratch holds nothing between picks. */
        float *padded = memcpy(job->sampler.scratch, logits, width * sizeof *logits);
        for (uint32_t i = width; i < vocabulary; i++) {
            padded[i] = -INFINITY;
        }
        logits = padded;
    } else if (!is_constrained && suppressed == NULL && !sampler_adjusts(&job->sampler)) {
        return logits;
    }
    sampler_adjust(&job->sampler, logits, tokens + job->prompt_length, length - job->prompt_length,
                   adjusted);
    suppressed_tokens_mask(suppressed, adjusted, vocabulary);
    if (is_constrained) {
        reply_mask_after(reply, tokens + job->length, length - job->length, adjusted, vocabulary);
    }
    return adjusted;
}

/* Returns the sampled token. If no token is possible, fails the job and returns -1. */
static int32_t sample_token(snug_job *job, const float *logits) {
    const float *adjusted = job_adjust_logits(job, logits, job->sampler.vocabulary, job->length);
    const int32_t id = sampler_pick(&job->sampler, adjusted, job->sequence->tokens, job->length);
    if (id >= 0) {
        return id;
    }
    snug_error cause;
    if (adjusted != logits && sampler_pick(&job->sampler, logits, NULL, 0) >= 0) {
        error_set(&cause, SNUG_BAD_USAGE,
                  "no token can follow at position %u: the logit biases or the schema rule out all",
                  job->length);
    } else {
        (void)cache_range_explain_logits(session_runtime(job->session), job->length, &cause);
    }
    job_fail(job, &cause);
    return -1;
}

static void emit_token(snug_job *job, int32_t id, const float *logits) {
    job->sequence->tokens[job->length++] = id;
    job->result.new_tokens++;
    output_stream_push(&job->output, id, logits);
    if (job->output.ended) {
        job_finish(job, job->output.reason);
    } else if (job->result.new_tokens == job->options.max_tokens) {
        job_finish(job, SNUG_FINISH_MAX_TOKENS);
    } else if (job->length >= job->session->plan->plan->context) {
        job_finish(job, SNUG_FINISH_CONTEXT_FULL);
    }
}

static void note_time(snug_job *job) {
    const double now = os_seconds();
    if (job->length == job->prompt_length) {
        job->result.prompt_seconds = now - job->start_time;
        job->first_token_time = now;
    }
    job->result.decode_seconds = now - job->first_token_time;
}

int32_t job_sample(snug_job *job, const float *logits) {
    note_time(job);
    if (job->options.max_tokens == 0) {
        job_finish(job, SNUG_FINISH_MAX_TOKENS);
    }
    const int32_t id = job->done ? -1 : sample_token(job, logits);
    if (id >= 0) {
        emit_token(job, id, logits);
    }
    if (job->done && job->failure.status == SNUG_OK) {
        output_stream_finish(&job->output);
    }
    return id;
}
