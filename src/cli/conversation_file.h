/* A saved conversation, which is an OpenAI request with a name and a version. */
#ifndef SNUG_CLI_CONVERSATION_FILE_H
#define SNUG_CLI_CONVERSATION_FILE_H

#include "cli/conversation.h"

#define CONVERSATION_FORMAT "snug-chat"
#define CONVERSATION_VERSION "1"

/* Leaves what is at `path` as it was if it fails. With `asks_twice`, it replaces a chat other than
 * that of `talk->file` only at the second call. */
snug_status conversation_save(Conversation *conversation, const char *path, bool asks_twice,
                              snug_error *error);
/* Leaves `conversation` as it was if it fails. Meanwhile it holds a second conversation. */
snug_status conversation_load(Conversation *conversation, const char *path, snug_error *error);
/* Whether the file names itself a saved conversation, and would load. */
bool conversation_is_saved_at(const char *path);

#endif
