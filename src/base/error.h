/* Sets and passes on errors. An error's message names the cause, the numbers and the fix. */
#ifndef SNUG_BASE_ERROR_H
#define SNUG_BASE_ERROR_H

#include "snug.h"

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Sets `error`, which may be NULL. Control characters and invalid UTF-8 become '?', because a
 * message may quote names from an untrusted file. */
void error_set(snug_error *error, snug_status status, const char *format, ...) PRINTF_LIKE(3);

/* Puts "<context>: " before the current message. */
void error_prefix(snug_error *error, const char *format, ...) PRINTF_LIKE(2);

/* Tells the caller's `notices`, if it listens. The message is cleaned as an error's is. */
void notice_say(snug_notices notices, const char *format, ...) PRINTF_LIKE(2);

/* Sets the error and yields `status`. As a macro, it lets the static analyser see the result. */
#define FAIL(error, status, ...) (error_set((error), (status), __VA_ARGS__), (status))

/* Sets the error's `is_damaged`, which error_set clears and error_prefix keeps. */
static inline snug_status error_mark_damaged(snug_error *error) {
    if (error != NULL) {
        error->is_damaged = true;
    }
    return SNUG_BAD_MODEL;
}

/* Like FAIL with SNUG_BAD_MODEL, but also sets `error->is_damaged`. */
#define FAIL_CORRUPT(error, ...)                                                                   \
    (error_set((error), SNUG_BAD_MODEL, __VA_ARGS__), error_mark_damaged(error))

/* Returns from the calling function if `call` fails. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        const snug_status tried = (call);                                                          \
        if (tried != SNUG_OK) {                                                                    \
            return tried;                                                                          \
        }                                                                                          \
    } while (0)

/* Tells the caller's `progress`, which may be NULL, how far a long step has come. Returns
 * SNUG_FAILED if the caller cancels the step. */
static inline snug_status progress_report(const snug_progress *progress, const char *step,
                                          uint64_t done, uint64_t total, snug_error *error) {
    if (progress == NULL || progress->report == NULL ||
        progress->report(progress->user, step, done, total)) {
        return SNUG_OK;
    }
    return FAIL(error, SNUG_FAILED, "%s was cancelled", step);
}

#endif
