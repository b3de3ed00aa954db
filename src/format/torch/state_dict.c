#include "format/torch/state_dict.h"

#include "base/affix.h"
#include "format/diagnosis.h"
#include "format/layout.h"

#include <stdlib.h>

#define MAX_WRAPPERS 8
/* Of a dict's member, beside the text of its key: two opcodes, each with an operand. */
#define LEAST_MEMBER_BYTES 4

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

/* ---- Storages ---- */

/* An id is ("storage", class, key, device, count). The legacy form adds a view, which is None. */
static bool read_storage(const PickleValue *id, Storage *found) {
    if (id->kind != PICKLE_PERSISTENT || id->count < 5 ||
        (id->count > 5 && id->items[5].kind != PICKLE_NONE)) {
        return false;
    }
    *found = (Storage){0};
    if (!pickle_is(&id->items[0], PICKLE_TEXT, "storage") || id->items[2].kind != PICKLE_TEXT ||
        id->items[2].count > MAX_TENSOR_NAME || !read_type(&id->items[1], &found->type) ||
        !read_size(&id->items[4], &found->count)) {
        return false;
    }
    found->key = id->items[2].text;
    found->bytes = size_mul(found->count, type_find(found->type)->block_bytes);
    return true;
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const Storage *)a)->key, ((const Storage *)b)->key);
}

static snug_status collect_storages(Arena *arena, Cursor *cursor, const PickleChain *ids,
                                    StateDict *found) {
    uint32_t count = 0;
    for (const PickleLink *link = ids->first; link; link = link->next) {
        count++;
    }
    Storage *all = arena_alloc(arena, (count + 1) * sizeof *all);
    if (!all) {
        return FAIL_MEMORY(arena->ledger, "a pickle", cursor->error);
    }
    count = 0;
    for (const PickleLink *link = ids->first; link; link = link->next) {
        if (!read_storage(&link->value, &all[count++])) {
            return cursor_reject(cursor, "its pickle has a persistent id that is no storage");
        }
    }
    qsort(all, count, sizeof *all, compare_keys);
    found->storages = all;
    for (uint32_t i = 0; i < count; i++) {
        const Storage *last = found->storage_count > 0 ? &all[found->storage_count - 1] : NULL;
        if (!last || compare_keys(last, &all[i]) != 0) {
            all[found->storage_count++] = all[i];
        } else if (last->bytes != all[i].bytes) {
            return cursor_reject(cursor, "its storage %s has two sizes", last->key);
        }
    }
    return SNUG_OK;
}

snug_status state_dict_read(Arena *arena, Cursor *cursor, StateDict *found) {
    const uint64_t start = cursor->position;
    Pickle whole;
    TRY(pickle_read(arena, cursor, is_known_global, &whole));
    *found = (StateDict){
        .file = cursor->file, .root = whole.root, .pickle_bytes = cursor->position - start};
    return collect_storages(arena, cursor, &whole.persistent_ids, found);
}

Storage *state_dict_storage(const StateDict *saved, const char *key) {
    const Storage wanted = {.key = key};
    return bsearch(&wanted, saved->storages, saved->storage_count, sizeof wanted, compare_keys);
}

/* ---- Tensors ---- */

typedef struct Call {
    const char *function;
    const PickleValue *arguments;
    uint32_t count;
} Call;

static Call make_call(const PickleValue *function, const PickleValue *arguments) {
    if (function->kind != PICKLE_GLOBAL || arguments->kind != PICKLE_TUPLE) {
        return (Call){.function = ""};
    }
    return (Call){function->text, arguments->items, arguments->count};
}

static Call as_call(const PickleValue *item) {
    return item->kind == PICKLE_CALL ? make_call(&item->items[0], &item->items[1])
                                     : (Call){.function = ""};
}

static bool calls_family(const Call *made, const char *prefix) {
    return starts_with(made->function, prefix);
}

/* Looks through parameters and tensors with attributes. False if `item` is no tensor. */
static bool find_rebuild(const PickleValue *item, Call *rebuild) {
    *rebuild = as_call(item);
    for (int i = 0; i < MAX_WRAPPERS; i++) {
        if (calls_family(rebuild, REBUILD_PARAMETER) && rebuild->count > 0) {
            *rebuild = as_call(&rebuild->arguments[0]);
        } else if (calls_family(rebuild, REBUILD_FROM_TYPE) && rebuild->count > 2) {
            *rebuild = make_call(&rebuild->arguments[0], &rebuild->arguments[2]);
        }
    }
    return calls_family(rebuild, REBUILD_TENSOR);
}

static bool read_sizes(const PickleValue *tuple, uint64_t sizes[TENSOR_MAX_RANK]) {
    bool valid = tuple->kind == PICKLE_TUPLE && tuple->count <= TENSOR_MAX_RANK;
    for (uint32_t i = 0; valid && i < tuple->count; i++) {
        valid = read_size(&tuple->items[i], &sizes[i]);
    }
    return valid;
}

/* The arguments are storage, offset, shape, strides, requires_grad, hooks, in version 3 a dtype,
 * and then perhaps flags. Leaves `offset` in values. */
static bool read_view(const Call *rebuild, Storage *base, Tensor *tensor) {
    const PickleValue *arguments = rebuild->arguments;
    if (rebuild->count < 4 || !read_storage(&arguments[0], base) ||
        !read_size(&arguments[1], &tensor->offset) || !read_sizes(&arguments[2], tensor->shape) ||
        !read_sizes(&arguments[3], tensor->strides) || arguments[2].count != arguments[3].count) {
        return false;
    }
    tensor->rank = arguments[2].count;
    tensor->type = base->type;
    const bool has_dtype = calls_family(rebuild, REBUILD_TENSOR "_v3");
    if (has_dtype && (rebuild->count < 7 || !read_type(&arguments[6], &tensor->type))) {
        return false;
    }
    /* The flags mark a view as negated or conjugated. */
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

static snug_status add_tensor(const StateDict *saved, const PickleValue *name, const Call *rebuild,
                              Directory *directory, snug_error *error) {
    Tensor tensor = {.name = name->text};
    Storage named;
    if (!read_view(rebuild, &named, &tensor)) {
        return FAIL_DAMAGED(saved->file, error,
                            "tensor %s is not a plain view of a storage in at most %d dimensions",
                            tensor.name, TENSOR_MAX_RANK);
    }
    const Storage *base = state_dict_storage(saved, named.key);
    const uint64_t size = type_find(tensor.type)->block_bytes;
    tensor.bytes = size_mul(count_spanned(&tensor), size);
    const uint64_t start = tensor.bytes > 0 ? size_mul(tensor.offset, size) : 0;
    if (size_add(start, tensor.bytes) > base->bytes) {
        return FAIL_DAMAGED(saved->file, error,
                            "tensor %s, of shape %s, reaches outside its storage", tensor.name,
                            tensor_shape_format(&tensor).text);
    }
    tensor.offset = base->offset + start;
    return directory_add_tensor(directory, &tensor, name->count, error);
}

/* Training scripts put the weights one or two levels down. */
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

snug_status state_dict_add_tensors(const StateDict *saved, Directory *directory,
                                   snug_error *error) {
    if (directory->bare_tensor) {
        Call rebuild;
        return find_rebuild(&saved->root, &rebuild)
                   ? add_tensor(saved, &(PickleValue){.text = "0", .count = 1}, &rebuild, directory,
                                error)
                   : FAIL(error, SNUG_BAD_MODEL, "%s holds no bare tensor", saved->file->path);
    }
    if (saved->root.kind != PICKLE_DICT) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s holds no state dict; save the model with torch.save(model.state_dict(), "
                    "path)",
                    saved->file->path);
    }
    const PickleChain *members = saved->root.chain;
    for (int i = 0; i < MAX_WRAPPERS; i++) {
        members = find_inner(members);
    }
    /* A reference repeats a name for two bytes, but names that differ are each spelled out. */
    uint64_t spelled_bytes = 0;
    for (const PickleLink *link = members->first; link; link = link->next) {
        Call rebuild;
        if (link->key.kind != PICKLE_TEXT || !find_rebuild(&link->value, &rebuild)) {
            continue;
        }
        spelled_bytes += link->key.count + LEAST_MEMBER_BYTES;
        if (spelled_bytes > saved->pickle_bytes) {
            return FAIL_DAMAGED(saved->file, error, "it has duplicates among its tensors");
        }
        TRY(add_tensor(saved, &link->key, &rebuild, directory, error));
    }
    return SNUG_OK;
}
