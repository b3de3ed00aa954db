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

typedef struct HubCache {
    Ledger *ledger;
    LongText folder, locks;
    char commit[COMMIT_DIGITS + 1]; /* the revision in hand; empty if none is known */
} HubCache;

/* Touches nothing on the disk. */
snug_status cache_init(HubCache *cache, Ledger *ledger, const HubName *name, snug_error *error);
/* Sets `commit` from a commit, or from a branch or tag that was seen before. */
void cache_resolve(HubCache *cache, const char *revision);

LongText cache_snapshot(const HubCache *cache);
LongText cache_file(const HubCache *cache, const char *name);
LongText cache_blob(const HubCache *cache, const ListedFile *entry, const char *suffix);

/* The name of the blob that a file of the snapshot links to; empty if it is no such link. */
LongText cache_linked_hash(const HubCache *cache, const char *name);

/* Opens the model if the snapshot has all of it. When `strict` is false, it does without a
 * tokenizer, and chooses among the files that are there rather than those that the hub has. */
snug_status cache_open(const HubCache *cache, const char *tag, bool needs_weights, bool strict,
                       Location *found, snug_error *error);
/* Checks the model's files against the hashes that name their blobs, without the hub. */
snug_status cache_verify(const HubCache *cache, const char *tag, const snug_progress *progress,
                         snug_error *error);
/* Opens the files that were chosen from `listing`. */
snug_status cache_open_chosen(const HubCache *cache, const Listing *listing, Location *found,
                              snug_error *error);

/* Puts a finished blob in the snapshot. */
snug_status cache_link(const HubCache *cache, const ListedFile *entry, snug_error *error);
/* Starts the snapshot, and notes the listing, by which cache_open knows when it is complete. */
void cache_begin(const HubCache *cache, const Listing *listing);
/* Records that the branch or tag `revision` now means `commit`. */
snug_status cache_move_ref(const HubCache *cache, const char *revision, snug_error *error);

/* SNUG_OK if the errno value `code` is 0. */
snug_status cache_check_write(int code, const char *path, snug_error *error);

/* Whether `path` is such a folder; then `cache` is set to its main or only snapshot. */
bool cache_recognise(HubCache *cache, Ledger *ledger, const char *path);
/* The name that stands for this snapshot, or for a GGUF file in it; empty for any other path. */
LongText cache_name_of(Ledger *ledger, const char *path);

#endif
