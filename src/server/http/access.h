/* Access control: API keys, host names and web origins. */
#ifndef SNUG_SERVER_HTTP_ACCESS_H
#define SNUG_SERVER_HTTP_ACCESS_H

#include "base/hash.h"
#include "server/rejection.h"

#define MAX_KEYS 256
#define GENERATED_KEY_LENGTH 32

typedef struct AccessRules {
    const char *own_host;        /* the name or address that the server listens on */
    const char *hosts, *origins; /* comma-separated lists of what else is allowed, or NULL */
    uint32_t key_count;
    HashDigest key_digests[MAX_KEYS];
} AccessRules;

/* The request headers that access depends on. An absent header is NULL. */
typedef struct AccessHeaders {
    const char *host, *origin, *fetch_site, *authorization;
} AccessHeaders;

/* Adds the keys of a comma-separated list, which error messages call `source`. A list without a key
 * is an error, because it would leave the server open. */
snug_status access_add_keys(AccessRules *rules, const char *list, const char *source,
                            snug_error *error);
snug_status access_add_key_file(AccessRules *rules, const char *path, snug_error *error);
snug_status access_generate_key(AccessRules *rules, char key[GENERATED_KEY_LENGTH + 1],
                                snug_error *error);
snug_status access_check_lists(const AccessRules *rules, snug_error *error);

/* Rejects unknown host names, which DNS rebinding could use, and requests from pages of origins
 * that are not allowed. Without Origin, only the host is checked, unless `starts_work`. */
bool access_check_site(const AccessRules *rules, const AccessHeaders *headers, bool starts_work,
                       Rejection *rejection);
/* If the server has keys, sets `*scope` to a hash of the client's. The prompt cache outlives the
 * server, so the key's place in the list would not do. */
bool access_check_key(const AccessRules *rules, const AccessHeaders *headers, uint64_t *scope,
                      Rejection *rejection);
/* Returns whether `rules->origins` lets pages from `origin` read responses. Accepts NULL. */
bool access_allows_origin(const AccessRules *rules, const char *origin);

#endif
