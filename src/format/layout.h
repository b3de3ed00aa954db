/* How the rows of a weight that is not stored row after row are found and put in order. */
#ifndef SNUG_FORMAT_LAYOUT_H
#define SNUG_FORMAT_LAYOUT_H

#include "format/weight.h"

/* The two members keep the contracts of weight_extents and weight_repack. */
struct weight_layout {
    uint32_t (*extents)(const weight *view, uint32_t first, uint32_t count,
                        extent out[WEIGHT_MAX_PARTS]);
    void (*repack)(const weight *view, const stored_rows *stored, const uint32_t *column_order,
                   uint32_t first, uint32_t count, void *out);
};

/* The tensor named `module` followed by `suffix` (such as ".weight"), or NULL. */
const tensor *checkpoint_find_part(const checkpoint *source, const char *module,
                                   const char *suffix);

/* Whether the values lie in row-major order without gaps. PyTorch's views need not. */
bool tensor_is_dense(const tensor *entry);

typedef struct shape_text {
    char text[TENSOR_MAX_RANK * 22 + 3];
} shape_text;

/* "[4096, 11008]", for messages. */
shape_text tensor_shape_format(const tensor *entry);

#endif
