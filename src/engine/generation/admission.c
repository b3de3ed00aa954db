#include "engine/generation/admission.h"

#include "chat/reply.h"
#include "os/thread.h"

/* A job reserves room for at most this long an answer. */
#define RESERVED_ANSWER_TOKENS 256

/* The most full KV cache pages that `sequence` shares with any one job. Only the jobs that come
 * before `end` in the session's array count, or all jobs if `end` is NULL. */
static uint32_t pages_shared_with_jobs(const snug_session *session, const Sequence *sequence,
                                       const snug_job *end) {
    /* When LongRoPE switches its angles, a job recomputes everything in pages of its own. */
    if (session->plan->model->graph->extended_after != 0) {
        return 0;
    }
    uint64_t most = 0;
    EACH_JOB(session, job) {
        if (job == end) {
            break;
        }
        if (job->sequence != NULL) {
            most = size_max(most, kv_cache_common_pages(sequence->cache, sequence->index,
                                                        job->sequence->index));
        }
    }
    return (uint32_t)most;
}

uint32_t admission_reserved_pages(const snug_session *session) {
    uint32_t total = 0;
    EACH_JOB(session, job) {
        if (job->sequence != NULL) {
            total += job->reserved_pages - pages_shared_with_jobs(session, job->sequence, job);
        }
    }
    return total;
}

static bool can_reserve(const snug_session *session, uint32_t pages) {
    const KvCache *cache = &session_runtime(session)->cache;
    return kv_cache_is_ample(cache) ||
           admission_reserved_pages(session) + pages <= kv_cache_pool(cache)->count;
}

static uint32_t pages_to_reserve(const KvCache *cache, uint32_t count, int64_t max_tokens) {
    /* The last new token is never evaluated. */
    const uint64_t answer = max_tokens >= 0 ? size_sub((uint64_t)max_tokens, 1) : SIZE_HUGE;
    const uint64_t tokens = count + size_min(answer, RESERVED_ANSWER_TOKENS);
    return (uint32_t)size_min(cache_pages_for(tokens), cache->table_pages);
}

static PrefixQuery make_query(const snug_session *session, CacheOwner owner, const int32_t *prompt,
                              uint32_t count) {
    return (PrefixQuery){prompt, count, owner,
                         length_is_extended(session->plan->model->graph, count)};
}

/* Grants pages to waiting jobs, oldest first. Returns the first that gets none, or NULL. */
static snug_job *grant_in_order(snug_session *session) {
    for (;;) {
        snug_job *oldest = NULL;
        EACH_JOB(session, job) {
            if (job_waits_for_pages(job) &&
                (oldest == NULL || job->started_at < oldest->started_at)) {
                oldest = job;
            }
        }
        if (oldest == NULL ||
            !can_reserve(session, cache_pages_for(oldest->length) - oldest->reserved_pages)) {
            return oldest;
        }
        oldest->reserved_pages = cache_pages_for(oldest->length);
    }
}

static void load_from_prompt_cache(snug_job *job, const PrefixQuery *query) {
    snug_session *session = job->session;
    const PromptLoad load =
        prompt_pages_load(&session->prompt_cache, session_prefixes(session), job->sequence, query);
    /* An earlier prompt had these tokens, but no state was saved there. */
    if (load.attention_length >= job->sequence->length + CACHE_PAGE_TOKENS) {
        job->opening_length = (uint32_t)size_max(job->opening_length, load.attention_length);
    }
    job->saver.distrusts_files = load.met_damage;
}

snug_job *admission_admit(snug_session *session, const int32_t *prompt, uint32_t count,
                          const snug_generate_options *options) {
    if (grant_in_order(session) != NULL || session_paused_jobs(session) > 0) {
        return NULL; /* running jobs come before new ones */
    }
    if (session->holds_bench) {
        session_clear_cache(session);
    }
    PrefixCache *prefixes = session_prefixes(session);
    const uint64_t now = ++session->clock;
    const CacheOwner owner = {options->cache_scope, options->no_prefix_cache ? now : 0};
    const PrefixQuery query = make_query(session, owner, prompt, count);
    PrefixMatch match = prefix_cache_match(prefixes, &query);
    Sequence *sequence = prefix_cache_choose(prefixes, match);
    if (match.source != sequence && !prefixes->cache->can_copy) {
        match = (PrefixMatch){0};
    }
    const uint32_t pages = pages_to_reserve(prefixes->cache, count, options->max_tokens);
    const uint64_t already_reserved =
        match.source == NULL ? 0
                             : size_min(pages_shared_with_jobs(session, match.source, NULL),
                                        match.length / CACHE_PAGE_TOKENS);
    if (sequence == NULL || !can_reserve(session, pages - (uint32_t)already_reserved)) {
        return NULL;
    }
    const snug_turn *turn = options->turn;
    snug_job *job = &session->buffers.jobs[sequence->index];
    *job = (snug_job){.session = session,
                      .sequence = sequence,
                      .started_at = now,
                      .start_time = os_seconds(),
                      .options = *options,
                      .prompt_length = count,
                      .length = count,
                      .opening_length =
                          (uint32_t)size_max(prefix_cache_branch_point(prefixes, &query),
                                             turn != NULL ? turn_opening_count(turn) : 0),
                      .reserved_pages = pages,
                      .result = SNUG_RESULT_INIT};
    prefix_cache_acquire(sequence, &query, match);
    job->found_length = sequence->length;
    sequence->stable_length = (uint32_t)size_min(
        count - 1, turn != NULL ? snug_turn_describe(turn)->stable_count : count);
    if (session->has_prompt_cache) {
        load_from_prompt_cache(job, &query);
    }
    job_begin_prefill(job);
    return job;
}

void admission_release(snug_job *job) {
    prefix_cache_release(session_prefixes(job->session), job->sequence);
    job->sequence = NULL;
    session_resume_jobs(job->session);
    session_end_use(job->session);
}

static PrefixQuery query_of(const snug_job *job) {
    return make_query(job->session, job->sequence->owner, job->sequence->tokens,
                      job->prompt_length);
}

bool admission_gains_from(const snug_job *job, const snug_job *other) {
    const PrefixQuery query = query_of(job);
    return sequence_will_offer(
        other->sequence, other->prompt_length, &query,
        (uint32_t)size_max(job->found_length + CACHE_PAGE_TOKENS, job->sequence->length + 1));
}

void admission_refresh_prefix(snug_job *job) {
    Sequence *sequence = job->sequence;
    const PrefixQuery query = query_of(job);
    const PrefixMatch match = prefix_cache_match(session_prefixes(job->session), &query);
    if (match.length <= sequence->length || !sequence->cache->can_copy) {
        return;
    }
    /* Switching to `match.source` may stop the job sharing its `held` pages with other jobs. So it
     * switches only if that source has the same pages, or `held` more can be reserved. */
    const uint32_t held = sequence->length / CACHE_PAGE_TOKENS;
    if (kv_cache_common_pages(sequence->cache, sequence->index, match.source->index) == held ||
        can_reserve(job->session, held)) {
        sequence_take_prefix(sequence, match);
        job_begin_prefill(job);
    }
}

/* Whether some job can go on without new pages, and so may yet end and free its pages. */
static bool has_progressing_jobs(const snug_session *session) {
    EACH_JOB(session, job) {
        if (job->in_flight > 0 || job_can_step(job)) {
            return true;
        }
    }
    return false;
}

void admission_preempt(snug_job *job) {
    job_recompute(job);
    job->reserved_pages = 0;
}

void admission_grant_pages(snug_session *session) {
    for (snug_job *oldest;
         (oldest = grant_in_order(session)) != NULL && !has_progressing_jobs(session);) {
        snug_job *victim = oldest;
        EACH_JOB(session, job) {
            if (job_is_running(job) && job->reserved_pages > 0 &&
                job->started_at > victim->started_at) {
                victim = job;
            }
        }
        if (victim != oldest) {
            admission_preempt(victim);
        } else {
            /* No job is left to preempt: finished jobs hold the other pages until ended. */
            job_finish(oldest, SNUG_FINISH_CONTEXT_FULL);
            output_stream_finish(&oldest->output);
        }
    }
}

static bool is_short_of_pages(const KvCache *cache, const Span *spans, uint32_t count) {
    uint32_t wanted = 0;
    for (const Span *next = spans; next < spans + count;) {
        const Span span = span_take_branches(&next, spans + count);
        wanted += kv_cache_pages_wanted(cache, span.sequence, span.position + span.count);
    }
    return wanted > kv_cache_pool(cache)->available;
}

void admission_make_room(snug_session *session, const Span *spans, uint32_t count) {
    /* is_short_of_pages may overestimate the need. If it is still true when nothing is left to
     * evict, the jobs' reservations guarantee that the pool has enough pages. */
    PrefixCache *prefixes = session_prefixes(session);
    while (is_short_of_pages(prefixes->cache, spans, count) && prefix_cache_evict_page(prefixes)) {
    }
    if (session_streams_weights(session) && !plan_uses_devices(session->plan->plan)) {
        (void)prefix_cache_retire(prefixes, true);
    }
}
