/* The hash by which the hub knows a file: SHA-256, or git's SHA-1 for one that is kept in git. */
#ifndef SNUG_HUB_CHECKSUM_H
#define SNUG_HUB_CHECKSUM_H

#include "base/hash.h"
#include "hub/listing.h"

Hasher checksum_start(const ListedFile *entry);
/* Adds the first `bytes` of a local file. */
snug_status checksum_add_file(Ledger *ledger, Hasher *hash, const ListedFile *entry,
                              const char *path, uint64_t bytes, const snug_progress *progress,
                              snug_error *error);
bool checksum_size_matches(const char *path, uint64_t bytes);
bool checksum_matches(Hasher *hash, const ListedFile *entry);

/* Whether the file at `path` has the entry's size and hash. */
snug_status checksum_verify(Ledger *ledger, const ListedFile *entry, const char *path,
                            const snug_progress *progress, bool *intact, snug_error *error);

#endif
