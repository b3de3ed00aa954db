#include "format/tensor.h"

#include "base/size.h"
#include "format/parsing.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
