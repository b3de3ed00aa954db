#include "server/rejection.h"

#include <stdarg.h>
#include <stdio.h>

void rejection_set(Rejection *rejection, unsigned status, const char *code, const char *parameter,
                   const char *format, ...) {
    *rejection = (Rejection){.status = status, .code = code};
    (void)snprintf(rejection->parameter, sizeof rejection->parameter, "%s",
                   parameter ? parameter : "");
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(rejection->cause.message, sizeof rejection->cause.message, format, arguments);
    va_end(arguments);
}

void rejection_set_busy(Rejection *rejection, const char *what) {
    rejection_set(rejection, 429, "rate_limit_exceeded", NULL,
                  "the server is busy: %s. Try again shortly", what);
}

void rejection_set_unavailable(Rejection *rejection) {
    rejection_set(rejection, 503, "model_unavailable", NULL,
                  "the model's files have changed, or cannot be read; the server's log has the "
                  "cause. Try again shortly");
}

void rejection_set_from(Rejection *rejection, const snug_error *error) {
    if (error->status == SNUG_NO_FIT) {
        rejection_set(rejection, 413, "request_too_large", NULL,
                      "the request needs more memory than the server has planned for one. Shorten "
                      "it, or raise --max-body (%s)",
                      error->message);
    } else if (error->status == SNUG_FAILED) {
        rejection_set(rejection, 500, "server_error", NULL, "%s", error->message);
    } else {
        rejection_set(rejection, 400, "invalid_request", NULL, "%s", error->message);
    }
}

static const char *type_of(unsigned status) {
    if (status >= 500) {
        return "server_error";
    }
    return status == 429 ? "rate_limit_error" : "invalid_request_error";
}

void rejection_write(const Rejection *rejection, Window *out) {
    put(out, "{\"error\":{\"message\":");
    put_string(out, rejection->cause.message);
    put_format(out, ",\"type\":\"%s\",\"param\":", type_of(rejection->status));
    put_string(out, rejection->parameter[0] != '\0' ? rejection->parameter : NULL);
    put_format(out, ",\"code\":\"%s\"", rejection->code);
    if (rejection->prompt_tokens != 0) {
        put_format(out, ",\"prompt_tokens\":%zu,\"context_tokens\":%zu", rejection->prompt_tokens,
                   rejection->context_tokens);
    }
    put(out, "}}");
}
