/* Reads a chat's messages from standard input, with libedit's line editing in a terminal. */
#ifndef SNUG_CLI_TERMINAL_LINE_INPUT_H
#define SNUG_CLI_TERMINAL_LINE_INPUT_H

#include "base/ledger.h"

/* The memory to plan for libedit, its history, the terminal's description and a short message. */
#define LINE_INPUT_BYTES (3 << 19)

typedef struct LineInput LineInput;

typedef struct InputMessage {
    enum { INPUT_TEXT, INPUT_TOO_LONG, INPUT_NO_MEMORY, INPUT_INTERRUPTED, INPUT_END } kind;
    char *text; /* ends in a NUL, and is valid until the next read */
    size_t length;
} InputMessage;

typedef struct LineInputHooks {
    /* Asks to hold `bytes` in all beyond LINE_INPUT_BYTES, for a long message. */
    bool (*reserve)(void *user, uint64_t bytes);
    void (*on_idle)(void *user); /* called twice a second while nothing arrives */
    void *user;
} LineInputHooks;

/* A message must be shorter than `limit` bytes. Returns NULL if memory runs out. */
LineInput *line_input_open(Ledger *ledger, size_t limit, LineInputHooks hooks);
void line_input_close(LineInput *input);

/* A message continues after a line that ends in a backslash, between two lines of """, and inside a
 * paste. Invalid text is SNUG_BAD_USAGE, and the next message can still be read. */
snug_status line_input_read(LineInput *input, InputMessage *message, snug_error *error);

/* During a read, these two go around a line on standard error, which then stands above the prompt.
 */
void line_input_hide(const LineInput *input);
void line_input_show(const LineInput *input);

#endif
