/* Messages from standard input: edited with libedit in a terminal, and otherwise line by line. */
#ifndef SNUG_CLI_TERMINAL_LINE_INPUT_H
#define SNUG_CLI_TERMINAL_LINE_INPUT_H

#include "cli/encoding.h"

/* For libedit, its history and the terminal's description. */
#define LINE_INPUT_BYTES (3 << 19)

typedef struct LineInput LineInput;

typedef enum InputResult {
    INPUT_MESSAGE,
    INPUT_TOO_LONG,
    INPUT_UNREADABLE,
    INPUT_INTERRUPTED,
    INPUT_END
} InputResult;

/* A message may have `limit` bytes. NULL if memory runs out. */
LineInput *line_input_open(size_t limit);
/* Accepts NULL. */
void line_input_close(LineInput *input);

/* A message goes on after a line that ends in a backslash, between two lines of """, and inside a
 * paste. It ends in a NUL, and belongs to `input` until the next call. INPUT_UNREADABLE sets
 * `error`. */
InputResult line_input_read(LineInput *input, OwnedText *message, snug_error *error);

#endif
