#include "cli/error.h"

#include <stdarg.h>
#include <stdio.h>

void error_set_verbatim(snug_error *error, snug_status status, const char *format, ...) {
    snug_error result = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.message, sizeof result.message, format, arguments);
    va_end(arguments);
    *error = result;
}

ErrorText error_for_user(const snug_error *error) {
    ErrorText shown;
    snprintf(shown.text, sizeof shown.text, "%s", error->message);
    return shown;
}
