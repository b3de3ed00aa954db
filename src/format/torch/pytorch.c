/* The two containers of torch.save: a zip archive, and the legacy run of pickles and storages. */
#include "base/affix.h"
#include "format/diagnosis.h"
#include "format/quota.h"
#include "format/readers.h"
#include "format/torch/state_dict.h"
#include "format/torch/zip.h"

#include <stdio.h>

#define PICKLE_NAME "data.pkl"
#define LEGACY_MAGIC "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

/* A remote file is only planned for, which is not worth a request for each storage. */
static bool is_local(const File *file) {
    return file->descriptor >= 0;
}

/* ---- Zip ---- */

/* The top folder has any name, so the least nested pickle shows which it is. */
static const ZipEntry *find_pickle(const ZipArchive *archive) {
    const ZipEntry *found = zip_find(archive, PICKLE_NAME);
    for (uint32_t i = 0; i < archive->count; i++) {
        const ZipEntry *entry = &archive->entries[i];
        if (ends_caseless(entry->name, "/" PICKLE_NAME) &&
            (!found || strlen(entry->name) < strlen(found->name))) {
            found = entry;
        }
    }
    return found;
}

static const ZipEntry *find_sibling(const ZipArchive *archive, const ZipEntry *pickled,
                                    const char *prefix, const char *key) {
    char name[2 * MAX_TENSOR_NAME];
    snprintf(name, sizeof name, "%.*s%s%s", (int)(strlen(pickled->name) - strlen(PICKLE_NAME)),
             pickled->name, prefix, key);
    return zip_find(archive, name);
}

static snug_status check_byte_order(const ZipArchive *archive, const ZipEntry *order,
                                    snug_error *error) {
    if (order && order->size != strlen("little")) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s was saved on a big-endian machine; load and save it with PyTorch on this "
                    "one",
                    archive->file->path);
    }
    return SNUG_OK;
}

static snug_status read_zipped_pickle(Arena *arena, const ZipArchive *archive,
                                      const ZipEntry *pickled, StateDict *saved,
                                      snug_error *error) {
    uint64_t offset;
    TRY(zip_locate(archive, pickled, true, &offset, error));
    Cursor cursor;
    snug_status status = cursor_open(arena->ledger, archive->file, offset,
                                     size_min(pickled->size, PICKLE_MAX_BYTES), &cursor, error);
    if (status == SNUG_OK) {
        status = state_dict_read(arena, &cursor, saved);
    }
    cursor_close(&cursor);
    return status;
}

static snug_status read_zipped(Arena *arena, File *file, StateDict *saved, snug_error *error) {
    ZipArchive archive;
    TRY(zip_open(arena, file, &archive, error));
    const ZipEntry *pickled = find_pickle(&archive);
    if (!pickled) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is a zip archive without " PICKLE_NAME ", so no PyTorch checkpoint; unzip "
                    "it and give the model that is inside",
                    file->path);
    }
    TRY(check_byte_order(&archive, find_sibling(&archive, pickled, "", "byteorder"), error));
    TRY(read_zipped_pickle(arena, &archive, pickled, saved, error));
    for (uint32_t i = 0; i < saved->storage_count; i++) {
        Storage *base = &saved->storages[i];
        const ZipEntry *entry = find_sibling(&archive, pickled, "data/", base->key);
        if (!entry || entry->size != base->bytes) {
            return FAIL_DAMAGED(file, error, "its storage %s is missing or has the wrong size",
                                base->key);
        }
        TRY(zip_locate(&archive, entry, is_local(file), &base->offset, error));
    }
    return SNUG_OK;
}

/* ---- Legacy ---- */

/* Each storage is its count, and then its values, in the order of `keys`. */
static snug_status place_storages(Cursor *cursor, const PickleChain *keys, StateDict *saved) {
    File *file = cursor->file;
    uint64_t offset = cursor->position;
    uint32_t placed = 0;
    for (const PickleLink *link = keys->first; link; link = link->next, placed++) {
        Storage *base =
            link->value.kind == PICKLE_TEXT ? state_dict_storage(saved, link->value.text) : NULL;
        if (!base || base->offset != 0) {
            return cursor_reject(cursor, "it lists a storage twice, or one that nothing uses");
        }
        uint64_t count = base->count;
        base->offset = offset + sizeof count;
        const uint64_t end = size_add(base->offset, base->bytes);
        if (end > file->size) {
            return FAIL_CUT_OFF(file, "a storage", end, cursor->error);
        }
        if (is_local(file)) {
            TRY(file_read(file, offset, &count, sizeof count, cursor->error));
        }
        if (count != base->count) {
            return cursor_reject(cursor, "its storage %s has two sizes", base->key);
        }
        offset = end;
    }
    return placed == saved->storage_count ? SNUG_OK : cursor_reject(cursor, "it lacks a storage");
}

static snug_status read_pickles(Arena *arena, Cursor *cursor, StateDict *saved) {
    StateDict other;
    TRY(state_dict_read(arena, cursor, &other));
    if (!pickle_is(&other.root, PICKLE_TEXT, LEGACY_MAGIC)) {
        return FAIL(cursor->error, SNUG_BAD_MODEL,
                    "%s is a Python pickle, but no PyTorch checkpoint; save the model with "
                    "torch.save(model.state_dict(), path)",
                    cursor->file->path);
    }
    TRY(state_dict_read(arena, cursor, &other)); /* the format's version */
    TRY(state_dict_read(arena, cursor, &other)); /* facts about the machine that wrote it */
    TRY(state_dict_read(arena, cursor, saved));
    TRY(state_dict_read(arena, cursor, &other));
    if (other.root.kind != PICKLE_LIST) {
        return cursor_reject(cursor, "it lacks the list of its storages");
    }
    return place_storages(cursor, other.root.chain, saved);
}

static snug_status read_legacy(Arena *arena, File *file, StateDict *saved, snug_error *error) {
    Cursor cursor;
    snug_status status = cursor_open(arena->ledger, file, 0, PICKLE_MAX_BYTES, &cursor, error);
    if (status == SNUG_OK) {
        status = read_pickles(arena, &cursor, saved);
    }
    cursor_close(&cursor);
    return status;
}

snug_status pytorch_read(Directory *directory, File *file, snug_error *error) {
    char first;
    TRY(file_read(file, 0, &first, 1, error));
    Quota quota;
    quota_open(&quota, directory->ledger);
    Arena scratch = {.ledger = &quota.ledger};
    StateDict saved = {.file = file};
    snug_status status = (first == 'P' ? read_zipped : read_legacy)(&scratch, file, &saved, error);
    status = quota_settle(&quota, file, status, error);
    if (status == SNUG_OK) {
        status = state_dict_add_tensors(&saved, directory, error);
    }
    arena_release(&scratch);
    return status;
}
