#include "engine/generation/trouble.h"

#include "engine/generation/admission.h"
#include "os/thread.h"

/* A job that has nobody to take memory from waits this long for it, and then fails. */
#define MOST_WAIT_SECONDS 30.0
#define RETRY_SECONDS 0.1
/* A job whose pages are on the disk tries again after this long, even if no other has ended. */
#define PAUSE_SECONDS 5.0

void trouble_resume_if_due(snug_session *session) {
    bool any_can_step = false;
    EACH_JOB(session, job) {
        any_can_step |= job_can_step(job);
    }
    if (!any_can_step || (session->plan->info.spill_folder != NULL &&
                          os_seconds() - session->paused_at > PAUSE_SECONDS)) {
        session_resume_jobs(session);
    }
}

/* The job's pages are freed at once, since the others may need their room before it is ended. */
static void fail_and_empty(snug_job *job, const snug_error *cause) {
    job_fail(job, cause);
    sequence_trim(job->sequence, 0);
    job->reserved_pages = 0;
}

static void drop_lost_pages(snug_session *session, const snug_error *cause) {
    PrefixCache *prefixes = session_prefixes(session);
    for (uint32_t i = 0; i < prefixes->cache->sequences; i++) {
        snug_job *job = &session->buffers.jobs[i];
        if (!kv_cache_has_lost_page(prefixes->cache, i)) {
            continue;
        }
        if (!job_is_running(job)) {
            sequence_trim(&prefixes->sequences[i], 0);
        } else if (job->has_lost_page) {
            job->result.spill_failed = true;
            fail_and_empty(job, cause);
        } else {
            job->has_lost_page = true;
            job_recompute(job);
        }
    }
}

/* The job that takes the most of the disk ends, whichever met the limit. */
static void end_longest_job(snug_session *session, const snug_error *cause) {
    snug_job *longest = NULL;
    EACH_JOB(session, job) {
        if (job_is_running(job) &&
            (longest == NULL || job->sequence->length > longest->sequence->length)) {
            longest = job;
        }
    }
    if (longest != NULL) {
        longest->result.spill_failed = true;
        fail_and_empty(longest, cause);
    }
}

static void pause_or_wait(snug_session *session, const snug_error *cause) {
    snug_job *youngest = NULL;
    uint32_t count = 0;
    EACH_JOB(session, job) {
        if (job_is_running(job) && !job->is_paused) {
            youngest = youngest == NULL || job->started_at > youngest->started_at ? job : youngest;
            count++;
        }
    }
    const double now = os_seconds();
    if (count > 1) {
        youngest->is_paused = true;
        session->paused_at = now;
        kv_pass_rest(youngest->sequence->cache, youngest->sequence->index);
        if (session->plan->info.spill_folder == NULL) {
            admission_preempt(youngest);
        }
    } else if (youngest != NULL && youngest->short_since == 0) {
        youngest->short_since = now;
    } else if (youngest != NULL && now - youngest->short_since > MOST_WAIT_SECONDS) {
        fail_and_empty(youngest, cause);
    } else {
        os_sleep(RETRY_SECONDS);
    }
}

void trouble_handle(snug_session *session, CacheTrouble trouble, const snug_error *cause) {
    PrefixCache *prefixes = session_prefixes(session);
    const PageStore *store = &prefixes->cache->store;
    if (trouble == TROUBLE_READ) {
        drop_lost_pages(session, cause);
        return;
    }
    /* Idle sequences are in the way only where their pages have nowhere to go. */
    const bool are_in_the_way = trouble == TROUBLE_WRITE || store->spill_folder == NULL;
    if (!are_in_the_way || !prefix_cache_retire(prefixes, false)) {
        (trouble == TROUBLE_WRITE ? end_longest_job : pause_or_wait)(session, cause);
    }
}
