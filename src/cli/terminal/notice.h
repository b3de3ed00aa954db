#ifndef SNUG_CLI_TERMINAL_NOTICE_H
#define SNUG_CLI_TERMINAL_NOTICE_H

/* The callback of snug_notices, for the Cli `user`. It is cli_note for a line that may come at any
 * moment: in the middle of an answer, or while the user types. */
void cli_say_notice(void *user, const char *message);

#endif
