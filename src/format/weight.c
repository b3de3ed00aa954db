#include "format/weight.h"

#include "base/size.h"
#include "format/packed/packed.h"

#include <string.h>

/* ---- The layout of transposed matrices and strided views ---- */

/* A strided weight is copied in squares of this side, which fit the first-level cache. */
#define TILE 32

/* Indices into Weight.detail: the tensor's axes for rows and columns, and the step along each. */
enum { STRIDED_ROW_AXIS, STRIDED_COLUMN_AXIS, STRIDED_ROW_STEP, STRIDED_COLUMN_STEP };

/* How a range of rows is read, and where its values then lie. All counts are in values. */
typedef struct ReadPattern {
    uint64_t row_stride;            /* from one row to the next in the file */
    uint64_t runs, run, pitch;      /* `runs` reads of `run` values, `pitch` apart */
    uint64_t row_step, column_step; /* from one row or column to the next in memory */
} ReadPattern;

static ReadPattern choose_pattern(const Weight *weight, uint32_t count) {
    const uint64_t *strides = weight->parts[0]->strides;
    const uint32_t *detail = weight->detail;
    const uint64_t columns = weight->format.columns;
    const uint64_t row_stride =
        weight->rows > 1 ? strides[detail[STRIDED_ROW_AXIS]] * detail[STRIDED_ROW_STEP] : 0;
    const uint64_t column_stride =
        columns > 1 ? strides[detail[STRIDED_COLUMN_AXIS]] * detail[STRIDED_COLUMN_STEP] : 0;
    const uint64_t row_span = (columns - 1) * column_stride + 1;
    const uint64_t column_span = (count - 1) * row_stride + 1;
    if (row_stride >= row_span) {
        return (ReadPattern){row_stride, count, row_span, row_stride, row_span, column_stride};
    }
    if (weight->rows > 1 && column_stride > (weight->rows - 1) * row_stride) {
        return (ReadPattern){row_stride,    columns,    column_span,
                             column_stride, row_stride, column_span};
    }
    const uint64_t span = row_span + column_span - 1;
    return (ReadPattern){row_stride, 1, span, span, row_stride, column_stride};
}

static uint32_t strided_extents(const Weight *weight, uint32_t first, uint32_t count,
                                Extent out[WEIGHT_MAX_PARTS]) {
    const Tensor *values = weight->parts[0];
    const uint64_t size = type_find(values->type)->block_bytes;
    const ReadPattern pattern = choose_pattern(weight, count);
    out[0] = (Extent){.file = values->file,
                      .offset = weight_offset(weight) + first * pattern.row_stride * size,
                      .run_bytes = pattern.run * size,
                      .runs = pattern.runs,
                      .pitch = pattern.pitch * size};
    return 1;
}

typedef uint16_t Halves __attribute__((vector_size(16)));
typedef uint32_t Words __attribute__((vector_size(16)));

/* Transposes a square of 16-byte lines. Interleaving line i with line i + side / 2, log2(side)
 * times over, is a transposition. */
ALWAYS_INLINE void transpose_square(const uint8_t *in, size_t in_pitch, uint8_t *out,
                                    size_t out_pitch, size_t size) {
    const size_t side = sizeof(Words) / size;
    Words lines[8], mixed[8];
#pragma GCC unroll 8
    for (size_t i = 0; i < side; i++) {
        memcpy(&lines[i], in + i * in_pitch, sizeof(Words));
    }
#pragma GCC unroll 3
    for (size_t round = size == 2 ? 0 : 1; round < 3; round++) {
#pragma GCC unroll 4
        for (size_t i = 0; i < side / 2; i++) {
            const Words a = lines[i], b = lines[i + side / 2];
            const Halves c = (Halves)a, d = (Halves)b;
            mixed[2 * i] = size == 2
                               ? (Words)(Halves){c[0], d[0], c[1], d[1], c[2], d[2], c[3], d[3]}
                               : (Words){a[0], b[0], a[1], b[1]};
            mixed[2 * i + 1] = size == 2
                                   ? (Words)(Halves){c[4], d[4], c[5], d[5], c[6], d[6], c[7], d[7]}
                                   : (Words){a[2], b[2], a[3], b[3]};
        }
#pragma GCC unroll 8
        for (size_t i = 0; i < side; i++) {
            lines[i] = mixed[i];
        }
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < side; i++) {
        memcpy(out + i * out_pitch, &lines[i], sizeof(Words));
    }
}

ALWAYS_INLINE void transpose_tile(const uint8_t *in, size_t in_pitch, uint8_t *out,
                                  size_t out_pitch, size_t size) {
    const size_t side = sizeof(Words) / size;
    for (size_t row = 0; row < TILE; row += side) {
        for (size_t column = 0; column < TILE; column += side) {
            transpose_square(in + column * in_pitch + row * size, in_pitch,
                             out + row * out_pitch + column * size, out_pitch, size);
        }
    }
}

typedef struct CopySteps {
    size_t size;                  /* the bytes of one value */
    size_t row_step, column_step; /* the input's strides, in bytes */
    size_t out_pitch;
} CopySteps;

ALWAYS_INLINE void copy_values(const CopySteps *steps, const uint8_t *in, size_t rows,
                               size_t columns, uint8_t *restrict out, size_t size) {
    for (size_t row = 0; row < rows; row++) {
        for (size_t column = 0; column < columns; column++) {
            memcpy(out + row * steps->out_pitch + column * size,
                   in + row * steps->row_step + column * steps->column_step, size);
        }
    }
}

static void copy_tile(const CopySteps *steps, const uint8_t *in, size_t rows, size_t columns,
                      uint8_t *out) {
    const size_t size = steps->size;
    const bool is_transposed = steps->row_step == size && rows == TILE && columns == TILE;
    if (is_transposed && size == 2) {
        transpose_tile(in, steps->column_step, out, steps->out_pitch, 2);
    } else if (is_transposed && size == 4) {
        transpose_tile(in, steps->column_step, out, steps->out_pitch, 4);
    } else if (size == 2) {
        copy_values(steps, in, rows, columns, out, 2);
    } else {
        copy_values(steps, in, rows, columns, out, size);
    }
}

static void strided_repack(const Weight *weight, const StoredRows *stored,
                           const uint32_t *column_order, uint32_t first, uint32_t count,
                           void *out) {
    (void)column_order;
    const size_t size = type_find(weight->format.type)->block_bytes,
                 columns = weight->format.columns;
    const ReadPattern pattern = choose_pattern(weight, stored->count);
    const CopySteps steps = {size, pattern.row_step * size, pattern.column_step * size,
                             weight->format.bytes};
    const uint8_t *in = stored->parts[0] + (first - stored->first) * steps.row_step;
    uint8_t *rows = out;
    if (pattern.column_step == 1) {
        for (size_t row = 0; row < count; row++) {
            memcpy(rows + row * steps.out_pitch, in + row * steps.row_step, steps.out_pitch);
        }
        return;
    }
    for (size_t row = 0; row < count; row += TILE) {
        for (size_t column = 0; column < columns; column += TILE) {
            copy_tile(&steps, in + row * steps.row_step + column * steps.column_step,
                      size_min(TILE, count - row), size_min(TILE, columns - column),
                      rows + row * steps.out_pitch + column * size);
        }
    }
}

/* The layout of strided views handles only unquantised types, and accepts any range of rows. */
static const struct WeightLayout strided_layout = {strided_extents, strided_repack};

/* ---- Binding ---- */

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

/* Binds a weight that is stored as one tensor. `found` must have the shape of `expected`. */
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

/* ---- Narrowed weights, whose `detail[0]` is their stored type ---- */

static RowFormat stored_format(const Weight *weight) {
    return row_format_of((WeightType)weight->detail[0], weight->format.columns);
}

static uint32_t narrowed_extents(const Weight *weight, uint32_t first, uint32_t count,
                                 Extent out[WEIGHT_MAX_PARTS]) {
    Weight plain = *weight;
    plain.layout = NULL;
    plain.format = stored_format(weight);
    return weight_extents(&plain, first, count, out);
}

static void narrowed_repack(const Weight *weight, const StoredRows *stored,
                            const uint32_t *column_order, uint32_t first, uint32_t count,
                            void *out) {
    (void)column_order;
    const RowFormat format = stored_format(weight);
    uint8_t *to = out;
    float values[256];
    for (uint64_t row = first - stored->first; count-- > 0; row++) {
        for (uint32_t at = 0; at < format.columns; at += COUNT_OF(values)) {
            const RowFormat part =
                row_format_of(TYPE_Q8_0, (uint32_t)size_min(format.columns - at, COUNT_OF(values)));
            type_find(format.type)
                ->unpack(&format, stored->parts[0] + row * format.bytes, at, part.columns, values);
            if (!row_quantize(&part, values, to)) {
                memset(to, 0, part.bytes);
            }
            to += part.bytes;
        }
    }
}

void weight_narrow(Weight *weight) {
    static const struct WeightLayout narrowed = {narrowed_extents, narrowed_repack};
    const RowFormat *format = &weight->format;
    if (weight->layout == NULL && format->bytes >= 2 * (uint64_t)format->columns &&
        row_format_is_regular(format)) {
        weight->layout = &narrowed;
        weight->detail[0] = format->type;
        weight->format = row_format_of(TYPE_Q8_0, format->columns);
    }
}

/* ---- Any layout ---- */

uint32_t weight_extents(const Weight *weight, uint32_t first, uint32_t count,
                        Extent out[WEIGHT_MAX_PARTS]) {
    if (weight->layout) {
        return weight->layout->extents(weight, first, count, out);
    }
    const uint64_t offset = weight_offset(weight) + first * weight->format.bytes;
    out[0] = extent_contiguous(weight->parts[0]->file, offset, count * weight->format.bytes);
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
