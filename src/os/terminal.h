/* The standard streams, and the terminal behind them. */
#ifndef SNUG_OS_TERMINAL_H
#define SNUG_OS_TERMINAL_H

#include "os/file.h"

#include <stdio.h>

/* The handle behind stdin, stdout or stderr. The caller must not close it. */
OsFile os_stdio_file(FILE *stream);
/* Call this first in main. If a standard stream is closed, the next file to be opened would take
 * its place. This fills the place with a handle whose reads and writes fail. */
void os_stdio_reserve(void);
/* Keeps other threads from using `stream` until os_stdio_unlock. */
void os_stdio_lock(FILE *stream);
void os_stdio_unlock(FILE *stream);

/* Whether `file` itself is a terminal. Under mpirun, use os_stream_reaches_terminal instead. */
bool os_file_is_terminal(OsFile file);
/* The terminal's width in characters, or 0 if it is unknown. */
unsigned os_terminal_columns(OsFile file);
/* Gives the C library the user's character locale if that is UTF-8, and C.UTF-8 otherwise. */
void os_use_utf8_locale(void);

#endif
