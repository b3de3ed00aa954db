/* One revision of a repository on the hub, with its place in the cache. */
#ifndef SNUG_HUB_REPOSITORY_H
#define SNUG_HUB_REPOSITORY_H

#include "hub/cache.h"
#include "hub/http.h"

/* The bytes [start, end) of a remote file, which were read ahead. */
typedef struct ReadWindow {
    const ListedFile *file; /* NULL if the window is empty */
    uint64_t start, end;
    Buffer bytes;
} ReadWindow;

typedef struct Repository {
    Folder folder;       /* set by repository_open_remote; comes first, for casts */
    const char *prefix;  /* the path of `folder` in the repository, ending in a slash, or empty */
    ReadWindow window;   /* shared by all files of `folder` */
    uint32_t references; /* the creator, the open folder and each of its open files hold one */
    HubName name;
    HubCache cache;
    Listing listing;
    Http client; /* opened by repository_list */
} Repository;

/* Creates a repository with one reference, without touching the network or the disk. */
snug_status repository_create(Ledger *ledger, const HubName *name, const snug_progress *progress,
                              Repository **created, snug_error *error);
void repository_release(Repository *repository);

/* Asks the hub for the revision's commit and files. */
snug_status repository_list(Repository *repository, snug_error *error);
/* Asks for a file's size and hash. */
snug_status repository_describe(Repository *repository, ListedFile *entry, snug_error *error);
/* Fills in `request`'s path and file_bytes, and sends it. Call repository_describe first. */
snug_status repository_read(Repository *repository, const ListedFile *entry, HttpRequest request,
                            snug_error *error);

/* Opens the chosen files as a folder. Those that are not cached are read by range requests. */
snug_status repository_open_remote(Repository *repository, Location *location, snug_error *error);

#endif
