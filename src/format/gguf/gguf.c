/* GGUF versions 2 and 3: the tensor directory of one file, or of a set that gguf-split made. */
#include "format/diagnosis.h"
#include "format/file_name.h"
#include "format/gguf/gguf_metadata.h"
#include "format/layout.h"
#include "format/gguf/ollama_dialect.h"
#include "format/readers.h"

#include <inttypes.h>
#include <string.h>

#define GGUF_MAX_RANK 4
/* From here on, weight_type's values are not GGUF's. */
#define GGUF_TYPE_IDS 64

static snug_status refuse_type(const cursor *input, const char *name, uint32_t id) {
    const char *type = type_foreign_name(id);
    return FAIL(input->error, SNUG_BAD_MODEL,
                "%s: tensor %s has type %s (id %u), which is not supported; use another "
                "quantisation of the model, such as Q4_K_M or Q8_0",
                input->source->path, name, type ? type : "unknown", id);
}

/* Leaves the offset relative to the start of the data. */
static snug_status read_tensor(directory *list, cursor *input, uint64_t alignment) {
    char name[MAX_TENSOR_NAME + 1];
    const uint64_t length = cursor_integer(input, 8);
    if (length > MAX_TENSOR_NAME) {
        return cursor_reject(input, "a tensor's name claims %" PRIu64 " bytes", length);
    }
    cursor_read(input, name, length);
    name[length] = '\0';
    tensor entry = {.name = name, .rank = (uint32_t)cursor_integer(input, 4)};
    if (entry.rank > GGUF_MAX_RANK) {
        return cursor_reject(input, "tensor %s claims %u dimensions", name, entry.rank);
    }
    for (uint32_t axis = entry.rank; axis-- > 0;) {
        entry.shape[axis] = cursor_integer(input, 8);
    }
    const uint32_t type = (uint32_t)cursor_integer(input, 4);
    entry.offset = cursor_integer(input, 8);
    TRY(input->status);
    if (type >= GGUF_TYPE_IDS || !type_find(type)) {
        return refuse_type(input, name, type);
    }
    entry.type = (weight_type)type;
    if (!tensor_make_dense(&entry)) {
        return cursor_reject(input, "the rows of tensor %s, of shape %s, are not whole %s blocks",
                             name, tensor_shape_format(&entry).text, type_find(type)->name);
    }
    if (entry.offset % alignment != 0) {
        return cursor_reject(input, "tensor %s is not aligned to %" PRIu64 " bytes", name,
                             alignment);
    }
    return directory_add_tensor(list, &entry, length, input->error);
}

static snug_status read_tensors(directory *list, cursor *input, const gguf_metadata *header) {
    int64_t alignment = GGUF_DEFAULT_ALIGNMENT;
    const value *declared = value_get(header->pairs, "general.alignment");
    if (declared && (!value_as_integer(declared, &alignment) || alignment <= 0 ||
                     (alignment & (alignment - 1)) != 0)) {
        return cursor_reject(input, "general.alignment is not a power of two");
    }
    if (header->tensor_count > MAX_TENSORS) {
        return cursor_reject(input, "it claims %" PRIu64 " tensors, and the limit is %d",
                             header->tensor_count, MAX_TENSORS);
    }
    checkpoint *target = list->target;
    const uint32_t first = target->tensor_count;
    for (uint64_t i = 0; i < header->tensor_count; i++) {
        TRY(read_tensor(list, input, (uint64_t)alignment));
    }
    const uint64_t data_start = size_round_up(input->position, (uint64_t)alignment);
    for (uint32_t i = first; i < target->tensor_count; i++) {
        target->tensors[i].offset = size_add(target->tensors[i].offset, data_start);
    }
    return directory_check_ranges(list, first, input->error);
}

static int64_t integer_or(const value *pairs, const char *key, int64_t fallback) {
    int64_t found;
    return value_as_integer(value_get(pairs, key), &found) ? found : fallback;
}

typedef struct split_place {
    int64_t index, count;
} split_place;

/* Says where the file belongs in its set. Only if that is `index` are its tensors added and, for
 * the first part, its settings kept. */
static snug_status read_part(directory *list, file *source, int64_t index, split_place *place,
                             snug_error *error) {
    arena scratch = {.book = list->book};
    gguf_metadata header = {0};
    cursor input;
    snug_status status = cursor_open(list->book, source, 0, GGUF_MAX_HEADER_BYTES, &input, error);
    if (status == SNUG_OK) {
        status = gguf_metadata_read(index == 0 ? &list->target->memory : &scratch, &input, &header);
    }
    place->count = integer_or(header.pairs, "split.count", 1);
    place->index = place->count > 1 ? integer_or(header.pairs, "split.no", 0) : 0;
    if (index == 0) {
        list->target->settings = header.pairs;
        list->target->has_predictors = strcmp(header.magic, POWERINFER_MAGIC) == 0;
    }
    if (status == SNUG_OK && place->index == index && !list->settings_only) {
        status = read_tensors(list, &input, &header);
    }
    cursor_close(&input);
    arena_release(&scratch);
    return status;
}

static snug_status add_part(directory *list, const part_name *set, uint32_t index,
                            snug_error *error) {
    char name[FILE_NAME_BYTES];
    file *source;
    split_place place;
    part_name_format(set, index + 1, name);
    TRY(directory_add_shard(list, name, &source, error));
    if (list->target->format != FORMAT_GGUF) {
        return FAIL_DAMAGED(source, error, "it is not a GGUF file");
    }
    TRY(read_part(list, source, index, &place, error));
    if (place.index != index || place.count != set->total) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is not part %u of %u, as its name says; download the parts again",
                    source->path, index + 1, set->total);
    }
    return SNUG_OK;
}

static snug_status add_other_parts(directory *list, const char *name, split_place given,
                                   snug_error *error) {
    const checkpoint *target = list->target;
    part_name set;
    if (!part_name_parse(name, &set) || set.total != given.count) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is one of %" PRId64 " parts, but its name does not lead to the others; "
                    "name them like model-00001-of-%05" PRId64 ".gguf, in one folder",
                    target->files[0]->path, given.count, given.count);
    }
    if (given.index != 0) {
        directory_drop_file(list);
        TRY(add_part(list, &set, 0, error));
    }
    if (list->settings_only) {
        return SNUG_OK;
    }
    for (uint32_t index = 1; index < set.total; index++) {
        TRY(add_part(list, &set, index, error));
    }
    const int64_t total = integer_or(target->settings, "split.tensors.count", target->tensor_count);
    if (total != target->tensor_count) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "the parts of %s hold %u tensors instead of %" PRId64
                    "; they may be from different versions, so download them again",
                    target->path, target->tensor_count, total);
    }
    return SNUG_OK;
}

snug_status gguf_read(directory *list, file *source, const char *name, snug_error *error) {
    split_place place;
    TRY(read_part(list, source, 0, &place, error));
    if (place.count > 1) {
        TRY(add_other_parts(list, name, place, error));
    }
    const checkpoint *target = list->target;
    if (value_is_string(value_get(target->settings, "general.type"), "adapter")) {
        return FAIL(error, SNUG_BAD_MODEL, "%s " ADAPTER_REFUSAL, target->files[0]->path);
    }
    return ollama_dialect_translate(list->target, error);
}
