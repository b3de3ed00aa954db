#include "format/directory.h"

#include "base/size.h"
#include "format/diagnosis.h"
#include "format/parsing.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static File *last_file(const Directory *directory) {
    return directory->checkpoint->files[directory->checkpoint->file_count - 1];
}

snug_status directory_add_file(Directory *directory, const char *name, File **opened,
                               snug_error *error) {
    Checkpoint *checkpoint = directory->checkpoint;
    if (checkpoint->file_count == MAX_FILES) {
        return FAIL(error, SNUG_BAD_MODEL, "%s has more than the limit of %d files; merge them",
                    checkpoint->path, MAX_FILES);
    }
    TRY(directory->weights->open(directory->weights, name, opened, error));
    if (!*opened) {
        return SNUG_OK;
    }
    if (!buffer_append(&directory->files, opened, sizeof(File *))) {
        file_close(*opened);
        return FAIL_MEMORY(directory->ledger, "the list of files", error);
    }
    checkpoint->files = directory->files.data;
    checkpoint->file_count++;
    const CheckpointFormat earlier = checkpoint->format;
    TRY(diagnose_format(*opened, &checkpoint->format, error));
    if (checkpoint->file_count > 1 && checkpoint->format != earlier) {
        return FAIL_DAMAGED(*opened, error, "it is not in the format of the other shards");
    }
    return SNUG_OK;
}

snug_status directory_add_shard(Directory *directory, const char *name, File **opened,
                                snug_error *error) {
    TRY(directory_add_file(directory, name, opened, error));
    return *opened ? SNUG_OK
                   : FAIL(error, SNUG_BAD_MODEL, "the shard %s is missing; download it into %s",
                          name, directory->weights->path);
}

void directory_drop_file(Directory *directory) {
    file_close(last_file(directory));
    directory->checkpoint->file_count--;
    directory->files.size -= sizeof(File *);
}

snug_status directory_add_tensor(Directory *directory, const Tensor *tensor, size_t name_length,
                                 snug_error *error) {
    Checkpoint *checkpoint = directory->checkpoint;
    if (name_length == 0 || name_length > MAX_TENSOR_NAME || memchr(tensor->name, 0, name_length)) {
        return FAIL_DAMAGED(last_file(directory), error,
                            "a tensor's name is empty, holds a NUL or is over %d bytes long",
                            MAX_TENSOR_NAME);
    }
    if (checkpoint->tensor_count == MAX_TENSORS) {
        return FAIL(error, SNUG_BAD_MODEL, "%s has more than the limit of %d tensors",
                    checkpoint->path, MAX_TENSORS);
    }
    Tensor added = *tensor;
    added.file = checkpoint->file_count - 1;
    added.name = arena_copy_text(&checkpoint->arena, tensor->name, name_length);
    if (!added.name || !buffer_append(&directory->tensors, &added, sizeof added)) {
        return FAIL_MEMORY(directory->ledger, "the tensor directory", error);
    }
    checkpoint->tensors = directory->tensors.data;
    checkpoint->tensor_count++;
    return SNUG_OK;
}

static int compare_offsets(const void *a, const void *b) {
    const Tensor *left = a, *right = b;
    if (left->offset != right->offset) {
        return left->offset < right->offset ? -1 : 1;
    }
    return (left->bytes > right->bytes) - (left->bytes < right->bytes);
}

snug_status directory_check_ranges(Directory *directory, uint32_t first, snug_error *error) {
    const uint32_t count = directory->checkpoint->tensor_count - first;
    if (count == 0) {
        return SNUG_OK;
    }
    Tensor *added = directory->checkpoint->tensors + first;
    const File *file = last_file(directory);
    qsort(added, count, sizeof *added, compare_offsets);
    uint64_t end = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (added[i].offset < end) {
            return FAIL_DAMAGED(file, error, "tensors %s and %s overlap", added[i - 1].name,
                                added[i].name);
        }
        end = size_add(added[i].offset, added[i].bytes);
        if (end > file->size) {
            char what[256];
            snprintf(what, sizeof what, "tensor %s", added[i].name);
            return FAIL_CUT_OFF(file, what, end, error);
        }
    }
    return SNUG_OK;
}

snug_status directory_finish(Directory *directory, snug_error *error) {
    const Checkpoint *checkpoint = directory->checkpoint;
    if (checkpoint->tensor_count > 1) {
        qsort(checkpoint->tensors, checkpoint->tensor_count, sizeof(Tensor), compare_names);
    }
    for (uint32_t i = 1; i < checkpoint->tensor_count; i++) {
        const Tensor *tensor = &checkpoint->tensors[i], *before = tensor - 1;
        if (compare_names(before, tensor) != 0) {
            continue;
        }
        if (before->file == tensor->file) {
            return FAIL_DAMAGED(checkpoint->files[tensor->file], error,
                                "it has a duplicate of tensor %s", tensor->name);
        }
        return FAIL(error, SNUG_BAD_MODEL,
                    "tensor %s is in %s and has a duplicate in %s; the shards may be from "
                    "different versions, so download them again",
                    tensor->name, checkpoint->files[before->file]->path,
                    checkpoint->files[tensor->file]->path);
    }
    return SNUG_OK;
}

/* ---- Looking tensors up, and their shapes. format/checkpoint.h declares these. ---- */

const Tensor *checkpoint_find(const Checkpoint *checkpoint, const char *name) {
    if (checkpoint->tensor_count == 0) {
        return NULL;
    }
    return bsearch(&name, checkpoint->tensors, checkpoint->tensor_count, sizeof(Tensor),
                   compare_names);
}

static int compare_prefix(const void *prefix, const void *entry) {
    return strncmp(prefix, ((const Tensor *)entry)->name, strlen(prefix));
}

bool checkpoint_has_prefix(const Checkpoint *checkpoint, const char *prefix) {
    return checkpoint->tensor_count > 0 &&
           bsearch(prefix, checkpoint->tensors, checkpoint->tensor_count, sizeof(Tensor),
                   compare_prefix);
}

const Tensor *checkpoint_find_part(const Checkpoint *checkpoint, const char *module,
                                   const char *suffix) {
    char name[MAX_TENSOR_NAME + 1];
    const int length = snprintf(name, sizeof name, "%s%s", module, suffix);
    return length <= MAX_TENSOR_NAME ? checkpoint_find(checkpoint, name) : NULL;
}

bool tensor_make_dense(Tensor *tensor) {
    const TypeTraits *traits = type_find(tensor->type);
    uint64_t values = 1;
    for (uint32_t axis = tensor->rank; axis-- > 0;) {
        tensor->strides[axis] = values;
        values = size_mul(values, tensor->shape[axis]);
    }
    tensor->bytes = values == SIZE_HUGE
                        ? SIZE_HUGE
                        : size_mul(values / traits->block_values, traits->block_bytes);
    const uint64_t columns = tensor->rank > 0 ? tensor->shape[tensor->rank - 1] : 1;
    return columns % traits->block_values == 0;
}

bool tensor_is_dense(const Tensor *tensor) {
    uint64_t values = 1;
    for (uint32_t axis = tensor->rank; axis-- > 0;) {
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != values) {
            return false;
        }
        values = size_mul(values, tensor->shape[axis]);
    }
    return true;
}

ShapeText tensor_shape_format(const Tensor *tensor) {
    ShapeText shape = {"["};
    size_t length = 1;
    for (uint32_t axis = 0; axis < tensor->rank; axis++) {
        length += (size_t)snprintf(shape.text + length, sizeof shape.text - length, "%s%" PRIu64,
                                   axis > 0 ? ", " : "", tensor->shape[axis]);
    }
    shape.text[length] = ']';
    return shape;
}

snug_status tensor_refuse_missing(const Checkpoint *checkpoint, const char *name,
                                  const char *suffix, snug_error *error) {
    return FAIL_CORRUPT(
        error,
        "tensor %s%s is missing from %s; the checkpoint is incomplete or does not match "
        "its settings, so download it again",
        name, suffix, checkpoint->path);
}

snug_status tensor_refuse_shape(const Checkpoint *checkpoint, const Tensor *found,
                                const Tensor *expected, snug_error *error) {
    return FAIL(error, SNUG_BAD_MODEL,
                "tensor %s of %s has shape %s, but the settings call for %s; check that %s",
                found->name, checkpoint->path, tensor_shape_format(found).text,
                tensor_shape_format(expected).text,
                checkpoint->format == FORMAT_GGUF ? "the file was converted correctly"
                                                  : "config.json belongs to these weights");
}
