/* Terminal output: capabilities, escaping of unsafe text, readable figures and a progress bar. */
#ifndef SNUG_CLI_TERMINAL_TERMINAL_H
#define SNUG_CLI_TERMINAL_TERMINAL_H

#include "base/error.h"
#include "base/text_view.h"

#include <stdio.h>

/* Whether `stream` is a terminal, or mpirun forwards it from or to one. */
bool terminal_is_attached(FILE *stream);
/* Whether `stream` is a terminal that understands escape sequences. */
bool terminal_is_interactive(FILE *stream);
bool terminal_has_colour(FILE *stream);
/* Returns the terminal's width in characters, or 80 if the width is unknown. */
int terminal_columns(FILE *stream);

/* Spells out control characters and invalid UTF-8 as \xNN. */
void terminal_print(FILE *stream, const char *text);
/* Like terminal_print, but keeps tabs and newlines and drops carriage returns. */
void terminal_print_prose(FILE *stream, TextView text);
/* Prints a model's output: as prose to a terminal, and byte for byte to a pipe or a file. */
void terminal_print_output(FILE *stream, TextView text);
/* Prints a row of a two-column table on standard output. */
void terminal_row(const char *label, const char *format, ...) PRINTF_LIKE(2);

/* A figure is returned by value, so that `figure_bytes(n).text` can be an argument of printf. */
typedef struct Figure {
    char text[40];
} Figure;

Figure figure_bytes(uint64_t bytes);
Figure figure_count(uint64_t count);
/* Formats a speed as tokens per second or, below one token a second, as seconds per token. */
Figure figure_speed(double tokens_per_second);

/* A progress bar on standard error, drawn only in a terminal and only for steps that take time. */
typedef struct ProgressBar {
    double next_draw; /* the earliest os_seconds for a redraw; 0 before a step's first report */
    bool visible;
} ProgressBar;

/* Draws the ProgressBar `user`, unless it is NULL. Returns false, to cancel, after a signal. */
bool progress_update(void *user, const char *step, uint64_t done, uint64_t total);
void progress_clear(ProgressBar *bar);

/* Draws nothing, and only lets a signal cancel the step. */
extern const snug_progress progress_silent;

#endif
