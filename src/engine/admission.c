#include "engine/admission.h"

#include "base/size.h"
#include "chat/turn.h"
#include "engine/session.h"

#include <string.h>

/* Reserved for an answer whose length nobody has limited, however small its share is. */
#define LEAST_ANSWER_TOKENS 256

typedef struct Prefix {
    snug_job *holder; /* or NULL */
    uint32_t length;
    bool repeated; /* it has the whole prompt, though the last token must be evaluated again */
} Prefix;

static KvCache *cache_of(const snug_session *session) {
    return &session->runtime->cache;
}

static snug_job *jobs_end(const snug_session *session) {
    return session->jobs + cache_of(session)->sequences;
}

/* The full pages of `job` that the busy jobs before `end` hold too. */
static uint32_t pages_in_use(const snug_job *job, const snug_job *end) {
    const snug_session *session = job->session;
    /* When LongRoPE switches, a job starts over in pages of its own. */
    if (session->plan->model->ops->extended_after != 0) {
        return 0;
    }
    uint64_t most = 0;
    for (const snug_job *other = session->jobs; other < end; other++) {
        if (other->busy) {
            most = size_max(most, kv_cache_common_pages(cache_of(session), job->sequence.index,
                                                        other->sequence.index));
        }
    }
    return (uint32_t)most;
}

uint32_t admission_reserved_pages(const snug_session *session) {
    uint32_t total = 0;
    for (const snug_job *job = session->jobs; job < jobs_end(session); job++) {
        total += job->busy ? job->reserved_pages - pages_in_use(job, job) : 0;
    }
    return total;
}

static bool has_room(const snug_session *session, uint32_t pages) {
    const KvCache *cache = cache_of(session);
    return cache->pool_pages / cache->sequences == cache->table_pages ||
           admission_reserved_pages(session) + pages <= cache->pool_pages;
}

static Prefix find_prefix(const snug_session *session, CacheOwner owner, const int32_t *prompt,
                          uint32_t count, bool exact) {
    const KvCache *cache = cache_of(session);
    const bool extended = sequence_is_extended(&session->jobs->sequence, count);
    const Plan *plan = session->runtime->plan;
    const bool is_long = sequence_is_long_path(plan, sequence_prompt_path(plan, count));
    Prefix best = {0};
    for (snug_job *job = session->jobs; job < jobs_end(session); job++) {
        if (!cache_owner_equals(job->sequence.owner, owner)) {
            continue;
        }
        const uint32_t match = sequence_match(&job->sequence, prompt, count, extended);
        const uint64_t trusted = !exact ? match : is_long ? job->sequence.exact_length : 0;
        const uint32_t length = kv_cache_reach(
            cache, job->sequence.index, (uint32_t)size_min(size_min(match, trusted), count - 1));
        /* Among equals an idle one is best, since it can be continued in place. */
        const bool better = length > best.length || (length == best.length && best.holder != NULL &&
                                                     best.holder->busy && !job->busy);
        if (better && (cache->can_copy || !job->busy)) {
            best = (Prefix){job, length, match == count};
        }
    }
    return best;
}

/* Up to the last question; or further, if the prompt leaves an earlier one there. The whole pages
 * before such a branch are likelier to suit the next one too. */
static uint32_t find_opening(const snug_session *session, CacheOwner owner, const int32_t *prompt,
                             uint32_t count, const snug_turn *turn) {
    uint64_t most = turn != NULL ? turn_opening_count(turn) : 0;
    for (const snug_job *job = session->jobs; job < jobs_end(session); job++) {
        const uint32_t match =
            sequence_match(&job->sequence, prompt, count, job->sequence.extended);
        if (cache_owner_equals(job->sequence.owner, owner) &&
            match < size_min(job->stable_length, job->sequence.length)) {
            most = size_max(most, match - match % CACHE_PAGE_TOKENS);
        }
    }
    return (uint32_t)most;
}

/* With `holding`, only one that holds pages. */
static snug_job *longest_idle(const snug_session *session, bool holding) {
    snug_job *oldest = NULL;
    for (snug_job *job = session->jobs; job < jobs_end(session); job++) {
        if (job->busy || (holding && job->sequence.length == 0)) {
            continue;
        }
        if (job->sequence.length == 0) {
            return job;
        }
        oldest = oldest == NULL || job->stamp < oldest->stamp ? job : oldest;
    }
    return oldest;
}

/* A conversation goes on in place. A prompt that shares only its opening with one leaves it be. */
static snug_job *choose_job(const snug_session *session, Prefix found) {
    if (found.holder != NULL && !found.holder->busy) {
        const uint32_t held = found.holder->sequence.length;
        if (found.length >= size_min(found.holder->stable_length, held) ||
            (!cache_of(session)->can_copy && found.length >= held / 2)) {
            return found.holder;
        }
    }
    return longest_idle(session, false);
}

static uint32_t pages_to_reserve(const snug_session *session, uint32_t count, int64_t max_tokens) {
    const KvCache *cache = cache_of(session);
    const uint64_t share = (uint64_t)(cache->pool_pages / cache->sequences) * CACHE_PAGE_TOKENS;
    const uint64_t wanted = max_tokens >= 0
                                ? size_add(count, size_sub((uint64_t)max_tokens, 1))
                                : size_max(share, (uint64_t)count + LEAST_ANSWER_TOKENS);
    return (uint32_t)size_min(cache_pages_for(size_min(wanted, UINT32_MAX)), cache->table_pages);
}

static void take_prefix(snug_job *job, Prefix found) {
    if (found.holder == job || found.length == 0) {
        sequence_rewind(&job->sequence, found.length);
    } else {
        sequence_fork(&job->sequence, &found.holder->sequence, found.length);
    }
    job_begin_prompt(job, found.repeated);
}

static snug_job *oldest_waiting(const snug_session *session) {
    snug_job *oldest = NULL;
    for (snug_job *job = session->jobs; job < jobs_end(session); job++) {
        if (job_waits_for_pages(job) && (oldest == NULL || job->stamp < oldest->stamp)) {
            oldest = job;
        }
    }
    return oldest;
}

/* Returns the job that is left first in line, or NULL. */
static snug_job *grant_pages(snug_session *session) {
    snug_job *job;
    while ((job = oldest_waiting(session)) != NULL &&
           has_room(session, cache_pages_for(job->length) - job->reserved_pages)) {
        job->reserved_pages = cache_pages_for(job->length);
    }
    return job;
}

snug_job *admission_admit(snug_session *session, const int32_t *prompt, uint32_t count,
                          const snug_generate_options *options) {
    if (grant_pages(session) != NULL) {
        return NULL;
    }
    if (session->holds_bench) {
        (void)admission_clear(session, NULL);
    }
    const uint64_t stamp = ++session->clock;
    const CacheOwner owner = {options->cache_scope, options->no_prefix_cache ? stamp : 0};
    Prefix found = find_prefix(session, owner, prompt, count, options->exact_reuse);
    snug_job *job = choose_job(session, found);
    if (found.holder != job && !cache_of(session)->can_copy) {
        found = (Prefix){0};
    }
    const uint32_t pages = pages_to_reserve(session, count, options->max_tokens);
    const uint64_t shared = found.holder == NULL
                                ? 0
                                : size_min(pages_in_use(found.holder, jobs_end(session)),
                                           found.length / CACHE_PAGE_TOKENS);
    if (job == NULL || !has_room(session, pages - (uint32_t)shared)) {
        return NULL;
    }
    const uint32_t opening = find_opening(session, owner, prompt, count, options->turn);
    *job = (snug_job){.session = session,
                      .sequence = job->sequence,
                      .stamp = stamp,
                      .busy = true,
                      .options = *options,
                      .prompt_length = count,
                      .prompt_path_end = count,
                      .stable_length = count - 1,
                      .opening_length = opening,
                      .length = count,
                      .reserved_pages = pages,
                      .result = SNUG_RESULT_INIT};
    if (options->turn != NULL) {
        job->stable_length =
            (uint32_t)size_min(count - 1, snug_turn_describe(options->turn)->stable_count);
    }
    sequence_claim(&job->sequence, owner);
    take_prefix(job, found);
    memcpy(job->sequence.tokens, prompt, count * sizeof *prompt);
    job->sequence.extended = sequence_is_extended(&job->sequence, count);
    return job;
}

void admission_catch_up(snug_job *job) {
    const Prefix found = find_prefix(job->session, job->sequence.owner, job->sequence.tokens,
                                     job->prompt_length, job->options.exact_reuse);
    if (found.length <= job->sequence.length || !cache_of(job->session)->can_copy) {
        return;
    }
    /* The pages that it shares now may be all that lets its reservation fit. */
    const uint32_t held = job->sequence.length / CACHE_PAGE_TOKENS;
    if (kv_cache_common_pages(cache_of(job->session), job->sequence.index,
                              found.holder->sequence.index) == held ||
        has_room(job->session, held)) {
        take_prefix(job, found);
    }
}

/* Whether some job will end, and free pages, without being given any. */
static bool has_moving_jobs(const snug_session *session) {
    for (const snug_job *job = session->jobs; job < jobs_end(session); job++) {
        if (job->in_flight > 0 || (job_is_running(job) && !job_waits_for_pages(job))) {
            return true;
        }
    }
    return false;
}

static snug_job *youngest_holder(const snug_session *session, snug_job *oldest) {
    snug_job *found = oldest;
    for (snug_job *job = session->jobs; job < jobs_end(session); job++) {
        if (job_is_running(job) && job->reserved_pages > 0 && job->stamp > found->stamp) {
            found = job;
        }
    }
    return found;
}

void admission_extend(snug_session *session) {
    for (snug_job *job; (job = grant_pages(session)) != NULL && !has_moving_jobs(session);) {
        snug_job *victim = youngest_holder(session, job);
        if (victim == job) {
            job_cut_short(job); /* jobs that are done, but not ended, hold the rest */
        } else {
            job_start_over(victim);
            victim->reserved_pages = 0;
        }
    }
}

static bool is_short_of_pages(const KvCache *cache, const Span *spans, uint32_t count) {
    uint32_t wanted = 0;
    for (const Span *span = spans; span < spans + count; span++) {
        wanted += kv_cache_pages_wanted(cache, span->sequence, span->position + span->count);
    }
    return wanted > cache->free_count;
}

void admission_make_room(snug_session *session, const Span *spans, uint32_t count) {
    /* With nothing left to drop, the reservations vouch for the rest. */
    for (snug_job *victim; is_short_of_pages(cache_of(session), spans, count) &&
                           (victim = longest_idle(session, true)) != NULL;) {
        sequence_rewind(&victim->sequence,
                        (cache_pages_for(victim->sequence.length) - 1) * CACHE_PAGE_TOKENS);
    }
}

snug_status admission_clear(snug_session *session, snug_error *error) {
    for (const snug_job *job = session->jobs; job < jobs_end(session); job++) {
        if (job->busy) {
            return FAIL(error, SNUG_BAD_USAGE, "the session has jobs. End them first");
        }
    }
    for (snug_job *job = session->jobs; job < jobs_end(session); job++) {
        sequence_rewind(&job->sequence, 0);
        job->sequence.owner = (CacheOwner){0};
    }
    session->holds_bench = false;
    return SNUG_OK;
}
