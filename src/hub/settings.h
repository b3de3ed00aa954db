/* The environment variables that huggingface_hub reads, with its defaults. */
#ifndef SNUG_HUB_SETTINGS_H
#define SNUG_HUB_SETTINGS_H

#include "base/ledger.h"
#include "hub/name.h"

/* NULL if the variable is unset or empty. */
const char *settings_get(const char *variable);

/* Replaces a leading "~" by the home folder, and adds `suffix`; empty if there is no home. */
LongText settings_expand(const char *path, const char *suffix);

bool settings_offline(void);
snug_status settings_cache_folder(LongText *path, snug_error *error);
/* Without a slash at its end. */
snug_status settings_endpoint(LongText *endpoint, snug_error *error);
/* Empty if there is none. */
snug_status settings_token(Ledger *ledger, LongText *token, snug_error *error);
/* How long a connection may stay silent. */
long settings_stall_seconds(void);

/* Reads a file that holds one word, such as a token or a commit; empty if there is no file. */
snug_status settings_read_word(Ledger *ledger, const char *path, LongText *word, snug_error *error);

#endif
