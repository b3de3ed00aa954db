#include "server/rejection.h"

#include <stdarg.h>
#include <stdio.h>

#define ROW(kind, http_status, code) [kind] = {http_status, code},
static const struct {
    unsigned http_status;
    const char *code;
} kinds[] = {REJECTION_KINDS(ROW)};

void rejection_set(Rejection *rejection, RejectionKind kind, const char *parameter,
                   const char *format, ...) {
    *rejection = (Rejection){kind, kinds[kind].http_status, .code = kinds[kind].code};
    (void)snprintf(rejection->parameter, sizeof rejection->parameter, "%s",
                   parameter ? parameter : "");
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(rejection->message, sizeof rejection->message, format, arguments);
    va_end(arguments);
}

void rejection_set_unavailable(Rejection *rejection) {
    rejection_set(rejection, REJECTED_MODEL_UNAVAILABLE, NULL,
                  "the model's files have changed, or cannot be read; the server's log has the "
                  "cause. Try again shortly");
}
