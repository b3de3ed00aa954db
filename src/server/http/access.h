/* Who may ask: API keys, host names and web origins. */
#ifndef SNUG_SERVER_HTTP_ACCESS_H
#define SNUG_SERVER_HTTP_ACCESS_H

#include "base/hash.h"
#include "server/rejection.h"

#define MAX_KEYS 256
#define MADE_KEY_LENGTH 32

/* The lists are separated by commas, and may be NULL. */
typedef struct AccessRules {
    const char *own_host, *hosts, *origins;
    uint32_t key_count;
    HashDigest key_digests[MAX_KEYS];
} AccessRules;

/* A request's headers; NULL where it has none. */
typedef struct Credentials {
    const char *host, *origin, *fetch_site, *authorization;
} Credentials;

/* `source` is for messages. A list without a key is an error, since it would open the server. */
snug_status access_add_keys(AccessRules *rules, const char *list, const char *source,
                            snug_error *error);
snug_status access_add_key_file(AccessRules *rules, const char *path, snug_error *error);
/* Adds a random key, and writes it to `key`. */
snug_status access_make_key(AccessRules *rules, char key[MADE_KEY_LENGTH + 1], snug_error *error);
snug_status access_check_lists(const AccessRules *rules, snug_error *error);

/* A page can reach this machine under a name of its own, so unknown names are refused. */
bool access_check_host(const AccessRules *rules, const Credentials *credentials,
                       Rejection *rejection);
/* `works` is for requests that do more than fetch. */
bool access_check_origin(const AccessRules *rules, const Credentials *credentials, bool works,
                         Rejection *rejection);
/* Sets `*key` to the number of the key that matched, counted from 1. */
bool access_check_key(const AccessRules *rules, const Credentials *credentials, uint32_t *key,
                      Rejection *rejection);
/* Whether another origin has been allowed to read responses. */
bool access_shares_with(const AccessRules *rules, const char *origin);

#endif
