#include "format/weight.h"

#include "base/size.h"
#include "format/layout.h"
#include "format/packed/packed.h"

#include <string.h>

/* Maps each axis of `expected` to an axis of `found`. Axes of size 1 are ignored, because formats
 * add and drop them freely. */
static bool match_axes(const Tensor *found, const Tensor *expected, uint32_t axes[]) {
    uint32_t axis = 0;
    for (uint32_t i = 0; i <= expected->rank; i++) {
        while (axis < found->rank && found->shape[axis] == 1) {
            axis++;
        }
        if (i < expected->rank && expected->shape[i] != 1) {
            if (axis == found->rank || found->shape[axis] != expected->shape[i]) {
                return false;
            }
            axes[i] = axis++;
        }
    }
    return axis == found->rank;
}

/* Returns the shape of a tensor from which `cut` takes a matrix of this size. */
static Tensor enclosing_shape(uint32_t rows, uint32_t columns, const TensorCut *cut) {
    const uint64_t all_rows = rows * size_max(cut->rows.parts, 1);
    const uint64_t all_columns = columns * size_max(cut->columns.parts, 1);
    Tensor expected = {.rank = cut->count ? 3 : 2, .shape = {cut->count}};
    expected.shape[expected.rank - 2] = cut->transposed ? all_columns : all_rows;
    expected.shape[expected.rank - 1] = cut->transposed ? all_rows : all_columns;
    return expected;
}

/* Binds a tensor that is not packed. `found` must have the shape of `expected`. */
static snug_status bind_plain(const Checkpoint *checkpoint, const Tensor *found,
                              const Tensor *expected, const TensorCut *cut, Weight *bound,
                              snug_error *error) {
    const TypeTraits *traits = type_find(found->type);
    if (!traits->unpack) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "tensor %s of %s has type %s, which cannot be run as a weight; use a BF16, "
                    "GPTQ, AWQ or GGUF version of the model",
                    found->name, checkpoint->path, traits->name);
    }
    uint32_t axes[3] = {0};
    if (!match_axes(found, expected, axes) || found->bytes == 0) {
        return tensor_refuse_shape(checkpoint, found, expected, error);
    }
    const uint32_t last = expected->rank - 1, before = last > 0 ? last - 1 : 0;
    const uint32_t row_axis = cut->transposed ? last : before,
                   column_axis = cut->transposed ? before : last;
    const uint32_t rows = last > 0 ? axis_cut_length(cut->rows, expected->shape[row_axis]) : 1;
    const uint32_t columns = axis_cut_length(cut->columns, expected->shape[column_axis]);
    const uint64_t row_stride = found->strides[axes[row_axis]];
    const uint64_t column_stride = found->strides[axes[column_axis]];
    const uint64_t skipped = cut->index * found->strides[axes[0]] +
                             axis_cut_first(cut->rows, rows) * row_stride +
                             axis_cut_first(cut->columns, columns) * column_stride;
    *bound = (Weight){.name = found->name,
                      .rows = rows,
                      .parts = {found},
                      .skip = skipped / traits->block_values * traits->block_bytes};
    const bool is_row_major = (columns == 1 || column_stride * axis_cut_step(cut->columns) == 1) &&
                              (rows == 1 || row_stride * axis_cut_step(cut->rows) == columns);
    if (!row_format_make(found->type, columns, 0, &bound->format) ||
        (!is_row_major && traits->block_values > 1)) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "tensor %s of %s has %s blocks that do not run along its rows of %u values; "
                    "convert the model again",
                    found->name, checkpoint->path, traits->name, columns);
    }
    if (!is_row_major) {
        bound->layout = &strided_layout;
        bound->detail[STRIDED_ROW_AXIS] = axes[row_axis];
        bound->detail[STRIDED_COLUMN_AXIS] = axes[column_axis];
        bound->detail[STRIDED_ROW_STEP] = axis_cut_step(cut->rows);
        bound->detail[STRIDED_COLUMN_STEP] = axis_cut_step(cut->columns);
    }
    return SNUG_OK;
}

snug_status weight_bind(const Checkpoint *checkpoint, const char *module, uint32_t rows,
                        uint32_t columns, unsigned flags, Weight *bound, snug_error *error) {
    if (packed_exists(checkpoint, module)) {
        if (flags & BIND_PLAIN) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s of %s is a packed embedding table, which is not supported; use a "
                        "version of the model that leaves its embeddings unquantised",
                        module, checkpoint->path);
        }
        return packed_bind(checkpoint, module, rows, columns, bound, error);
    }
    const Tensor *found = checkpoint_find_part(checkpoint, module, ".weight");
    if (!found) {
        return tensor_refuse_missing(checkpoint, module, ".weight", error);
    }
    const TensorCut whole = {.transposed = (flags & BIND_TRANSPOSED) != 0};
    const Tensor expected = enclosing_shape(rows, columns, &whole);
    return bind_plain(checkpoint, found, &expected, &whole, bound, error);
}

snug_status weight_bind_cut(const Checkpoint *checkpoint, const char *name, uint32_t rows,
                            uint32_t columns, const TensorCut *cut, Weight *bound,
                            snug_error *error) {
    const Tensor *found = checkpoint_find(checkpoint, name);
    if (!found && checkpoint_find_part(checkpoint, name, "_blocks")) {
        return mxfp4_bind(checkpoint, name, rows, columns, cut, bound, error);
    }
    if (!found) {
        return tensor_refuse_missing(checkpoint, name, "", error);
    }
    if (found->type == TYPE_F8_E4M3 || found->type == TYPE_F8_E5M2) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "tensor %s of %s stacks FP8 matrices, which is not supported; use a version "
                    "with a tensor for each expert, or a BF16 or GGUF one",
                    name, checkpoint->path);
    }
    const Tensor expected = enclosing_shape(rows, columns, cut);
    return bind_plain(checkpoint, found, &expected, cut, bound, error);
}

snug_status weight_bind_vector(const Checkpoint *checkpoint, const char *name, uint32_t length,
                               Weight *bound, snug_error *error) {
    const Tensor *found = checkpoint_find(checkpoint, name);
    if (!found) {
        return tensor_refuse_missing(checkpoint, name, "", error);
    }
    const Tensor expected = {.rank = 1, .shape = {length}};
    return bind_plain(checkpoint, found, &expected, &(TensorCut){0}, bound, error);
}

uint32_t weight_extents(const Weight *weight, uint32_t first, uint32_t count,
                        Extent out[WEIGHT_MAX_PARTS]) {
    if (weight->layout) {
        return weight->layout->extents(weight, first, count, out);
    }
    const uint64_t bytes = count * weight->format.bytes;
    out[0] = (Extent){.file = weight->parts[0]->file,
                      .offset = weight_offset(weight) + first * weight->format.bytes,
                      .run_bytes = bytes,
                      .runs = 1,
                      .pitch = bytes};
    return 1;
}

void weight_repack(const Weight *weight, const StoredRows *stored, const uint32_t *column_order,
                   uint32_t first, uint32_t count, void *out) {
    if (weight->layout) {
        weight->layout->repack(weight, stored, column_order, first, count, out);
    } else {
        memcpy(out, stored->parts[0] + (first - stored->first) * weight->format.bytes,
               count * weight->format.bytes);
    }
}
