/* What a terminal can do, and text that is safe to show on one. */
#ifndef SNUG_CLI_TERMINAL_TERMINAL_H
#define SNUG_CLI_TERMINAL_TERMINAL_H

#include <stdbool.h>
#include <stdio.h>

/* Whether `stream` is a terminal, or mpirun forwards it from or to one. */
bool terminal_is_attached(FILE *stream);
/* Whether `stream` is a terminal that understands escape sequences. */
bool terminal_is_interactive(FILE *stream);
bool terminal_has_colour(FILE *stream);
int terminal_columns(FILE *stream);

/* Spells out control characters and invalid UTF-8 as \xNN. */
void terminal_print(FILE *stream, const char *text);
/* The same for running text, whose tabs and line ends are kept. */
void terminal_print_prose(FILE *stream, const char *text, size_t length);
/* A row of a two-column table on standard output. */
__attribute__((format(printf, 2, 3))) void terminal_row(const char *label, const char *format, ...);

#endif
