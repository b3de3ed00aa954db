/* Messages from standard input: edited with libedit in a terminal, and otherwise line by line. */
#ifndef SNUG_CLI_TERMINAL_LINE_INPUT_H
#define SNUG_CLI_TERMINAL_LINE_INPUT_H

#include "cli/encoding.h"

/* For libedit, its history and the terminal's description. */
#define LINE_INPUT_BYTES (3 << 19)

typedef struct line_input line_input;

typedef enum input_result {
    INPUT_MESSAGE,
    INPUT_TOO_LONG,
    INPUT_UNREADABLE,
    INPUT_INTERRUPTED,
    INPUT_END
} input_result;

/* A message may have `limit` bytes. NULL if memory runs out. */
line_input *line_input_open(size_t limit);
/* Accepts NULL. */
void line_input_close(line_input *input);

/* A message goes on after a line that ends in a backslash, between two lines of """, and inside a
 * paste. It ends in a NUL, and belongs to `input` until the next call. INPUT_UNREADABLE sets
 * `error`. */
input_result line_input_read(line_input *input, owned_text *message, snug_error *error);

#endif
