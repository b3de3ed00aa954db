/* One revision of a repository on the hub, with its place in the cache. */
#ifndef SNUG_HUB_REPOSITORY_H
#define SNUG_HUB_REPOSITORY_H

#include "hub/cache.h"
#include "hub/http.h"

typedef struct repository {
    ledger *book;
    hub_name name;
    cache store;
    listing all;
    const snug_progress *progress; /* or NULL */
    http *client;                  /* NULL until repository_list */
} repository;

/* Touches neither the network nor the disk. */
snug_status repository_create(ledger *book, const hub_name *name, const snug_progress *progress,
                              repository **created, snug_error *error);
/* Accepts NULL. */
void repository_free(repository *source);

/* Asks the hub for the revision's commit and files. */
snug_status repository_list(repository *source, snug_error *error);
/* Asks for a file's size and hash. */
snug_status repository_describe(repository *source, listed_file *entry, snug_error *error);
/* Sends `request` for a file that was described; its path and file_bytes are filled in here. */
snug_status repository_read(repository *source, const listed_file *entry, http_request request,
                            snug_error *error);

#endif
