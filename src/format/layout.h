/* How the rows of a weight that is not stored row after row are found and put in order. */
#ifndef SNUG_FORMAT_LAYOUT_H
#define SNUG_FORMAT_LAYOUT_H

#include "format/weight.h"

/* The two members keep the contracts of weight_extents and weight_repack. */
struct WeightLayout {
    uint32_t (*extents)(const Weight *weight, uint32_t first, uint32_t count,
                        Extent out[WEIGHT_MAX_PARTS]);
    void (*repack)(const Weight *weight, const StoredRows *stored, const uint32_t *column_order,
                   uint32_t first, uint32_t count, void *out);
};

static inline uint32_t axis_cut_length(AxisCut cut, uint64_t whole) {
    return (uint32_t)(cut.parts > 1 ? whole / cut.parts : whole);
}

/* The first line of a part with `length` of them. */
static inline uint64_t axis_cut_first(AxisCut cut, uint32_t length) {
    return cut.interleaved ? cut.part : (uint64_t)cut.part * length;
}

static inline uint32_t axis_cut_step(AxisCut cut) {
    return cut.interleaved && cut.parts > 1 ? cut.parts : 1;
}

snug_status tensor_refuse_missing(const Checkpoint *checkpoint, const char *name,
                                  const char *suffix, snug_error *error);
snug_status tensor_refuse_shape(const Checkpoint *checkpoint, const Tensor *found,
                                const Tensor *wanted, snug_error *error);

/* The tensor named `module` followed by `suffix` (such as ".weight"), or NULL. */
const Tensor *checkpoint_find_part(const Checkpoint *checkpoint, const char *module,
                                   const char *suffix);

/* Whether the values lie in row-major order without gaps. PyTorch's views need not. */
bool tensor_is_dense(const Tensor *tensor);

typedef struct ShapeText {
    char text[TENSOR_MAX_RANK * 22 + 3];
} ShapeText;

/* "[4096, 11008]", for messages. */
ShapeText tensor_shape_format(const Tensor *tensor);

#endif
