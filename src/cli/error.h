/* The failures that the program raises itself, and the text that the user gets for any failure. */
#ifndef SNUG_CLI_ERROR_H
#define SNUG_CLI_ERROR_H

#include "base/error.h"

/* Like FAIL, for a message that quotes what the user typed. The message keeps control characters
 * and broken UTF-8, which cli_note and --json then spell out exactly. */
#define FAIL_VERBATIM(error, status, ...)                                                          \
    (error_set_verbatim((error), (status), __VA_ARGS__), (status))
void error_set_verbatim(snug_error *error, snug_status status, const char *format, ...)
    PRINTF_LIKE(3);

/* For an allocation on Cli's ledger, which has no limit, so that only the system can refuse it. */
#define FAIL_OUT_OF_MEMORY(error) FAIL((error), SNUG_FAILED, "out of memory")

typedef struct ErrorText {
    char text[sizeof((snug_error *)0)->message];
} ErrorText;

/* Every error reaches the user through this call, whether on standard error or in JSON. Nothing
 * else in the program shows an error's `message`. */
ErrorText error_for_user(const snug_error *error);

#endif
