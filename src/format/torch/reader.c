/* Reads the files of torch.save. A pickle describes the tensors as views of storages. The container
 * is a zip archive or, in the legacy format, a run of pickles and then the storages. */
#include "base/text_view.h"
#include "format/diagnosis.h"
#include "format/directory.h"
#include "format/parsing.h"
#include "format/torch/pickle.h"
#include "format/torch/zip.h"

#include <stdio.h>
#include <stdlib.h>

/* A storage is a flat array of values in the file. */
typedef struct Storage {
    const char *key; /* comes first, for compare_names */
    WeightType type; /* TYPE_U8 if it is untyped */
    uint64_t count, bytes;
    uint64_t offset; /* in the file; 0 until the container's reader has found it */
} Storage;

typedef struct StateDict {
    const File *file;
    PickleValue root;
    uint64_t pickle_bytes;
    Storage *storages; /* sorted by key */
    uint32_t storage_count;
} StateDict;

#define MAX_WRAPPERS 8
/* A dict's member takes at least two opcodes, each with an operand, beside the text of its key. */
#define MIN_MEMBER_BYTES 4

#define REBUILD_TENSOR "torch._utils._rebuild_tensor"
#define REBUILD_PARAMETER "torch._utils._rebuild_parameter"
#define REBUILD_FROM_TYPE "torch._tensor._rebuild_from_type_v2"

static const struct {
    const char *dtype, *storage_class;
    WeightType type;
} element_types[] = {{"torch.float32", "torch.FloatStorage", TYPE_F32},
                     {"torch.float16", "torch.HalfStorage", TYPE_F16},
                     {"torch.bfloat16", "torch.BFloat16Storage", TYPE_BF16},
                     {"torch.float64", "torch.DoubleStorage", TYPE_F64},
                     {"torch.int64", "torch.LongStorage", TYPE_I64},
                     {"torch.int32", "torch.IntStorage", TYPE_I32},
                     {"torch.int16", "torch.ShortStorage", TYPE_I16},
                     {"torch.int8", "torch.CharStorage", TYPE_I8},
                     {"torch.uint8", "torch.ByteStorage", TYPE_U8},
                     {"torch.uint8", "torch.storage.UntypedStorage", TYPE_U8},
                     {"torch.bool", "torch.BoolStorage", TYPE_BOOL},
                     {"torch.uint16", "", TYPE_U16},
                     {"torch.uint32", "", TYPE_U32},
                     {"torch.uint64", "", TYPE_U64},
                     {"torch.float8_e4m3fn", "", TYPE_F8_E4M3},
                     {"torch.float8_e5m2", "", TYPE_F8_E5M2}};

static bool find_element_type(const char *name, WeightType *type) {
    for (size_t i = 0; i < COUNT_OF(element_types); i++) {
        if (strcmp(name, element_types[i].dtype) == 0 ||
            strcmp(name, element_types[i].storage_class) == 0) {
            *type = element_types[i].type;
            return true;
        }
    }
    return false;
}

static bool is_known_global(const char *name) {
    static const char *const builders[] = {REBUILD_TENSOR,
                                           REBUILD_TENSOR "_v2",
                                           REBUILD_TENSOR "_v3",
                                           REBUILD_PARAMETER,
                                           REBUILD_PARAMETER "_with_state",
                                           REBUILD_FROM_TYPE,
                                           "torch.Tensor",
                                           "torch.Size",
                                           "torch.device"};
    for (size_t i = 0; i < COUNT_OF(builders); i++) {
        if (strcmp(name, builders[i]) == 0) {
            return true;
        }
    }
    WeightType type;
    return find_element_type(name, &type);
}

static bool read_type(const PickleValue *item, WeightType *type) {
    return item->kind == PICKLE_GLOBAL && find_element_type(item->text, type);
}

static bool read_size(const PickleValue *item, uint64_t *size) {
    *size = item->kind == PICKLE_INTEGER ? (uint64_t)item->integer : SIZE_HUGE;
    return *size <= INT64_MAX;
}

/* A persistent id is ("storage", class, key, device, count). The legacy form appends a None. */
static bool read_storage(const PickleValue *id, Storage *found) {
    *found = (Storage){0};
    if (id->kind != PICKLE_PERSISTENT || id->count < 5 ||
        (id->count > 5 && id->items[5].kind != PICKLE_NONE) ||
        !pickle_is(&id->items[0], PICKLE_TEXT, "storage") || id->items[2].kind != PICKLE_TEXT ||
        id->items[2].count > MAX_TENSOR_NAME || !read_type(&id->items[1], &found->type) ||
        !read_size(&id->items[4], &found->count)) {
        return false;
    }
    found->key = id->items[2].text;
    found->bytes = size_mul(found->count, type_find(found->type)->block_bytes);
    return true;
}

static snug_status collect_storages(Arena *arena, Cursor *cursor, const PickleChain *ids,
                                    StateDict *found) {
    Storage *all = arena_alloc(arena, ids->count * sizeof *all);
    if (!all) {
        return FAIL_MEMORY(arena->ledger, "a pickle", cursor->error);
    }
    uint32_t count = 0;
    for (const PickleLink *link = ids->first; link; link = link->next) {
        if (!read_storage(&link->value, &all[count++])) {
            return cursor_reject(cursor, "its pickle has a persistent id that is no storage");
        }
    }
    qsort(all, count, sizeof *all, compare_names);
    found->storages = all;
    for (uint32_t i = 0; i < count; i++) {
        const Storage *last = found->storage_count > 0 ? &all[found->storage_count - 1] : NULL;
        if (!last || compare_names(last, &all[i]) != 0) {
            all[found->storage_count++] = all[i];
        } else if (last->bytes != all[i].bytes) {
            return cursor_reject(cursor, "its storage %s has two sizes", last->key);
        }
    }
    return SNUG_OK;
}

/* Reads a pickle and lists its storages. Only the globals that rebuild tensors are allowed. */
static snug_status state_dict_read(Arena *arena, Cursor *cursor, StateDict *found) {
    const uint64_t start = cursor->position;
    Pickle whole;
    TRY(pickle_read(arena, cursor, is_known_global, &whole));
    *found = (StateDict){
        .file = cursor->file, .root = whole.root, .pickle_bytes = cursor->position - start};
    return collect_storages(arena, cursor, &whole.persistent_ids, found);
}

static Storage *state_dict_storage(const StateDict *dict, const char *key) {
    return bsearch(&key, dict->storages, dict->storage_count, sizeof(Storage), compare_names);
}

typedef struct Call {
    const char *function;
    const PickleValue *arguments;
    uint32_t count;
} Call;

/* Returns a Call with an empty name unless `function` is a global and `arguments` a tuple. */
static Call make_call(const PickleValue *function, const PickleValue *arguments) {
    const bool is_valid = function->kind == PICKLE_GLOBAL && arguments->kind == PICKLE_TUPLE;
    return is_valid ? (Call){function->text, arguments->items, arguments->count}
                    : (Call){.function = ""};
}

static Call as_call(const PickleValue *item) {
    return item->kind == PICKLE_CALL ? make_call(&item->items[0], &item->items[1])
                                     : (Call){.function = ""};
}

/* Finds the call that rebuilds a tensor, inside any Parameter wrappers. False for a non-tensor. */
static bool find_rebuild(const PickleValue *item, Call *rebuild) {
    *rebuild = as_call(item);
    for (int i = 0; i < MAX_WRAPPERS; i++) {
        if (starts_with(rebuild->function, REBUILD_PARAMETER) && rebuild->count > 0) {
            *rebuild = as_call(&rebuild->arguments[0]);
        } else if (starts_with(rebuild->function, REBUILD_FROM_TYPE) && rebuild->count > 2) {
            *rebuild = make_call(&rebuild->arguments[0], &rebuild->arguments[2]);
        }
    }
    return starts_with(rebuild->function, REBUILD_TENSOR);
}

static bool read_sizes(const PickleValue *tuple, uint64_t sizes[TENSOR_MAX_RANK]) {
    bool valid = tuple->kind == PICKLE_TUPLE && tuple->count <= TENSOR_MAX_RANK;
    for (uint32_t i = 0; valid && i < tuple->count; i++) {
        valid = read_size(&tuple->items[i], &sizes[i]);
    }
    return valid;
}

/* The call's arguments are storage, offset, shape, strides, requires_grad, hooks, in version 3 a
 * dtype, and then perhaps flags. The tensor's `offset` is left in values, not bytes. */
static bool read_view(const Call *rebuild, Storage *storage, Tensor *tensor) {
    const PickleValue *arguments = rebuild->arguments;
    if (rebuild->count < 4 || !read_storage(&arguments[0], storage) ||
        !read_size(&arguments[1], &tensor->offset) || !read_sizes(&arguments[2], tensor->shape) ||
        !read_sizes(&arguments[3], tensor->strides) || arguments[2].count != arguments[3].count) {
        return false;
    }
    tensor->rank = arguments[2].count;
    tensor->type = storage->type;
    const bool has_dtype = starts_with(rebuild->function, REBUILD_TENSOR "_v3");
    if (has_dtype && (rebuild->count < 7 || !read_type(&arguments[6], &tensor->type))) {
        return false;
    }
    /* A view with any flag is refused, because the flags mark it as negated or conjugated. */
    const uint32_t flags = has_dtype ? 7 : 6;
    return rebuild->count <= flags || arguments[flags].kind != PICKLE_DICT ||
           !arguments[flags].chain->first;
}

static uint64_t count_spanned(const Tensor *tensor) {
    uint64_t values = 1;
    for (uint32_t axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] == 0) {
            return 0;
        }
        values = size_add(values, size_mul(tensor->shape[axis] - 1, tensor->strides[axis]));
    }
    return values;
}

static snug_status add_tensor(const StateDict *dict, const PickleValue *name, const Call *rebuild,
                              Directory *directory, snug_error *error) {
    Tensor tensor = {.name = name->text};
    Storage named;
    if (!read_view(rebuild, &named, &tensor)) {
        return FAIL_DAMAGED(dict->file, error,
                            "tensor %s is not a plain view of a storage in at most %d dimensions",
                            tensor.name, TENSOR_MAX_RANK);
    }
    const Storage *storage = state_dict_storage(dict, named.key);
    const uint64_t size = type_find(tensor.type)->block_bytes;
    tensor.bytes = size_mul(count_spanned(&tensor), size);
    const uint64_t start = tensor.bytes > 0 ? size_mul(tensor.offset, size) : 0;
    if (size_add(start, tensor.bytes) > storage->bytes) {
        return FAIL_DAMAGED(dict->file, error,
                            "tensor %s, of shape %s, reaches outside its storage", tensor.name,
                            tensor_shape_format(&tensor).text);
    }
    tensor.offset = storage->offset + start;
    return directory_add_tensor(directory, &tensor, name->count, error);
}

/* Training scripts nest the state dict under one of these keys. Returns `outer` if it has none. */
static const PickleChain *find_inner(const PickleChain *outer) {
    static const char *const keys[] = {"state_dict", "model_state_dict", "model", "module"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        for (const PickleLink *link = outer->first; link; link = link->next) {
            if (link->value.kind == PICKLE_DICT && pickle_is(&link->key, PICKLE_TEXT, keys[i])) {
                return link->value.chain;
            }
        }
    }
    return outer;
}

/* Every storage must have its offset before this call. */
static snug_status state_dict_add_tensors(const StateDict *dict, Directory *directory,
                                          snug_error *error) {
    Call rebuild;
    if (directory->bare_tensor) {
        const PickleValue name = {.text = "0", .count = 1};
        return find_rebuild(&dict->root, &rebuild)
                   ? add_tensor(dict, &name, &rebuild, directory, error)
                   : FAIL(error, SNUG_BAD_MODEL, "%s holds no bare tensor", dict->file->path);
    }
    if (dict->root.kind != PICKLE_DICT) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s holds no state dict; save the model with torch.save(model.state_dict(), "
                    "path)",
                    dict->file->path);
    }
    const PickleChain *members = dict->root.chain;
    for (int i = 0; i < MAX_WRAPPERS; i++) {
        members = find_inner(members);
    }
    /* The memo lets a pickle repeat a name for two bytes, but distinct names must each be spelled
     * out. So names that add up to more than the pickle's size include duplicates. */
    uint64_t spelled_bytes = 0;
    for (const PickleLink *link = members->first; link; link = link->next) {
        if (link->key.kind != PICKLE_TEXT || !find_rebuild(&link->value, &rebuild)) {
            continue;
        }
        spelled_bytes += link->key.count + MIN_MEMBER_BYTES;
        if (spelled_bytes > dict->pickle_bytes) {
            return FAIL_DAMAGED(dict->file, error, "it has duplicates among its tensors");
        }
        TRY(add_tensor(dict, &link->key, &rebuild, directory, error));
    }
    return SNUG_OK;
}

#define PICKLE_NAME "data.pkl"
#define LEGACY_MAGIC "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

/* ---- The zip container ---- */

/* The archive's top folder can have any name, so this takes the least nested data.pkl. */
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

static const ZipEntry *find_sibling(const ZipArchive *archive, const ZipEntry *pickle_entry,
                                    const char *prefix, const char *key) {
    char name[2 * MAX_TENSOR_NAME];
    snprintf(name, sizeof name, "%.*s%s%s", (int)(strlen(pickle_entry->name) - strlen(PICKLE_NAME)),
             pickle_entry->name, prefix, key);
    return zip_find(archive, name);
}

static snug_status read_zipped(Arena *arena, File *file, StateDict *dict, snug_error *error) {
    ZipArchive archive;
    TRY(zip_open(arena, file, &archive, error));
    const ZipEntry *pickle_entry = find_pickle(&archive);
    if (!pickle_entry) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is a zip archive without " PICKLE_NAME ", so no PyTorch checkpoint; unzip "
                    "it and give the model that is inside",
                    file->path);
    }
    const ZipEntry *order = find_sibling(&archive, pickle_entry, "", "byteorder");
    if (order && order->size != strlen("little")) {
        return FAIL(
            error, SNUG_BAD_MODEL,
            "%s was saved on a big-endian machine; load and save it with PyTorch on this one",
            file->path);
    }
    uint64_t offset;
    TRY(zip_locate(&archive, pickle_entry, true, &offset, error));
    Cursor cursor = cursor_open(arena->ledger, file, offset,
                                size_min(pickle_entry->size, PICKLE_MAX_BYTES), error);
    const snug_status status = state_dict_read(arena, &cursor, dict);
    cursor_close(&cursor);
    TRY(status);
    for (uint32_t i = 0; i < dict->storage_count; i++) {
        Storage *storage = &dict->storages[i];
        const ZipEntry *entry = find_sibling(&archive, pickle_entry, "data/", storage->key);
        if (!entry || entry->size != storage->bytes) {
            return FAIL_DAMAGED(file, error, "its storage %s is missing or has the wrong size",
                                storage->key);
        }
        /* A remote file's weights are never read, so exact offsets are not worth a request each. */
        TRY(zip_locate(&archive, entry, file_is_local(file), &storage->offset, error));
    }
    return SNUG_OK;
}

/* ---- The legacy container ---- */

/* Finds the storages, which follow in the order of `keys`, each as its count and its values. */
static snug_status place_storages(Cursor *cursor, const PickleChain *keys, StateDict *dict) {
    File *file = cursor->file;
    uint64_t offset = cursor->position;
    for (const PickleLink *link = keys->first; link; link = link->next) {
        Storage *storage =
            link->value.kind == PICKLE_TEXT ? state_dict_storage(dict, link->value.text) : NULL;
        if (!storage || storage->offset != 0) {
            return cursor_reject(cursor, "it lists a storage twice, or one that nothing uses");
        }
        uint64_t count = storage->count;
        storage->offset = offset + sizeof count;
        const uint64_t end = size_add(storage->offset, storage->bytes);
        if (end > file->size) {
            return FAIL_CUT_OFF(file, "a storage", end, cursor->error);
        }
        if (file_is_local(file)) { /* a remote file would need a request for each storage */
            TRY(file_read(file, offset, &count, sizeof count, cursor->error));
        }
        if (count != storage->count) {
            return cursor_reject(cursor, "its storage %s has two sizes", storage->key);
        }
        offset = end;
    }
    return keys->count == dict->storage_count ? SNUG_OK
                                              : cursor_reject(cursor, "it lacks a storage");
}

static snug_status read_pickles(Arena *arena, Cursor *cursor, StateDict *dict) {
    StateDict other;
    TRY(state_dict_read(arena, cursor, &other));
    if (!pickle_is(&other.root, PICKLE_TEXT, LEGACY_MAGIC)) {
        return FAIL(cursor->error, SNUG_BAD_MODEL,
                    "%s is a Python pickle, but no PyTorch checkpoint; save the model with "
                    "torch.save(model.state_dict(), path)",
                    cursor->file->path);
    }
    TRY(state_dict_read(arena, cursor, &other)); /* the format's version */
    TRY(state_dict_read(arena, cursor, &other)); /* facts about the machine that wrote the file */
    TRY(state_dict_read(arena, cursor, dict));
    TRY(state_dict_read(arena, cursor, &other));
    if (other.root.kind != PICKLE_LIST) {
        return cursor_reject(cursor, "it lacks the list of its storages");
    }
    return place_storages(cursor, other.root.chain, dict);
}

static snug_status read_legacy(Arena *arena, File *file, StateDict *dict, snug_error *error) {
    Cursor cursor = cursor_open(arena->ledger, file, 0, PICKLE_MAX_BYTES, error);
    const snug_status status = read_pickles(arena, &cursor, dict);
    cursor_close(&cursor);
    return status;
}

snug_status pytorch_read(Directory *directory, File *file, snug_error *error) {
    char first;
    TRY(file_read(file, 0, &first, 1, error));
    Quota quota;
    quota_open(&quota, directory->ledger);
    Arena scratch = {.ledger = &quota.ledger};
    StateDict dict = {.file = file};
    snug_status status = (first == 'P' ? read_zipped : read_legacy)(&scratch, file, &dict, error);
    status = quota_close(&quota, file, status, error);
    if (status == SNUG_OK) {
        status = state_dict_add_tensors(&dict, directory, error);
    }
    arena_release(&scratch);
    return status;
}
