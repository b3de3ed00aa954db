/* Finds the entries of a zip or zip64 archive that are stored as they are. */
#ifndef SNUG_FORMAT_TORCH_ZIP_H
#define SNUG_FORMAT_TORCH_ZIP_H

#include "base/arena.h"
#include "base/file.h"

typedef struct ZipEntry {
    const char *name;
    uint64_t size;
    uint64_t header, limit; /* where its local header starts, and where the next record does */
    bool is_encoded;        /* compressed or encrypted */
} ZipEntry;

typedef struct ZipArchive {
    File *file;
    ZipEntry *entries; /* sorted by name */
    uint32_t count;
} ZipArchive;

snug_status zip_open(Arena *arena, File *file, ZipArchive *archive, snug_error *error);

/* NULL if there is none. */
const ZipEntry *zip_find(const ZipArchive *archive, const char *name);

/* Where the entry's `size` bytes start. Unless it must be `exact`, this reads nothing, and may be
 * off by the header's padding. */
snug_status zip_locate(const ZipArchive *archive, const ZipEntry *entry, bool exact,
                       uint64_t *offset, snug_error *error);

#endif
