/* Tells the caller how far a long step has come. */
#ifndef SNUG_BASE_PROGRESS_H
#define SNUG_BASE_PROGRESS_H

#include "base/error.h"

/* `progress` may be NULL. SNUG_FAILED if the caller cancels the step. */
static inline snug_status progress_report(const snug_progress *progress, const char *step,
                                          uint64_t done, uint64_t total, snug_error *error) {
    if (progress == NULL || progress->report == NULL ||
        progress->report(progress->user, step, done, total)) {
        return SNUG_OK;
    }
    return FAIL(error, SNUG_FAILED, "%s was cancelled", step);
}

#endif
