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
    weight_type type;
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

static bool find_element_type(const char *name, weight_type *type) {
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
    weight_type type;
    return find_element_type(name, &type);
}

static bool read_type(const pickle_value *item, weight_type *type) {
    return item->kind == PICKLE_GLOBAL && find_element_type(item->text, type);
}

static bool read_size(const pickle_value *item, uint64_t *size) {
    *size = item->kind == PICKLE_INTEGER ? (uint64_t)item->integer : SIZE_HUGE;
    return *size <= INT64_MAX;
}

/* ---- Storages ---- */

/* An id is ("storage", class, key, device, count). The legacy form adds a view, which is None. */
static bool read_storage(const pickle_value *id, storage *found) {
    if (id->kind != PICKLE_PERSISTENT || id->count < 5 ||
        (id->count > 5 && id->items[5].kind != PICKLE_NONE)) {
        return false;
    }
    *found = (storage){0};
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
    return strcmp(((const storage *)a)->key, ((const storage *)b)->key);
}

static snug_status collect_storages(arena *memory, cursor *input, const pickle_chain *ids,
                                    state_dict *found) {
    uint32_t count = 0;
    for (const pickle_link *link = ids->first; link; link = link->next) {
        count++;
    }
    storage *all = arena_alloc(memory, (count + 1) * sizeof *all);
    if (!all) {
        return FAIL_MEMORY(memory->book, "a pickle", input->error);
    }
    count = 0;
    for (const pickle_link *link = ids->first; link; link = link->next) {
        if (!read_storage(&link->value, &all[count++])) {
            return cursor_reject(input, "its pickle has a persistent id that is no storage");
        }
    }
    qsort(all, count, sizeof *all, compare_keys);
    found->storages = all;
    for (uint32_t i = 0; i < count; i++) {
        const storage *last = found->storage_count > 0 ? &all[found->storage_count - 1] : NULL;
        if (!last || compare_keys(last, &all[i]) != 0) {
            all[found->storage_count++] = all[i];
        } else if (last->bytes != all[i].bytes) {
            return cursor_reject(input, "its storage %s has two sizes", last->key);
        }
    }
    return SNUG_OK;
}

snug_status state_dict_read(arena *memory, cursor *input, state_dict *found) {
    const uint64_t start = input->position;
    pickle whole;
    TRY(pickle_read(memory, input, is_known_global, &whole));
    *found = (state_dict){
        .source = input->source, .root = whole.root, .pickle_bytes = input->position - start};
    return collect_storages(memory, input, &whole.persistent_ids, found);
}

storage *state_dict_storage(const state_dict *saved, const char *key) {
    const storage wanted = {.key = key};
    return bsearch(&wanted, saved->storages, saved->storage_count, sizeof wanted, compare_keys);
}

/* ---- Tensors ---- */

typedef struct call {
    const char *function;
    const pickle_value *arguments;
    uint32_t count;
} call;

static call make_call(const pickle_value *function, const pickle_value *arguments) {
    if (function->kind != PICKLE_GLOBAL || arguments->kind != PICKLE_TUPLE) {
        return (call){.function = ""};
    }
    return (call){function->text, arguments->items, arguments->count};
}

static call as_call(const pickle_value *item) {
    return item->kind == PICKLE_CALL ? make_call(&item->items[0], &item->items[1])
                                     : (call){.function = ""};
}

static bool calls_family(const call *made, const char *prefix) {
    return starts_with(made->function, prefix);
}

/* Looks through parameters and tensors with attributes. False if `item` is no tensor. */
static bool find_rebuild(const pickle_value *item, call *rebuild) {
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

static bool read_sizes(const pickle_value *tuple, uint64_t sizes[TENSOR_MAX_RANK]) {
    bool valid = tuple->kind == PICKLE_TUPLE && tuple->count <= TENSOR_MAX_RANK;
    for (uint32_t i = 0; valid && i < tuple->count; i++) {
        valid = read_size(&tuple->items[i], &sizes[i]);
    }
    return valid;
}

/* The arguments are storage, offset, shape, strides, requires_grad, hooks, in version 3 a dtype,
 * and then perhaps flags. Leaves `offset` in values. */
static bool read_view(const call *rebuild, storage *base, tensor *entry) {
    const pickle_value *arguments = rebuild->arguments;
    if (rebuild->count < 4 || !read_storage(&arguments[0], base) ||
        !read_size(&arguments[1], &entry->offset) || !read_sizes(&arguments[2], entry->shape) ||
        !read_sizes(&arguments[3], entry->strides) || arguments[2].count != arguments[3].count) {
        return false;
    }
    entry->rank = arguments[2].count;
    entry->type = base->type;
    const bool has_dtype = calls_family(rebuild, REBUILD_TENSOR "_v3");
    if (has_dtype && (rebuild->count < 7 || !read_type(&arguments[6], &entry->type))) {
        return false;
    }
    /* The flags mark a view as negated or conjugated. */
    const uint32_t flags = has_dtype ? 7 : 6;
    return rebuild->count <= flags || arguments[flags].kind != PICKLE_DICT ||
           !arguments[flags].chain->first;
}

static uint64_t count_spanned(const tensor *entry) {
    uint64_t values = 1;
    for (uint32_t axis = 0; axis < entry->rank; axis++) {
        if (entry->shape[axis] == 0) {
            return 0;
        }
        values = size_add(values, size_mul(entry->shape[axis] - 1, entry->strides[axis]));
    }
    return values;
}

static snug_status add_tensor(const state_dict *saved, const pickle_value *name,
                              const call *rebuild, directory *list, snug_error *error) {
    tensor entry = {.name = name->text};
    storage named;
    if (!read_view(rebuild, &named, &entry)) {
        return FAIL_DAMAGED(saved->source, error,
                            "tensor %s is not a plain view of a storage in at most %d dimensions",
                            entry.name, TENSOR_MAX_RANK);
    }
    const storage *base = state_dict_storage(saved, named.key);
    const uint64_t size = type_find(entry.type)->block_bytes;
    entry.bytes = size_mul(count_spanned(&entry), size);
    const uint64_t start = entry.bytes > 0 ? size_mul(entry.offset, size) : 0;
    if (size_add(start, entry.bytes) > base->bytes) {
        return FAIL_DAMAGED(saved->source, error,
                            "tensor %s, of shape %s, reaches outside its storage", entry.name,
                            tensor_shape_format(&entry).text);
    }
    entry.offset = base->offset + start;
    return directory_add_tensor(list, &entry, name->count, error);
}

/* Training scripts put the weights one or two levels down. */
static const pickle_chain *find_inner(const pickle_chain *outer) {
    static const char *const keys[] = {"state_dict", "model_state_dict", "model", "module"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        for (const pickle_link *link = outer->first; link; link = link->next) {
            if (link->value.kind == PICKLE_DICT && pickle_is(&link->key, PICKLE_TEXT, keys[i])) {
                return link->value.chain;
            }
        }
    }
    return outer;
}

snug_status state_dict_add_tensors(const state_dict *saved, directory *list, snug_error *error) {
    if (list->bare_tensor) {
        call rebuild;
        return find_rebuild(&saved->root, &rebuild)
                   ? add_tensor(saved, &(pickle_value){.text = "0", .count = 1}, &rebuild, list,
                                error)
                   : FAIL(error, SNUG_BAD_MODEL, "%s holds no bare tensor", saved->source->path);
    }
    if (saved->root.kind != PICKLE_DICT) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s holds no state dict; save the model with torch.save(model.state_dict(), "
                    "path)",
                    saved->source->path);
    }
    const pickle_chain *members = saved->root.chain;
    for (int i = 0; i < MAX_WRAPPERS; i++) {
        members = find_inner(members);
    }
    /* A reference repeats a name for two bytes, but names that differ are each spelled out. */
    uint64_t spelled_bytes = 0;
    for (const pickle_link *link = members->first; link; link = link->next) {
        call rebuild;
        if (link->key.kind != PICKLE_TEXT || !find_rebuild(&link->value, &rebuild)) {
            continue;
        }
        spelled_bytes += link->key.count + LEAST_MEMBER_BYTES;
        if (spelled_bytes > saved->pickle_bytes) {
            return FAIL_DAMAGED(saved->source, error, "it has duplicates among its tensors");
        }
        TRY(add_tensor(saved, &link->key, &rebuild, list, error));
    }
    return SNUG_OK;
}
