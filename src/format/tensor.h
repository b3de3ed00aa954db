/* Looks up a checkpoint's tensors, and works with their shapes. */
#ifndef SNUG_FORMAT_TENSOR_H
#define SNUG_FORMAT_TENSOR_H

#include "format/checkpoint.h"

#define MAX_TENSOR_NAME 1024

/* Returns the tensor named `module` followed by `suffix` (such as ".weight"), or NULL. */
const Tensor *checkpoint_find_part(const Checkpoint *checkpoint, const char *module,
                                   const char *suffix);

/* Sets row-major strides and `bytes`, which saturates. False if a row is not whole blocks. */
bool tensor_make_dense(Tensor *tensor);
/* Whether the values lie in row-major order without gaps, which a PyTorch view need not. */
bool tensor_is_dense(const Tensor *tensor);

typedef struct ShapeText {
    char text[TENSOR_MAX_RANK * 22 + 3];
} ShapeText;

/* Spells a shape for a message, as in "[4096, 11008]". */
ShapeText tensor_shape_format(const Tensor *tensor);

snug_status tensor_refuse_missing(const Checkpoint *checkpoint, const char *name,
                                  const char *suffix, snug_error *error);

snug_status tensor_refuse_shape(const Checkpoint *checkpoint, const Tensor *found,
                                const Tensor *expected, snug_error *error);

#endif
