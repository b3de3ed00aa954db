/* The files of one revision of a repository, and the choice of those that a model needs. */
#ifndef SNUG_HUB_LISTING_H
#define SNUG_HUB_LISTING_H

#include "base/arena.h"
#include "base/file.h"
#include "hub/name.h"

#define LISTING_MAX_FILES 200000

typedef enum file_role { ROLE_UNUSED, ROLE_SETTINGS, ROLE_WEIGHTS } file_role;

/* The snapshot's copy of a file. One of the wrong size counts as missing. */
typedef enum copy_state { COPY_TRUSTED, COPY_MISSING, COPY_DAMAGED } copy_state;

typedef struct listed_file {
    const char *name;
    file_role role;
    copy_state state;
    uint64_t size;                /* these two are known once the hub has been asked */
    char hash[SHA256_DIGITS + 1]; /* SHA-256 of the content, or git's SHA-1 of the blob */
} listed_file;

/* Start one with listing_empty. */
typedef struct listing {
    arena names;
    buffer storage;
    listed_file *files;
    size_t count;
    const char *gguf;  /* the chosen GGUF file or its first part; NULL for a folder of files */
    const char *index; /* the file that names the shards; NULL if there are none */
} listing;

listing listing_empty(ledger *book);
void listing_release(listing *all);

/* Leaves out a name that is not safe. */
snug_status listing_add(listing *all, const char *name, snug_error *error);
/* NULL if it is absent. Only after listing_choose. */
listed_file *listing_find(const listing *all, const char *name);

/* Gives roles to all the files needed, but for the shards of an index. */
snug_status listing_choose(listing *all, const char *tag, bool needs_weights, snug_error *error);
/* Adds those, from the index in the local folder `snapshot`. */
snug_status listing_choose_shards(listing *all, const char *snapshot, snug_error *error);
bool listing_has_tokenizer(const listing *all);

#endif
