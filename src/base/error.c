#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

static void replace_unprintable(char *text) {
    utf8proc_uint8_t *at = (utf8proc_uint8_t *)text;
    utf8proc_ssize_t left = (utf8proc_ssize_t)strlen(text);
    while (left > 0) {
        utf8proc_int32_t point;
        utf8proc_ssize_t length = utf8proc_iterate(at, left, &point);
        if (length <= 0 || point < 0x20 || (point >= 0x7F && point < 0xA0)) {
            *at = '?';
            length = 1;
        }
        at += length;
        left -= length;
    }
}

void error_set(snug_error *error, snug_status status, const char *format, ...) {
    if (error == NULL) {
        return;
    }
    /* Through a copy, because an argument may be the old message. */
    char message[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    replace_unprintable(message);
    error->status = status;
    memcpy(error->message, message, strlen(message) + 1);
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
    error_set(error, error->status, "%s: %s", context, error->message);
}
