/* The interface of weight layouts, which find and repack rows that are not stored one after
 * another. */
#ifndef SNUG_FORMAT_LAYOUT_H
#define SNUG_FORMAT_LAYOUT_H

#include "format/tensor.h"
#include "format/weight.h"

/* The two functions implement weight_extents and weight_repack for a layout. */
struct WeightLayout {
    uint32_t (*extents)(const Weight *weight, uint32_t first, uint32_t count,
                        Extent out[WEIGHT_MAX_PARTS]);
    void (*repack)(const Weight *weight, const StoredRows *stored, const uint32_t *column_order,
                   uint32_t first, uint32_t count, void *out);
};

static inline uint32_t axis_cut_length(AxisCut cut, uint64_t whole) {
    return (uint32_t)(cut.parts > 1 ? whole / cut.parts : whole);
}

/* Returns the index along the axis at which the cut's part starts. The part is `length` long. */
static inline uint64_t axis_cut_first(AxisCut cut, uint32_t length) {
    return cut.interleaved ? cut.part : (uint64_t)cut.part * length;
}

static inline uint32_t axis_cut_step(AxisCut cut) {
    return cut.interleaved && cut.parts > 1 ? cut.parts : 1;
}

/* Indices into Weight.detail: the tensor's axes for rows and columns, and the step along each. */
enum { STRIDED_ROW_AXIS, STRIDED_COLUMN_AXIS, STRIDED_ROW_STEP, STRIDED_COLUMN_STEP };

/* The layout of a transposed matrix or a strided view. It serves only types without blocks, and
 * accepts any range of rows. */
extern const struct WeightLayout strided_layout;

#endif
