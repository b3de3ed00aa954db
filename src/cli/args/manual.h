/* The man page and the shells' completion scripts, printed from the tables that parse the flags. */
#ifndef SNUG_CLI_ARGS_MANUAL_H
#define SNUG_CLI_ARGS_MANUAL_H

void manual_print(void);
/* `shell` is bash, zsh or fish. */
void completion_print(const char *shell);

#endif
