#include "format/torch/zip.h"

#include "base/size.h"
#include "format/diagnosis.h"
#include "format/parsing.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAX_ENTRIES 262144
#define MAX_DIRECTORY_BYTES (64 * MIB)
#define MAX_COMMENT_BYTES 65535

#define LOCAL_HEADER_BYTES 30
#define END_BYTES 22
#define LOCATOR_BYTES 20
#define END64_BYTES 56
#define ZIP64_FIELD 1
#define FLAG_ENCRYPTED 1

typedef struct CentralDirectory {
    uint64_t count, bytes, offset;
} CentralDirectory;

static uint64_t field(const uint8_t *record, size_t offset, size_t bytes) {
    uint64_t number = 0;
    memcpy(&number, record + offset, bytes);
    return number;
}

static snug_status read_end64(File *file, uint64_t offset, CentralDirectory *central,
                              snug_error *error) {
    uint8_t record[END64_BYTES];
    TRY(file_read(file, offset, record, sizeof record, error));
    if (memcmp(record, "PK\6\6", 4) != 0) {
        return FAIL_DAMAGED(file, error, "its zip64 end record is not where it should be");
    }
    *central = (CentralDirectory){field(record, 32, 8), field(record, 40, 8), field(record, 48, 8)};
    return SNUG_OK;
}

static snug_status find_directory(Arena *arena, File *file, CentralDirectory *central,
                                  snug_error *error) {
    const size_t bytes = size_min(file->size, LOCATOR_BYTES + END_BYTES + MAX_COMMENT_BYTES);
    uint8_t *tail = arena_alloc(arena, bytes);
    if (!tail) {
        return FAIL_MEMORY(arena->ledger, "a zip directory", error);
    }
    TRY(file_read(file, file->size - bytes, tail, bytes, error));
    for (size_t at = size_sub(bytes + 1, END_BYTES); at-- > 0;) {
        const uint8_t *end = tail + at;
        if (memcmp(end, "PK\5\6", 4) != 0 || at + END_BYTES + field(end, 20, 2) > bytes) {
            continue;
        }
        if (at >= LOCATOR_BYTES && memcmp(end - LOCATOR_BYTES, "PK\6\7", 4) == 0) {
            return read_end64(file, field(end - LOCATOR_BYTES, 8, 8), central, error);
        }
        *central = (CentralDirectory){field(end, 10, 2), field(end, 12, 4), field(end, 16, 4)};
        return SNUG_OK;
    }
    return FAIL_CORRUPT(error,
                        "%s is cut off: its %" PRIu64
                        " bytes end without the zip directory; download it again",
                        file->path, file->size);
}

/* Reads an entry's extra fields. The zip64 field holds, in order, those of the three `numbers` that
 * did not fit in 32 bits. */
static void read_zip64_field(Cursor *cursor, uint64_t extra_bytes, uint64_t *const numbers[3]) {
    const uint64_t end = cursor->position + extra_bytes;
    while (cursor->status == SNUG_OK && cursor->position + 4 <= end) {
        const uint64_t id = cursor_integer(cursor, 2), bytes = cursor_integer(cursor, 2);
        const uint64_t next = size_min(cursor->position + bytes, end);
        for (size_t i = 0; i < 3 && id == ZIP64_FIELD; i++) {
            if (*numbers[i] == UINT32_MAX && cursor->position + 8 <= next) {
                *numbers[i] = cursor_integer(cursor, 8);
            }
        }
        cursor_skip(cursor, next - cursor->position);
    }
    cursor_skip(cursor, end - cursor->position);
}

static snug_status read_entry(Arena *arena, Cursor *cursor, ZipEntry *entry) {
    uint8_t record[46];
    cursor_read(cursor, record, sizeof record);
    if (memcmp(record, "PK\1\2", 4) != 0) {
        return cursor_reject(cursor, "its zip directory has an entry without a signature");
    }
    const size_t name_length = field(record, 28, 2);
    char *name = arena_alloc(arena, name_length + 1);
    if (!name) {
        return FAIL_MEMORY(arena->ledger, "a zip directory", cursor->error);
    }
    cursor_read(cursor, name, name_length);
    *entry = (ZipEntry){.name = name,
                        .size = field(record, 24, 4),
                        .header = field(record, 42, 4),
                        .is_encoded = (record[8] & FLAG_ENCRYPTED) || field(record, 10, 2) != 0};
    uint64_t stored_size = field(record, 20, 4);
    read_zip64_field(cursor, field(record, 30, 2),
                     (uint64_t *[]){&entry->size, &stored_size, &entry->header});
    cursor_skip(cursor, field(record, 32, 2));
    if (!entry->is_encoded && stored_size != entry->size) {
        return cursor_reject(cursor, "its entry %s has two sizes", name);
    }
    return cursor->status;
}

static int compare_offsets(const void *a, const void *b) {
    const ZipEntry *left = a, *right = b;
    return (left->header > right->header) - (left->header < right->header);
}

static snug_status order_entries(ZipArchive *archive, uint64_t end, snug_error *error) {
    ZipEntry *entries = archive->entries;
    qsort(entries, archive->count, sizeof *entries, compare_offsets);
    for (uint32_t i = 0; i < archive->count; i++) {
        entries[i].limit = i + 1 < archive->count ? size_min(entries[i + 1].header, end) : end;
    }
    qsort(entries, archive->count, sizeof *entries, compare_names);
    for (uint32_t i = 1; i < archive->count; i++) {
        if (compare_names(&entries[i - 1], &entries[i]) == 0) {
            return FAIL_DAMAGED(archive->file, error, "it has a duplicate of the entry %s",
                                entries[i].name);
        }
    }
    return SNUG_OK;
}

snug_status zip_open(Arena *arena, File *file, ZipArchive *archive, snug_error *error) {
    CentralDirectory central;
    TRY(find_directory(arena, file, &central, error));
    if (central.count == 0 || central.count > MAX_ENTRIES) {
        return FAIL_DAMAGED(file, error, "it claims %" PRIu64 " entries, outside of 1 to %d",
                            central.count, MAX_ENTRIES);
    }
    if (size_add(central.offset, central.bytes) > file->size) {
        return FAIL_CUT_OFF(file, "its zip directory", size_add(central.offset, central.bytes),
                            error);
    }
    *archive = (ZipArchive){.file = file,
                            .entries = arena_alloc(arena, central.count * sizeof(ZipEntry)),
                            .count = (uint32_t)central.count};
    if (!archive->entries) {
        return FAIL_MEMORY(arena->ledger, "a zip directory", error);
    }
    Cursor cursor = cursor_open(arena->ledger, file, central.offset,
                                size_min(central.bytes, MAX_DIRECTORY_BYTES), error);
    snug_status status = cursor.status;
    for (uint32_t i = 0; i < archive->count && status == SNUG_OK; i++) {
        status = read_entry(arena, &cursor, &archive->entries[i]);
    }
    cursor_close(&cursor);
    TRY(status);
    return order_entries(archive, central.offset, error);
}

const ZipEntry *zip_find(const ZipArchive *archive, const char *name) {
    return bsearch(&name, archive->entries, archive->count, sizeof(ZipEntry), compare_names);
}

snug_status zip_locate(const ZipArchive *archive, const ZipEntry *entry, bool exact,
                       uint64_t *offset, snug_error *error) {
    File *file = archive->file;
    if (entry->is_encoded) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s was zipped again, and its entry %s is compressed (deflated) or encrypted, "
                    "so it cannot be read in place; unzip it and store it with `zip -0 -r`, or "
                    "load and save it with PyTorch",
                    file->path, entry->name);
    }
    *offset = size_add(entry->header, LOCAL_HEADER_BYTES + strlen(entry->name));
    if (exact && *offset <= entry->limit) {
        uint8_t record[LOCAL_HEADER_BYTES];
        TRY(file_read(file, entry->header, record, sizeof record, error));
        if (memcmp(record, "PK\3\4", 4) != 0 || field(record, 26, 2) != strlen(entry->name)) {
            return FAIL_DAMAGED(file, error, "its entry %s has no header", entry->name);
        }
        *offset += field(record, 28, 2);
    }
    if (size_add(*offset, entry->size) > entry->limit) {
        return FAIL_DAMAGED(file, error, "its entry %s overlaps what follows it", entry->name);
    }
    return SNUG_OK;
}
