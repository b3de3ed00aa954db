/* One repository's folder in the cache that huggingface_hub keeps:
 *
 *   .locks/models--owner--name/HASH.lock
 *   models--owner--name/blobs/HASH, and HASH.incomplete while it arrives
 *                      /snapshots/COMMIT/FILE, a link to a blob
 *                      /refs/BRANCH, which holds a commit
 *                      /.snug/COMMIT, ours alone: the names of all the revision's files
 */
#ifndef SNUG_HUB_CACHE_H
#define SNUG_HUB_CACHE_H

#include "hub/listing.h"

typedef struct cache {
    ledger *book;
    long_text folder, locks;
    char commit[COMMIT_DIGITS + 1]; /* the revision in hand; empty if none is known */
} cache;

/* Touches nothing on the disk. */
snug_status cache_init(cache *store, ledger *book, const hub_name *name, snug_error *error);
/* Sets `commit` from a commit, or from a branch or tag that was seen before. */
void cache_resolve(cache *store, const char *revision);

long_text cache_snapshot(const cache *store);
long_text cache_file(const cache *store, const char *name);
long_text cache_blob(const cache *store, const listed_file *entry, const char *suffix);

/* The name of the blob that a file of the snapshot links to; empty if it is no such link. */
long_text cache_linked_hash(const cache *store, const char *name);

/* Opens the model if the snapshot has all of it. When `strict` is false, it does without a
 * tokenizer, and chooses among the files that are there rather than those that the hub has. */
snug_status cache_open(const cache *store, const char *tag, bool needs_weights, bool strict,
                       location *found, snug_error *error);
/* Checks the model's files against the hashes that name their blobs, without the hub. */
snug_status cache_verify(const cache *store, const char *tag, const snug_progress *progress,
                         snug_error *error);
/* Opens the files that were chosen from `all`. */
snug_status cache_open_chosen(const cache *store, const listing *all, location *found,
                              snug_error *error);

/* Puts a finished blob in the snapshot. */
snug_status cache_link(const cache *store, const listed_file *entry, snug_error *error);
/* Starts the snapshot, and notes the listing, by which cache_open knows when it is complete. */
void cache_begin(const cache *store, const listing *all);
/* Records that the branch or tag `revision` now means `commit`. */
snug_status cache_move_ref(const cache *store, const char *revision, snug_error *error);

/* SNUG_OK if the errno value `code` is 0. */
snug_status cache_check_write(int code, const char *path, snug_error *error);

/* Whether `path` is such a folder; then `store` is set to its main or only snapshot. */
bool cache_recognise(cache *store, ledger *book, const char *path);
/* The name that stands for this snapshot, or for a GGUF file in it; empty for any other path. */
long_text cache_name_of(ledger *book, const char *path);

#endif
