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
static bool is_local(const file *source) {
    return source->descriptor >= 0;
}

/* ---- Zip ---- */

/* The top folder has any name, so the least nested pickle shows which it is. */
static const zip_entry *find_pickle(const zip_archive *archive) {
    const zip_entry *found = zip_find(archive, PICKLE_NAME);
    for (uint32_t i = 0; i < archive->count; i++) {
        const zip_entry *entry = &archive->entries[i];
        if (ends_caseless(entry->name, "/" PICKLE_NAME) &&
            (!found || strlen(entry->name) < strlen(found->name))) {
            found = entry;
        }
    }
    return found;
}

static const zip_entry *find_sibling(const zip_archive *archive, const zip_entry *pickled,
                                     const char *prefix, const char *key) {
    char name[2 * MAX_TENSOR_NAME];
    snprintf(name, sizeof name, "%.*s%s%s", (int)(strlen(pickled->name) - strlen(PICKLE_NAME)),
             pickled->name, prefix, key);
    return zip_find(archive, name);
}

static snug_status check_byte_order(const zip_archive *archive, const zip_entry *order,
                                    snug_error *error) {
    if (order && order->size != strlen("little")) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s was saved on a big-endian machine; load and save it with PyTorch on this "
                    "one",
                    archive->source->path);
    }
    return SNUG_OK;
}

static snug_status read_zipped_pickle(arena *memory, const zip_archive *archive,
                                      const zip_entry *pickled, state_dict *saved,
                                      snug_error *error) {
    uint64_t offset;
    TRY(zip_locate(archive, pickled, true, &offset, error));
    cursor input;
    snug_status status = cursor_open(memory->book, archive->source, offset,
                                     size_min(pickled->size, PICKLE_MAX_BYTES), &input, error);
    if (status == SNUG_OK) {
        status = state_dict_read(memory, &input, saved);
    }
    cursor_close(&input);
    return status;
}

static snug_status read_zipped(arena *memory, file *source, state_dict *saved, snug_error *error) {
    zip_archive archive;
    TRY(zip_open(memory, source, &archive, error));
    const zip_entry *pickled = find_pickle(&archive);
    if (!pickled) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is a zip archive without " PICKLE_NAME ", so no PyTorch checkpoint; unzip "
                    "it and give the model that is inside",
                    source->path);
    }
    TRY(check_byte_order(&archive, find_sibling(&archive, pickled, "", "byteorder"), error));
    TRY(read_zipped_pickle(memory, &archive, pickled, saved, error));
    for (uint32_t i = 0; i < saved->storage_count; i++) {
        storage *base = &saved->storages[i];
        const zip_entry *entry = find_sibling(&archive, pickled, "data/", base->key);
        if (!entry || entry->size != base->bytes) {
            return FAIL_DAMAGED(source, error, "its storage %s is missing or has the wrong size",
                                base->key);
        }
        TRY(zip_locate(&archive, entry, is_local(source), &base->offset, error));
    }
    return SNUG_OK;
}

/* ---- Legacy ---- */

/* Each storage is its count, and then its values, in the order of `keys`. */
static snug_status place_storages(cursor *input, const pickle_chain *keys, state_dict *saved) {
    file *source = input->source;
    uint64_t offset = input->position;
    uint32_t placed = 0;
    for (const pickle_link *link = keys->first; link; link = link->next, placed++) {
        storage *base =
            link->value.kind == PICKLE_TEXT ? state_dict_storage(saved, link->value.text) : NULL;
        if (!base || base->offset != 0) {
            return cursor_reject(input, "it lists a storage twice, or one that nothing uses");
        }
        uint64_t count = base->count;
        base->offset = offset + sizeof count;
        const uint64_t end = size_add(base->offset, base->bytes);
        if (end > source->size) {
            return FAIL_CUT_OFF(source, "a storage", end, input->error);
        }
        if (is_local(source)) {
            TRY(file_read(source, offset, &count, sizeof count, input->error));
        }
        if (count != base->count) {
            return cursor_reject(input, "its storage %s has two sizes", base->key);
        }
        offset = end;
    }
    return placed == saved->storage_count ? SNUG_OK : cursor_reject(input, "it lacks a storage");
}

static snug_status read_pickles(arena *memory, cursor *input, state_dict *saved) {
    state_dict other;
    TRY(state_dict_read(memory, input, &other));
    if (!pickle_is(&other.root, PICKLE_TEXT, LEGACY_MAGIC)) {
        return FAIL(input->error, SNUG_BAD_MODEL,
                    "%s is a Python pickle, but no PyTorch checkpoint; save the model with "
                    "torch.save(model.state_dict(), path)",
                    input->source->path);
    }
    TRY(state_dict_read(memory, input, &other)); /* the format's version */
    TRY(state_dict_read(memory, input, &other)); /* facts about the machine that wrote it */
    TRY(state_dict_read(memory, input, saved));
    TRY(state_dict_read(memory, input, &other));
    if (other.root.kind != PICKLE_LIST) {
        return cursor_reject(input, "it lacks the list of its storages");
    }
    return place_storages(input, other.root.chain, saved);
}

static snug_status read_legacy(arena *memory, file *source, state_dict *saved, snug_error *error) {
    cursor input;
    snug_status status = cursor_open(memory->book, source, 0, PICKLE_MAX_BYTES, &input, error);
    if (status == SNUG_OK) {
        status = read_pickles(memory, &input, saved);
    }
    cursor_close(&input);
    return status;
}

snug_status pytorch_read(directory *list, file *source, snug_error *error) {
    char first;
    TRY(file_read(source, 0, &first, 1, error));
    quota share;
    quota_open(&share, list->book);
    arena scratch = {.book = &share.book};
    state_dict saved = {.source = source};
    snug_status status =
        (first == 'P' ? read_zipped : read_legacy)(&scratch, source, &saved, error);
    status = quota_settle(&share, source, status, error);
    if (status == SNUG_OK) {
        status = state_dict_add_tensors(&saved, list, error);
    }
    arena_release(&scratch);
    return status;
}
