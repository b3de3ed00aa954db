/* Who gets the session's sequences and pages. A job with a limit reserves its pages when it
 * starts, so it never waits. What ended jobs left behind is reused, and dropped only when a page is
 * needed. */
#ifndef SNUG_ENGINE_ADMISSION_H
#define SNUG_ENGINE_ADMISSION_H

#include "engine/job.h"

/* A busy job whose sequence has the prompt's tokens, evaluated as far as the cache had them; or
 * NULL if there is no room now. */
snug_job *admission_admit(snug_session *session, const int32_t *prompt, uint32_t count,
                          const snug_generate_options *options);

/* Takes over what other jobs have evaluated of the prompt since this one was admitted. */
void admission_catch_up(snug_job *job);

/* Gives pages to the jobs that have outgrown their reservations, oldest first. If they only wait
 * for each other, the youngest gives up its pages, and starts over when there is room. */
void admission_extend(snug_session *session);

/* Frees the pages that these spans of busy jobs are about to take. */
void admission_make_room(snug_session *session, const Span *spans, uint32_t count);

uint32_t admission_reserved_pages(const snug_session *session);

/* Empties every sequence for a caller that wants the runtime to itself. Fails while a job is busy.
 */
snug_status admission_clear(snug_session *session, snug_error *error);

#endif
