/* Statuses with messages. A message names the cause, the numbers and the fix. */
#ifndef SNUG_BASE_ERROR_H
#define SNUG_BASE_ERROR_H

#include "snug.h"

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* `error` may be NULL. Control characters and broken UTF-8 become '?': names come from files. */
void error_set(snug_error *error, snug_status status, const char *format, ...) PRINTF_LIKE(3);

/* Puts "<context>: " before the message that is there. */
void error_prefix(snug_error *error, const char *format, ...) PRINTF_LIKE(2);

/* A macro, so that the static analyser sees which status comes back. */
#define FAIL(error, status, ...) (error_set((error), (status), __VA_ARGS__), (status))

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const snug_status tried = (call);                                                          \
        if (tried != SNUG_OK) {                                                                    \
            return tried;                                                                          \
        }                                                                                          \
    } while (0)

#endif
