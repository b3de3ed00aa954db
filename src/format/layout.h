/* A weight layout finds and repacks rows that a file does not store one after another. */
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

#endif
