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

void rejection_set_busy(Rejection *rejection, const char *reason) {
    rejection_set(rejection, REJECTED_BUSY, NULL, "the server is busy: %s. Try again shortly",
                  reason);
}

void rejection_set_unavailable(Rejection *rejection) {
    rejection_set(rejection, REJECTED_MODEL_UNAVAILABLE, NULL,
                  "the model's files have changed, or cannot be read; the server's log has the "
                  "cause. Try again shortly");
}

void rejection_set_from_error(Rejection *rejection, const snug_error *error) {
    if (error->status == SNUG_NO_FIT) {
        rejection_set(rejection, REJECTED_TOO_LARGE, NULL,
                      "the request needs more memory than the server has planned for one. Shorten "
                      "it, or raise --max-body (%s)",
                      error->message);
    } else {
        rejection_set(rejection,
                      error->status == SNUG_FAILED ? REJECTED_SERVER_ERROR
                                                   : REJECTED_INVALID_REQUEST,
                      NULL, "%s", error->message);
    }
}
