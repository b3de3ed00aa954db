/* Text written past a window, which keeps only the bytes that fall inside it. Writing the same text
 * again past a later window gives the rest, so no response is ever held whole. */
#ifndef SNUG_SERVER_HTTP_WINDOW_H
#define SNUG_SERVER_HTTP_WINDOW_H

#include "base/error.h"

typedef struct Window {
    char *data;
    size_t capacity;
    size_t start;  /* where in the text `data` begins */
    size_t length; /* of all that was written */
} Window;

void put_bytes(Window *out, const char *bytes, size_t length);
void put(Window *out, const char *text);
/* For up to 255 bytes. */
void put_format(Window *out, const char *format, ...) PRINTF_LIKE(2);

/* The inside of a JSON string. A byte that is not UTF-8 is spelled out as the text \xNN. */
void put_escaped(Window *out, const char *text, size_t length);
/* A JSON string, or null. */
void put_string(Window *out, const char *text);

#endif
