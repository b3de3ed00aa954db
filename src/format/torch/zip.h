/* Finds the entries of a zip or zip64 archive that are stored as they are. */
#ifndef SNUG_FORMAT_TORCH_ZIP_H
#define SNUG_FORMAT_TORCH_ZIP_H

#include "base/arena.h"
#include "base/file.h"

typedef struct zip_entry {
    const char *name;
    uint64_t size;
    uint64_t header, limit; /* where its local header starts, and where the next record does */
    bool is_encoded;        /* compressed or encrypted */
} zip_entry;

typedef struct zip_archive {
    file *source;
    zip_entry *entries; /* sorted by name */
    uint32_t count;
} zip_archive;

snug_status zip_open(arena *memory, file *source, zip_archive *archive, snug_error *error);

/* NULL if there is none. */
const zip_entry *zip_find(const zip_archive *archive, const char *name);

/* Where the entry's `size` bytes start. Unless it must be `exact`, this reads nothing, and may be
 * off by the header's padding. */
snug_status zip_locate(const zip_archive *archive, const zip_entry *entry, bool exact,
                       uint64_t *offset, snug_error *error);

#endif
