/* Finds the offsets of the uncompressed entries of a zip or zip64 archive. */
#ifndef SNUG_FORMAT_TORCH_ZIP_H
#define SNUG_FORMAT_TORCH_ZIP_H

#include "base/arena.h"
#include "base/file.h"

typedef struct ZipEntry {
    const char *name; /* comes first, for compare_names */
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

const ZipEntry *zip_find(const ZipArchive *archive, const char *name);

/* Finds the offset of the entry's data. Without `exact` this reads nothing, and the offset may be
 * short by the padding of the local header. */
snug_status zip_locate(const ZipArchive *archive, const ZipEntry *entry, bool exact,
                       uint64_t *offset, snug_error *error);

#endif
