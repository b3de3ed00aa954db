#include "server/rejection.h"

#include <stdarg.h>
#include <stdio.h>

void rejection_set(rejection *why, unsigned status, const char *code, const char *parameter,
                   const char *format, ...) {
    *why = (rejection){.status = status, .code = code};
    (void)snprintf(why->parameter, sizeof why->parameter, "%s", parameter ? parameter : "");
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(why->cause.message, sizeof why->cause.message, format, arguments);
    va_end(arguments);
}

void rejection_set_busy(rejection *why, const char *what) {
    rejection_set(why, 429, "rate_limit_exceeded", NULL,
                  "the server is busy: %s. Try again shortly", what);
}

void rejection_set_unavailable(rejection *why) {
    rejection_set(why, 503, "model_unavailable", NULL,
                  "the model's files have changed, or cannot be read; the server's log has the "
                  "cause. Try again shortly");
}

void rejection_set_from(rejection *why, const snug_error *error) {
    if (error->status == SNUG_NO_FIT) {
        rejection_set(why, 413, "request_too_large", NULL,
                      "the request needs more memory than the server has planned for one. Shorten "
                      "it, or raise --max-body (%s)",
                      error->message);
    } else if (error->status == SNUG_FAILED) {
        rejection_set(why, 500, "server_error", NULL, "%s", error->message);
    } else {
        rejection_set(why, 400, "invalid_request", NULL, "%s", error->message);
    }
}

static const char *type_of(unsigned status) {
    if (status >= 500) {
        return "server_error";
    }
    return status == 429 ? "rate_limit_error" : "invalid_request_error";
}

void rejection_write(const rejection *why, window *out) {
    put(out, "{\"error\":{\"message\":");
    put_string(out, why->cause.message);
    put_format(out, ",\"type\":\"%s\",\"param\":", type_of(why->status));
    put_string(out, why->parameter[0] != '\0' ? why->parameter : NULL);
    put_format(out, ",\"code\":\"%s\"", why->code);
    if (why->prompt_tokens != 0) {
        put_format(out, ",\"prompt_tokens\":%zu,\"context_tokens\":%zu", why->prompt_tokens,
                   why->context_tokens);
    }
    put(out, "}}");
}
