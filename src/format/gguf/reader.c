/* Reads the tensor directory of a GGUF file of version 2 or 3, or of a set that gguf-split made. */
#include "format/diagnosis.h"
#include "format/directory.h"
#include "format/file_name.h"
#include "format/gguf/gguf.h"

#include <inttypes.h>
#include <string.h>

#define GGUF_MAX_RANK 4
/* A WeightType below this number is a GGUF type id. The higher ones are Snug's own. */
#define GGUF_TYPE_IDS 64

/* Adds one tensor. Its offset is still relative to the start of the data section. */
static snug_status read_tensor(Directory *directory, Cursor *cursor, uint64_t alignment) {
    char name[MAX_TENSOR_NAME + 1];
    const uint64_t length = cursor_integer(cursor, 8);
    if (length > MAX_TENSOR_NAME) {
        return cursor_reject(cursor, "a tensor's name claims %" PRIu64 " bytes", length);
    }
    cursor_read(cursor, name, length);
    name[length] = '\0';
    Tensor tensor = {.name = name, .rank = (uint32_t)cursor_integer(cursor, 4)};
    if (tensor.rank > GGUF_MAX_RANK) {
        return cursor_reject(cursor, "tensor %s claims %u dimensions", name, tensor.rank);
    }
    for (uint32_t axis = tensor.rank; axis-- > 0;) {
        tensor.shape[axis] = cursor_integer(cursor, 8);
    }
    const uint32_t type = (uint32_t)cursor_integer(cursor, 4);
    tensor.offset = cursor_integer(cursor, 8);
    TRY(cursor->status);
    if (type >= GGUF_TYPE_IDS || !type_find(type)) {
        const char *type_name = type_foreign_name(type);
        return FAIL(cursor->error, SNUG_BAD_MODEL,
                    "%s: tensor %s has type %s (id %u), which is not supported; use another "
                    "quantisation of the model, such as Q4_K_M or Q8_0",
                    cursor->file->path, name, type_name ? type_name : "unknown", type);
    }
    tensor.type = (WeightType)type;
    if (!tensor_make_dense(&tensor)) {
        return cursor_reject(cursor, "the rows of tensor %s, of shape %s, are not whole %s blocks",
                             name, tensor_shape_format(&tensor).text, type_find(type)->name);
    }
    if (tensor.offset % alignment != 0) {
        return cursor_reject(cursor, "tensor %s is not aligned to %" PRIu64 " bytes", name,
                             alignment);
    }
    return directory_add_tensor(directory, &tensor, length, cursor->error);
}

static snug_status read_tensors(Directory *directory, Cursor *cursor, const GgufMetadata *header) {
    int64_t alignment = GGUF_DEFAULT_ALIGNMENT;
    const Value *declared = value_get(header->pairs, "general.alignment");
    if (declared && (!value_as_integer(declared, &alignment) || alignment <= 0 ||
                     (alignment & (alignment - 1)) != 0)) {
        return cursor_reject(cursor, "general.alignment is not a power of two");
    }
    if (header->tensor_count > MAX_TENSORS) {
        return cursor_reject(cursor, "it claims %" PRIu64 " tensors, and the limit is %d",
                             header->tensor_count, MAX_TENSORS);
    }
    Checkpoint *checkpoint = directory->checkpoint;
    const uint32_t first = checkpoint->tensor_count;
    for (uint64_t i = 0; i < header->tensor_count; i++) {
        TRY(read_tensor(directory, cursor, (uint64_t)alignment));
    }
    const uint64_t data_start = size_round_up(cursor->position, (uint64_t)alignment);
    for (uint32_t i = first; i < checkpoint->tensor_count; i++) {
        checkpoint->tensors[i].offset = size_add(checkpoint->tensors[i].offset, data_start);
    }
    return directory_check_ranges(directory, first, cursor->error);
}

static int64_t integer_or(const Value *pairs, const char *key, int64_t fallback) {
    int64_t found;
    return value_as_integer(value_get(pairs, key), &found) ? found : fallback;
}

typedef struct SplitPlace {
    int64_t index, count;
} SplitPlace;

/* Reads one file's header, and sets `*place` to its position among the parts of a split GGUF. The
 * tensors are added only if that position is `index`. The metadata is kept only for index 0. */
static snug_status read_part(Directory *directory, File *file, int64_t index, SplitPlace *place,
                             snug_error *error) {
    Arena scratch = {.ledger = directory->ledger};
    GgufMetadata header = {0};
    Cursor cursor = cursor_open(directory->ledger, file, 0, GGUF_MAX_HEADER_BYTES, error);
    snug_status status =
        gguf_metadata_read(index == 0 ? &directory->checkpoint->arena : &scratch, &cursor, &header);
    place->count = integer_or(header.pairs, "split.count", 1);
    place->index = place->count > 1 ? integer_or(header.pairs, "split.no", 0) : 0;
    if (index == 0) {
        directory->checkpoint->settings = header.pairs;
        directory->checkpoint->has_predictors = strcmp(header.magic, POWERINFER_MAGIC) == 0;
    }
    if (status == SNUG_OK && place->index == index && !directory->settings_only) {
        status = read_tensors(directory, &cursor, &header);
    }
    cursor_close(&cursor);
    arena_release(&scratch);
    return status;
}

static snug_status add_part(Directory *directory, const PartName *set, uint32_t index,
                            snug_error *error) {
    char name[FILE_NAME_BYTES];
    File *file;
    SplitPlace place;
    part_name_format(set, index + 1, name);
    TRY(directory_add_shard(directory, name, &file, error));
    if (directory->checkpoint->format != FORMAT_GGUF) {
        return FAIL_DAMAGED(file, error, "it is not a GGUF file");
    }
    TRY(read_part(directory, file, index, &place, error));
    if (place.index != index || place.count != set->total) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is not part %u of %u, as its name says; download the parts again",
                    file->path, index + 1, set->total);
    }
    return SNUG_OK;
}

static snug_status add_other_parts(Directory *directory, const char *name, SplitPlace place,
                                   snug_error *error) {
    const Checkpoint *checkpoint = directory->checkpoint;
    PartName set;
    if (!part_name_parse(name, &set) || set.total != place.count) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is one of %" PRId64 " parts, but its name does not lead to the others; "
                    "name them like model-00001-of-%05" PRId64 ".gguf, in one folder",
                    checkpoint->files[0]->path, place.count, place.count);
    }
    if (place.index != 0) {
        directory_drop_file(directory);
        TRY(add_part(directory, &set, 0, error));
    }
    if (directory->settings_only) {
        return SNUG_OK;
    }
    for (uint32_t index = 1; index < set.total; index++) {
        TRY(add_part(directory, &set, index, error));
    }
    const int64_t total =
        integer_or(checkpoint->settings, "split.tensors.count", checkpoint->tensor_count);
    if (total != checkpoint->tensor_count) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "the parts of %s hold %u tensors instead of %" PRId64
                    "; they may be from different versions, so download them again",
                    checkpoint->path, checkpoint->tensor_count, total);
    }
    return SNUG_OK;
}

snug_status gguf_read(Directory *directory, File *file, const char *name, snug_error *error) {
    SplitPlace place;
    TRY(read_part(directory, file, 0, &place, error));
    if (place.count > 1) {
        TRY(add_other_parts(directory, name, place, error));
    }
    const Checkpoint *checkpoint = directory->checkpoint;
    if (value_is_string(value_get(checkpoint->settings, "general.type"), "adapter")) {
        return FAIL(error, SNUG_BAD_MODEL, "%s " ADAPTER_REFUSAL, checkpoint->files[0]->path);
    }
    return ollama_translate(directory->checkpoint, error);
}
