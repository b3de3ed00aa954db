/* Admission and preemption: which jobs get the session's sequences and KV cache pages. A cache that
 * spills has pages for all. In one that cannot, a job reserves those of its prompt and of a short
 * answer, whatever its limit on tokens, and asks for more as it goes. */
#ifndef SNUG_ENGINE_GENERATION_ADMISSION_H
#define SNUG_ENGINE_GENERATION_ADMISSION_H

#include "engine/session.h"

/* Starts a job for a prompt, reusing any cached prefix, or returns NULL if there is no room now.
 * Call session_begin_use first. */
snug_job *admission_admit(snug_session *session, const int32_t *prompt, uint32_t count,
                          const snug_generate_options *options);
/* Frees a job's sequence and reservation. Unless the job is private, its tokens stay cached. */
void admission_release(snug_job *job);

/* Before a job's prefill begins, reuses what other jobs have evaluated since it was admitted. */
void admission_refresh_prefix(snug_job *job);

/* Whether a job that has not begun could reuse more once `other` has got further, and at least a
 * page more than when it was admitted. */
bool admission_gains_from(const snug_job *job, const snug_job *other);

/* Empties a job's sequence. The job must reserve its pages anew, since it no longer shares any. */
void admission_preempt(snug_job *job);
/* Grants pages to jobs that have outgrown their reservations, the oldest first. If all jobs wait
 * for each other, the youngest is preempted, and recomputes its tokens when there is room. */
void admission_grant_pages(snug_session *session);

/* Evicts cached prefixes until the pool has the pages that these spans are about to take. */
void admission_make_room(snug_session *session, const Span *spans, uint32_t count);

/* The pages that all jobs have reserved, with shared pages counted once. */
uint32_t admission_reserved_pages(const snug_session *session);

#endif
