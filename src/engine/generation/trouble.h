/* What jobs do when the KV cache is short of memory or of disk, or loses a page. The session lives
 * through each of these, and at most one job ends. */
#ifndef SNUG_ENGINE_GENERATION_TROUBLE_H
#define SNUG_ENGINE_GENERATION_TROUBLE_H

#include "engine/session.h"

/* Deals with the `trouble` that failed a pass with `cause`, so that the next may run. */
void trouble_handle(snug_session *session, CacheTrouble trouble, const snug_error *cause);

/* Lets paused jobs try again if no other is left, or if they have waited a while. */
void trouble_resume_if_due(snug_session *session);

#endif
