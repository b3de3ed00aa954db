/* One revision of a repository on the hub, with its place in the cache. */
#ifndef SNUG_HUB_REPOSITORY_H
#define SNUG_HUB_REPOSITORY_H

#include "hub/cache.h"
#include "hub/http.h"

typedef struct Repository {
    Ledger *ledger;
    HubName name;
    HubCache cache;
    Listing listing;
    const snug_progress *progress; /* or NULL */
    Http *client;                  /* NULL until repository_list */
} Repository;

/* Creates the object, without touching the network or the disk. */
snug_status repository_create(Ledger *ledger, const HubName *name, const snug_progress *progress,
                              Repository **created, snug_error *error);
/* Accepts NULL. */
void repository_free(Repository *repository);

/* Asks the hub for the revision's commit and files. */
snug_status repository_list(Repository *repository, snug_error *error);
/* Asks for a file's size and hash. */
snug_status repository_describe(Repository *repository, ListedFile *entry, snug_error *error);
/* Sends `request` for a file after repository_describe. Its path and file_bytes are filled in here.
 */
snug_status repository_read(Repository *repository, const ListedFile *entry, HttpRequest request,
                            snug_error *error);

#endif
