/* The commands of `snug chat` that start with a slash. */
#ifndef SNUG_CLI_CHAT_SLASH_H
#define SNUG_CLI_CHAT_SLASH_H

#include "cli/chat/chat.h"

/* A line that starts with a path, such as /usr/bin, is a message and not a command. */
bool slash_is_command(const char *line);
/* Overwrites parts of `line`. */
snug_status slash_execute(Chat *chat, char *line, snug_error *error);

#endif
