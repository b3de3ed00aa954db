#include "format/weight.h"

#include "base/size.h"
#include "format/packed/mxfp4.h"
#include "format/packed/packed.h"
#include "format/strided.h"

#include <string.h>

snug_status tensor_refuse_missing(const checkpoint *source, const char *name, const char *suffix,
                                  snug_error *error) {
    return FAIL(error, SNUG_BAD_MODEL,
                "tensor %s%s is missing from %s; the checkpoint is incomplete or does not match "
                "its settings, so download it again",
                name, suffix, source->path);
}

snug_status tensor_refuse_shape(const checkpoint *source, const tensor *found, const tensor *wanted,
                                snug_error *error) {
    return FAIL(error, SNUG_BAD_MODEL,
                "tensor %s of %s has shape %s, but the settings call for %s; check that %s",
                found->name, source->path, tensor_shape_format(found).text,
                tensor_shape_format(wanted).text,
                source->format == FORMAT_GGUF ? "the file was converted correctly"
                                              : "config.json belongs to these weights");
}

/* Finds the axis of `found` for each of `wanted`. Axes of size 1 come and go between formats. */
static bool match_axes(const tensor *found, const tensor *wanted, uint32_t axes[]) {
    uint32_t axis = 0;
    for (uint32_t i = 0; i <= wanted->rank; i++) {
        while (axis < found->rank && found->shape[axis] == 1) {
            axis++;
        }
        if (i < wanted->rank && wanted->shape[i] != 1) {
            if (axis == found->rank || found->shape[axis] != wanted->shape[i]) {
                return false;
            }
            axes[i] = axis++;
        }
    }
    return axis == found->rank;
}

/* The shape of a tensor that holds such a matrix. */
static tensor shape_around(uint32_t rows, uint32_t columns, const tensor_cut *cut) {
    const uint64_t down = rows * size_max(cut->rows.parts, 1);
    const uint64_t across = columns * size_max(cut->columns.parts, 1);
    tensor wanted = {.rank = cut->count ? 3 : 2, .shape = {cut->count}};
    wanted.shape[wanted.rank - 2] = cut->transposed ? across : down;
    wanted.shape[wanted.rank - 1] = cut->transposed ? down : across;
    return wanted;
}

/* `wanted` is the shape that `found` must have: a vector's, or that around the cut. */
static snug_status bind_plain(const checkpoint *source, const tensor *found, const tensor *wanted,
                              const tensor_cut *cut, weight *bound, snug_error *error) {
    const type_traits *traits = type_find(found->type);
    if (!traits->unpack) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "tensor %s of %s has type %s, which cannot be run as a weight; use a BF16, "
                    "GPTQ, AWQ or GGUF version of the model",
                    found->name, source->path, traits->name);
    }
    uint32_t axes[3] = {0};
    if (!match_axes(found, wanted, axes) || found->bytes == 0) {
        return tensor_refuse_shape(source, found, wanted, error);
    }
    const uint32_t last = wanted->rank - 1, before = last > 0 ? last - 1 : 0;
    const uint32_t down = cut->transposed ? last : before, across = cut->transposed ? before : last;
    const uint32_t rows = last > 0 ? axis_cut_length(cut->rows, wanted->shape[down]) : 1;
    const uint32_t columns = axis_cut_length(cut->columns, wanted->shape[across]);
    const uint64_t row_stride = found->strides[axes[down]];
    const uint64_t column_stride = found->strides[axes[across]];
    const uint64_t skipped = cut->index * found->strides[axes[0]] +
                             axis_cut_first(cut->rows, rows) * row_stride +
                             axis_cut_first(cut->columns, columns) * column_stride;
    *bound = (weight){.name = found->name,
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
                    found->name, source->path, traits->name, columns);
    }
    if (!is_row_major) {
        bound->layout = &strided_layout;
        bound->detail[STRIDED_ROW_AXIS] = axes[down];
        bound->detail[STRIDED_COLUMN_AXIS] = axes[across];
        bound->detail[STRIDED_ROW_STEP] = axis_cut_step(cut->rows);
        bound->detail[STRIDED_COLUMN_STEP] = axis_cut_step(cut->columns);
    }
    return SNUG_OK;
}

snug_status weight_bind(const checkpoint *source, const char *module, uint32_t rows,
                        uint32_t columns, unsigned flags, weight *bound, snug_error *error) {
    if (packed_exists(source, module)) {
        if (flags & BIND_PLAIN) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s of %s is a packed embedding table, which is not supported; use a "
                        "version of the model that leaves its embeddings unquantised",
                        module, source->path);
        }
        return packed_bind(source, module, rows, columns, bound, error);
    }
    const tensor *found = checkpoint_find_part(source, module, ".weight");
    if (!found) {
        return tensor_refuse_missing(source, module, ".weight", error);
    }
    const tensor_cut whole = {.transposed = (flags & BIND_TRANSPOSED) != 0};
    const tensor wanted = shape_around(rows, columns, &whole);
    return bind_plain(source, found, &wanted, &whole, bound, error);
}

snug_status weight_bind_cut(const checkpoint *source, const char *name, uint32_t rows,
                            uint32_t columns, const tensor_cut *cut, weight *bound,
                            snug_error *error) {
    const tensor *found = checkpoint_find(source, name);
    if (!found && checkpoint_find_part(source, name, "_blocks")) {
        return mxfp4_bind(source, name, rows, columns, cut, bound, error);
    }
    if (!found) {
        return tensor_refuse_missing(source, name, "", error);
    }
    if (found->type == TYPE_F8_E4M3 || found->type == TYPE_F8_E5M2) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "tensor %s of %s stacks FP8 matrices, which is not supported; use a version "
                    "with a tensor for each expert, or a BF16 or GGUF one",
                    name, source->path);
    }
    const tensor wanted = shape_around(rows, columns, cut);
    return bind_plain(source, found, &wanted, cut, bound, error);
}

snug_status weight_bind_vector(const checkpoint *source, const char *name, uint32_t length,
                               weight *bound, snug_error *error) {
    const tensor *found = checkpoint_find(source, name);
    if (!found) {
        return tensor_refuse_missing(source, name, "", error);
    }
    const tensor wanted = {.rank = 1, .shape = {length}};
    return bind_plain(source, found, &wanted, &(tensor_cut){0}, bound, error);
}

uint32_t weight_extents(const weight *view, uint32_t first, uint32_t count,
                        extent out[WEIGHT_MAX_PARTS]) {
    if (view->layout) {
        return view->layout->extents(view, first, count, out);
    }
    const uint64_t bytes = count * view->format.bytes;
    out[0] = (extent){.file = view->parts[0]->file,
                      .offset = weight_offset(view) + first * view->format.bytes,
                      .run_bytes = bytes,
                      .runs = 1,
                      .pitch = bytes};
    return 1;
}

void weight_repack(const weight *view, const stored_rows *stored, const uint32_t *column_order,
                   uint32_t first, uint32_t count, void *out) {
    if (view->layout) {
        view->layout->repack(view, stored, column_order, first, count, out);
    } else {
        memcpy(out, stored->parts[0] + (first - stored->first) * view->format.bytes,
               count * view->format.bytes);
    }
}
