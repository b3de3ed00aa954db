#include "base/error.h"

#include "base/utf8.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void replace_unprintable(char *text) {
    const size_t length = strlen(text);
    for (size_t at = 0; at < length;) {
        const Utf8Char next = utf8_read(text + at, length - at);
        if (next.code < 0x20 || (next.code >= 0x7F && next.code < 0xA0)) {
            text[at++] = '?';
        } else {
            at += next.length;
        }
    }
}

void error_set(snug_error *error, snug_status status, const char *format, ...) {
    if (error == NULL) {
        return;
    }
    /* The message is built in a copy, because an argument may point to the old message. */
    char message[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    replace_unprintable(message);
    error->status = status;
    error->is_damaged = false;
    memcpy(error->message, message, strlen(message) + 1);
}

void notice_say(snug_notices notices, const char *format, ...) {
    if (notices.say == NULL) {
        return;
    }
    char message[sizeof((snug_error){0}).message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    replace_unprintable(message);
    notices.say(notices.user, message);
}

void error_prefix(snug_error *error, const char *format, ...) {
    if (error == NULL) {
        return;
    }
    char context[sizeof error->message / 2];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    const bool is_damaged = error->is_damaged;
    error_set(error, error->status, "%s: %s", context, error->message);
    error->is_damaged = is_damaged;
}
