#include "format/directory.h"

#include "base/size.h"
#include "format/diagnosis.h"
#include "format/parsing.h"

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
    return SNUG_OK;
}

snug_status directory_add_shard(Directory *directory, const char *name, File **opened,
                                snug_error *error) {
    TRY(directory_add_file(directory, name, opened, error));
    if (!*opened) {
        return FAIL(error, SNUG_BAD_MODEL, "the shard %s is missing; download it into %s", name,
                    directory->weights->path);
    }
    CheckpointFormat format;
    TRY(diagnose_format(*opened, &format, error));
    if (directory->checkpoint->file_count == 1) {
        directory->checkpoint->format = format;
    } else if (format != directory->checkpoint->format) {
        return FAIL_DAMAGED(*opened, error, "it is not in the format of the other shards");
    }
    return SNUG_OK;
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
