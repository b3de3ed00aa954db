/* One repository's folder in the cache that huggingface_hub keeps:
 *
 *   .locks/models--owner--name/HASH.lock
 *   models--owner--name/blobs/HASH, and HASH.incomplete while it arrives
 *                      /snapshots/COMMIT/FILE, a link to a blob
 *                      /refs/BRANCH, which holds a commit
 *                      /.snug/COMMIT, Snug's own list of all the revision's files
 */
#ifndef SNUG_HUB_CACHE_H
#define SNUG_HUB_CACHE_H

#include "base/hash.h"
#include "hub/listing.h"

typedef struct HubCache {
    Ledger *ledger;
    const snug_progress *progress; /* is told of hash checks and downloads; may be NULL */
    LongText folder, locks;
    char commit[COMMIT_DIGITS + 1]; /* the selected revision; empty if none is known */
} HubCache;

/* Works out the repository's paths, without touching the disk. */
snug_status hub_cache_init(HubCache *cache, Ledger *ledger, const HubName *name, snug_error *error);
/* Sets `cache->commit` from `revision`: a commit, or a cached branch or tag. Empty if unknown. */
void hub_cache_resolve(HubCache *cache, const char *revision);

LongText hub_cache_snapshot(const HubCache *cache);
LongText hub_cache_file(const HubCache *cache, const char *name);
LongText hub_cache_blob(const HubCache *cache, const ListedFile *entry, const char *suffix);

/* The name of the blob that a file of the snapshot links to; empty if it is no such link. */
LongText hub_cache_linked_hash(const HubCache *cache, const char *name);

/* Fills an empty listing, and chooses a model in it. If the snapshot lacks one of the model's
 * files, this returns false and leaves the listing empty. With `strict`, the choice is among the
 * files that hub_cache_begin saved; if it saved none, the cached model must have a tokenizer.
 * Without `strict`, the choice is among the cached files, and a tokenizer may be missing. */
bool hub_cache_choose(const HubCache *cache, const char *tag, bool needs_weights, bool strict,
                      Listing *listing);
/* Checks the chosen files against the hashes that name their blobs, without the hub. */
snug_status hub_cache_verify(const HubCache *cache, Listing *listing, snug_error *error);
/* Opens the listing's chosen GGUF file, or else the whole snapshot. */
snug_status hub_cache_open(const HubCache *cache, const Listing *listing, Location *location,
                           snug_error *error);

/* Links `entry`'s downloaded blob into the snapshot, or moves it there if linking fails. */
snug_status hub_cache_link(const HubCache *cache, const ListedFile *entry, snug_error *error);
/* Creates the snapshot's folder, and saves the listing's file names for hub_cache_choose. */
void hub_cache_begin(const HubCache *cache, const Listing *listing);
/* Records that the branch or tag `revision` now means `cache->commit`. */
snug_status hub_cache_move_ref(const HubCache *cache, const char *revision, snug_error *error);

/* Turns the errno value `code` of a write to `path` into a status. */
snug_status hub_cache_check_write(int code, const char *path, snug_error *error);

/* Whether `path` is a cached repository. If so, selects its "main" or only snapshot, if any. */
bool hub_cache_recognise(HubCache *cache, Ledger *ledger, const char *path);
/* The hub name of the snapshot at `path`, or of a GGUF file in it. Empty for any other path. */
LongText hub_cache_name_of(Ledger *ledger, const char *path);

/* ---- Checksums. A blob's name is its SHA-256, or git's SHA-1 for a file kept in git. ---- */

Hasher checksum_start(const ListedFile *entry);
/* Hashes the first `bytes` of a local file. */
snug_status checksum_add_file(const HubCache *cache, Hasher *hash, const ListedFile *entry,
                              const char *path, uint64_t bytes, snug_error *error);
bool checksum_matches(Hasher *hash, const ListedFile *entry);

bool checksum_size_matches(const ListedFile *entry, const char *path);
/* Whether the file at `path` has the entry's size and hash. */
snug_status checksum_verify(const HubCache *cache, const ListedFile *entry, const char *path,
                            bool *intact, snug_error *error);

#endif
