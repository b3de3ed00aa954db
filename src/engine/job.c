/* A job from its start to its end. The scheduler runs the passes in between. */
#include "engine/job.h"

#include "base/progress.h"
#include "base/size.h"
#include "base/sized_struct.h"
#include "chat/turn.h"
#include "engine/admission.h"
#include "engine/session.h"
#include "os/thread.h"
#include "runtime/cache_range.h"
#include "sampling/suppressed_tokens.h"

/* A recurrent model evaluates accepted guesses again after a miss. With more than this many
 * waiting, it catches up before it guesses on. */
#define MOST_TOKENS_BEHIND 8

/* Clients that may not send a temperature or a top-p of 0 ask for greedy decoding with this. */
#define NEARLY_GREEDY 0.01F

enum { TURN_SNAPSHOT, OPENING_SNAPSHOT };

static void finish(snug_job *job, snug_finish reason) {
    if (!job->done) {
        job->done = true;
        job->result.finish = reason;
    }
}

void job_fail(snug_job *job, const snug_error *cause) {
    job->failure = *cause;
    job->done = true;
}

static snug_status check_request(snug_session *session, const int32_t *prompt, size_t count,
                                 const snug_generate_options *options, snug_error *error) {
    const snug_model *model = session->plan->model;
    if (session->runtime == NULL) {
        return FAIL(error, SNUG_FAILED, "the model did not load again. Reload it, or open it anew");
    }
    if (count == 0) {
        return FAIL(error, SNUG_BAD_USAGE, "the prompt is empty. Give the model some text");
    }
    TRY(session_check_length(session, "prompt", count, error));
    TRY(sampler_check(options, model->ops->vocabulary, error));
    TRY(speaker_check(model, options, error));
    return check_token_ids(model->ops, prompt, count, error);
}

static bool is_greedy(const snug_generate_options *options) {
    return options->temperature <= NEARLY_GREEDY || options->top_k == 1 ||
           options->top_p <= NEARLY_GREEDY || options->min_p >= 1 - NEARLY_GREEDY;
}

snug_status snug_job_start(snug_session *session, const int32_t *prompt, size_t count,
                           const snug_generate_options *options, snug_job **started,
                           snug_error *error) {
    snug_generate_options settings = SNUG_GENERATE_OPTIONS_INIT;
    copy_shared_fields(&settings, options);
    *started = NULL;
    TRY(check_request(session, prompt, count, &settings, error));
    settings.exact_reuse |= is_greedy(&settings);
    snug_job *job = relay_is_congested(&session->relay)
                        ? NULL
                        : admission_admit(session, prompt, (uint32_t)count, &settings);
    if (job == NULL) {
        return SNUG_OK;
    }
    const snug_model *model = session->plan->model;
    job->sampler = sampler_start(&settings, model->ops->vocabulary, session->sampler_scratch);
    job->drafter = drafter_start(session->draft.runtime != NULL ? &session->draft : NULL,
                                 model->ops->vocabulary);
    speaker_start(&job->output, model, &job->options, &session->speech, job->sequence.index, prompt,
                  count);
    job->started = os_seconds();
    job->read_bytes_before = runtime_read_bytes(session->runtime);
    *started = job;
    return SNUG_OK;
}

/* A recurrent state serves only the very position that the next prompt will share. Rings can be
 * cut back a little, so theirs needs no pass that ends early. */
static uint32_t snapshot_position(const snug_job *job) {
    const KvCache *cache = &job->session->runtime->cache;
    if (!job->session->plan->snapshots || !cache->can_copy) {
        return 0;
    }
    if (!cache->is_recurrent) {
        return cache->has_rings ? job->prompt_length : 0;
    }
    return job->stable_length;
}

/* A second one serves an edited question, another chat with the same system prompt, and the turn
 * that drops the reasoning from a round of tool calls. It costs a pass, so where the opening ends
 * soon, the place from which the job starts will do. */
static uint32_t opening_position(const snug_job *job) {
    const Runtime *runtime = job->sequence.runtime;
    const uint32_t start = job->sequence.length;
    if (!runtime->cache.is_recurrent || job->opening_length < start) {
        return 0;
    }
    const bool streams = job->session->plan->info.streamed_bytes_per_token > 0;
    const uint32_t worth_a_pass = streams ? runtime->plan->batch : CACHE_PAGE_TOKENS;
    return job->opening_length - start >= worth_a_pass ? job->opening_length : start;
}

void job_save_snapshot(snug_job *job) {
    const uint32_t last = snapshot_position(job);
    const bool is_last = job->snapshot_at == last;
    kv_cache_save(&job->sequence.runtime->cache, job->sequence.index,
                  is_last ? TURN_SNAPSHOT : OPENING_SNAPSHOT);
    job->snapshot_at = is_last ? 0 : last;
}

void job_begin_prompt(snug_job *job, bool repeated) {
    const Sequence *sequence = &job->sequence;
    /* A repeated prompt ends as it did the first time, so that it gets the same answer. */
    const bool as_if_cold =
        job->options.exact_reuse || (repeated && sequence->exact_length == sequence->length);
    job->prompt_path = sequence_prompt_path(
        sequence->runtime->plan, job->prompt_length - (as_if_cold ? 0 : sequence->length));
    job->result.reused_tokens = sequence->length;
    const uint32_t opening = opening_position(job), last = snapshot_position(job);
    job->snapshot_at = opening != 0 && opening < last ? opening : last;
}

void job_start_over(snug_job *job) {
    const uint32_t reused = job->result.reused_tokens;
    sequence_rewind(&job->sequence, 0);
    job_begin_prompt(job, false);
    job->result.reused_tokens = reused;
    job->prompt_path = sequence_prompt_path(job->sequence.runtime->plan, job->prompt_path_end);
    job->restarted = true;
}

void job_cut_short(snug_job *job) {
    finish(job, SNUG_FINISH_CONTEXT_FULL);
    speaker_finish(&job->output);
}

bool job_report_prompt(snug_job *job) {
    const uint32_t reused = job->result.reused_tokens;
    snug_error cancelled;
    if (progress_report(&job->options.progress, "prompt", job->sequence.length - reused,
                        job->prompt_length - reused, &cancelled) != SNUG_OK) {
        job_fail(job, &cancelled);
    }
    return !job->done;
}

static uint32_t longest_useful_draft(const snug_job *job) {
    const Runtime *runtime = job->sequence.runtime;
    const Plan *plan = runtime->plan;
    const uint32_t behind = job->length - job->sequence.length;
    if (behind > MOST_TOKENS_BEHIND || (runtime->cache.is_recurrent && !runtime->cache.can_copy)) {
        return 0;
    }
    uint64_t most = size_min(job->session->plan->draft_tokens, plan->output_rows - 1);
    most = size_min(most, size_sub(plan->batch, behind));
    most = size_min(most, plan->context - job->length - 1);
    most = size_min(most, (uint64_t)job->reserved_pages * CACHE_PAGE_TOKENS - job->length);
    if (job->options.max_tokens >= 0) {
        most = size_min(most, (uint64_t)job->options.max_tokens - job->result.new_tokens - 1);
    }
    /* Guesses must not move the point at which LongRoPE switches. */
    const uint32_t switches_after = plan->request.graph->extended_after;
    if (switches_after != 0 && job->length <= switches_after + 1) {
        most = size_min(most, size_sub(switches_after, job->length));
    }
    return (uint32_t)most;
}

void job_guess(snug_job *job) {
    if (job->drafter.model != NULL) {
        sequence_claim(job->drafter.model, job->sequence.owner);
    }
    snug_error cause;
    if (drafter_guess(&job->drafter, job->sequence.tokens, job->length, longest_useful_draft(job),
                      &job->guessed, &cause) != SNUG_OK) {
        job_fail(job, &cause);
    } else if (job->guessed > 0) {
        sequence_save_for_guesses(&job->sequence);
    }
}

static int32_t pick(snug_job *job, const float *logits) {
    const snug_model *model = job->session->plan->model;
    Reply *answer = job->output.answer;
    const bool constrained = answer != NULL && reply_is_constrained(answer);
    const Value *suppressed = suppressed_tokens_find(model->checkpoint);
    const bool adjusted = constrained || suppressed != NULL || sampler_adjusts(&job->sampler);
    float *changed = job->session->adjusted_logits;
    if (adjusted) {
        sampler_adjust(&job->sampler, logits, job->sequence.tokens + job->prompt_length,
                       job->length - job->prompt_length, changed);
        suppressed_tokens_mask(suppressed, changed, model->ops->vocabulary);
    }
    if (constrained) {
        reply_mask(answer, changed, model->ops->vocabulary);
    }
    const int32_t id =
        sampler_pick(&job->sampler, adjusted ? changed : logits, job->sequence.tokens, job->length);
    if (id >= 0) {
        return id;
    }
    snug_error cause;
    if (adjusted && sampler_pick(&job->sampler, logits, NULL, 0) >= 0) {
        error_set(&cause, SNUG_BAD_USAGE,
                  "no token can follow at position %u: the logit biases or the schema rule out all",
                  job->length);
    } else {
        (void)cache_range_explain_logits(job->session->runtime, job->length, &cause);
    }
    job_fail(job, &cause);
    return -1;
}

static void emit(snug_job *job, int32_t id, const float *logits) {
    job->sequence.tokens[job->length++] = id;
    job->result.new_tokens++;
    speaker_say(&job->output, id, logits);
    if (job->output.ended) {
        finish(job, job->output.reason);
    } else if (job->result.new_tokens == job->options.max_tokens) {
        finish(job, SNUG_FINISH_MAX_TOKENS);
    } else if (job->length >= job->sequence.runtime->plan->context) {
        finish(job, SNUG_FINISH_CONTEXT_FULL);
    }
}

static void note_time(snug_job *job) {
    const double now = os_seconds();
    if (job->length == job->prompt_length) {
        job->result.prompt_seconds = now - job->started;
        job->first_token = now;
    }
    job->result.decode_seconds = now - job->first_token;
}

void job_take_tokens(snug_job *job, const float *logits) {
    const uint32_t evaluated = job->length;
    note_time(job);
    if (job->options.max_tokens == 0) {
        finish(job, SNUG_FINISH_MAX_TOKENS);
    }
    uint32_t accepted = 0;
    for (bool matched = true; matched && !job->done; logits += job->sampler.vocabulary) {
        const int32_t id = pick(job, logits);
        if (id < 0) {
            break;
        }
        matched = accepted < job->guessed && id == job->sequence.tokens[job->length];
        accepted += matched;
        emit(job, id, logits);
    }
    drafter_learn(&job->drafter, job->guessed, accepted);
    job->result.drafted_tokens += job->guessed;
    job->result.accepted_tokens += accepted;
    job->guessed = 0;
    sequence_rewind(&job->sequence, evaluated + accepted);
    if (job->done && job->failure.status == SNUG_OK) {
        speaker_finish(&job->output);
    }
}

bool snug_job_done(const snug_job *job) {
    return job->done;
}

void job_release_if_abandoned(snug_job *job) {
    if (job->abandoned && job->in_flight == 0) {
        job->busy = false;
        job->stamp = ++job->session->clock;
        if (job->options.no_prefix_cache) {
            sequence_rewind(&job->sequence, 0);
        }
    }
}

static bool has_only_abandoned_jobs(const snug_session *session) {
    for (uint32_t i = 0; i < session->runtime->cache.sequences; i++) {
        if (session->jobs[i].busy && !session->jobs[i].abandoned) {
            return false;
        }
    }
    return true;
}

snug_status snug_job_end(snug_job *job, snug_result *result, snug_error *error) {
    finish(job, SNUG_FINISH_CANCELLED);
    job->abandoned = true;
    job_release_if_abandoned(job);
    snug_session *session = job->session;
    /* A caller without jobs takes no more steps. */
    while (session->relay.count > 0 && has_only_abandoned_jobs(session)) {
        (void)snug_session_step(session);
    }
    job->result.disk_read_bytes =
        runtime_read_bytes(job->sequence.runtime) - job->read_bytes_before;
    copy_shared_fields(result, &job->result);
    const snug_status status = job->failure.status;
    return status == SNUG_OK ? status : FAIL(error, status, "%s", job->failure.message);
}

snug_status snug_generate(snug_session *session, const int32_t *prompt, size_t count,
                          const snug_generate_options *options, snug_result *result,
                          snug_error *error) {
    snug_job *job;
    TRY(snug_job_start(session, prompt, count, options, &job, error));
    if (job == NULL) {
        return FAIL(error, SNUG_NO_FIT, "jobs hold the session's cache. End one of them first");
    }
    while (!job->done && snug_session_step(session)) {
    }
    return snug_job_end(job, result, error);
}
