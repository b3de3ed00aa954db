/* The server's log. The code that starts the server decides where the lines go. */
#ifndef SNUG_SERVER_LOG_H
#define SNUG_SERVER_LOG_H

#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

typedef struct ServerLog {
    void (*write_line)(void *user, const char *line); /* both of the server's threads call it */
    void *user;
} ServerLog;

PRINTF_LIKE(2) static inline void server_log(ServerLog log, const char *format, ...) {
    char line[sizeof(snug_error) + 256];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    log.write_line(log.user, line);
}

#endif
