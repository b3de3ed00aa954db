/* Prints the help, the man page and the completion scripts from the tables. */
#ifndef SNUG_CLI_ARGS_HELP_H
#define SNUG_CLI_ARGS_HELP_H

#include "cli/args/options.h"

/* `command` is NULL for the list of commands. */
void help_print(const CliCommand *command);
void help_print_man_page(void);
/* `shell` is bash, zsh or fish. */
void help_print_completion(const char *shell);

#endif
