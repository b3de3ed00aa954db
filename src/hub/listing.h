/* The files of one revision of a repository, and the choice of those that a model needs. */
#ifndef SNUG_HUB_LISTING_H
#define SNUG_HUB_LISTING_H

#include "base/arena.h"
#include "base/file.h"
#include "hub/name.h"

#define LISTING_MAX_FILES 200000

typedef enum FileRole { ROLE_UNUSED, ROLE_SETTINGS, ROLE_WEIGHTS } FileRole;

/* The snapshot's copy of a file. One of the wrong size counts as missing. */
typedef enum CopyState { COPY_TRUSTED, COPY_MISSING, COPY_DAMAGED } CopyState;

typedef struct ListedFile {
    const char *name;
    FileRole role;
    CopyState state;
    uint64_t size;                /* these two are known once the hub has been asked */
    char hash[SHA256_DIGITS + 1]; /* SHA-256 of the content, or git's SHA-1 of the blob */
} ListedFile;

/* Start one with listing_empty. */
typedef struct Listing {
    Arena names;
    Buffer storage;
    ListedFile *files;
    size_t count;
    const char *gguf;  /* the chosen GGUF file or its first part; NULL for a folder of files */
    const char *index; /* the file that names the shards; NULL if there are none */
} Listing;

Listing listing_empty(Ledger *ledger);
void listing_release(Listing *listing);

/* Leaves out a name that is not safe. */
snug_status listing_add(Listing *listing, const char *name, snug_error *error);
/* NULL if it is absent. Only after listing_choose. */
ListedFile *listing_find(const Listing *listing, const char *name);

/* Gives roles to all the files needed, but for the shards of an index. */
snug_status listing_choose(Listing *listing, const char *tag, bool needs_weights,
                           snug_error *error);
/* Adds those, from the index in the local folder `snapshot`. */
snug_status listing_choose_shards(Listing *listing, const char *snapshot, snug_error *error);
bool listing_has_tokenizer(const Listing *listing);

#endif
