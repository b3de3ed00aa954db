/* The environment variables that huggingface_hub reads, with its defaults. */
#ifndef SNUG_HUB_ENVIRONMENT_H
#define SNUG_HUB_ENVIRONMENT_H

#include "base/ledger.h"
#include "hub/name.h"

/* Returns NULL if the variable is unset or empty. */
const char *hub_env_get(const char *variable);

/* Replaces a leading "~" by the home folder, and adds `suffix`; empty if there is no home. */
LongText hub_env_expand(const char *path, const char *suffix);

bool hub_env_offline(void);
snug_status hub_env_cache_folder(LongText *path, snug_error *error);
/* The hub's address, without a final slash. */
snug_status hub_env_endpoint(LongText *endpoint, snug_error *error);
/* The user's access token, or an empty text if there is none. */
snug_status hub_env_token(Ledger *ledger, LongText *token, snug_error *error);
/* How long a connection may stay silent. */
long hub_env_stall_seconds(void);

/* Reads a file that holds one word, such as a token or a commit; empty if there is no file. */
snug_status hub_env_read_word(Ledger *ledger, const char *path, LongText *word, snug_error *error);

#endif
