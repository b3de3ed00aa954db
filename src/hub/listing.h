/* The files of one revision of a repository, and the choice of those that a model needs. */
#ifndef SNUG_HUB_LISTING_H
#define SNUG_HUB_LISTING_H

#include "base/arena.h"
#include "base/file.h"
#include "hub/name.h"

#define LISTING_MAX_FILES 200000

/* A model is complete without the file that has ROLE_DRAFT_HEAD. */
typedef enum FileRole { ROLE_UNUSED, ROLE_SETTINGS, ROLE_WEIGHTS, ROLE_DRAFT_HEAD } FileRole;

/* The state of the cached copy of a file. A copy of the wrong size counts as missing. */
typedef enum CopyState { COPY_TRUSTED, COPY_MISSING, COPY_DAMAGED } CopyState;

typedef struct ListedFile {
    const char *name; /* comes first, for compare_names */
    FileRole role;
    CopyState state;
    uint64_t size;                /* the size and the hash are unknown until the hub is asked */
    char hash[SHA256_DIGITS + 1]; /* SHA-256 of the content, or git's SHA-1 of the blob */
} ListedFile;

static inline bool listed_file_is_needed(const ListedFile *entry) {
    return entry->role == ROLE_SETTINGS || entry->role == ROLE_WEIGHTS;
}

typedef struct Listing {
    Arena arena;
    Buffer storage;
    ListedFile *files;
    size_t count;
    const char *gguf;  /* the chosen GGUF file or its first part; NULL for a folder of files */
    const char *index; /* the file that names the shards; NULL if there are none */
} Listing;

Listing listing_empty(Ledger *ledger);
void listing_release(Listing *listing);

/* Silently skips a name for which hub_path_is_safe is false. */
snug_status listing_add(Listing *listing, const char *name, snug_error *error);
/* Returns NULL if the file is absent. Call this only after listing_choose has sorted the files. */
ListedFile *listing_find(const Listing *listing, const char *name);

/* Sets the FileRole of each file that the model needs, except for shards that an index names. */
snug_status listing_choose(Listing *listing, const char *tag, bool needs_weights,
                           snug_error *error);
/* Marks as ROLE_WEIGHTS the shards named by `listing->index`, read from the folder `snapshot`. */
snug_status listing_choose_shards(Listing *listing, const char *snapshot, snug_error *error);
bool listing_has_tokenizer(const Listing *listing);

#endif
