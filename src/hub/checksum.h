/* The hash by which the hub knows a file: SHA-256, or git's SHA-1 for one that is kept in git. */
#ifndef SNUG_HUB_CHECKSUM_H
#define SNUG_HUB_CHECKSUM_H

#include "base/hash.h"
#include "hub/listing.h"

hasher checksum_start(const listed_file *entry);
/* Adds the first `bytes` of a local file. */
snug_status checksum_add_file(ledger *book, hasher *hash, const listed_file *entry,
                              const char *path, uint64_t bytes, const snug_progress *progress,
                              snug_error *error);
bool checksum_matches(hasher *hash, const listed_file *entry);

/* Whether the file at `path` has the entry's size and hash. */
snug_status checksum_verify(ledger *book, const listed_file *entry, const char *path,
                            const snug_progress *progress, bool *intact, snug_error *error);

#endif
