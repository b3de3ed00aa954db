/* Repacks transposed matrices and strided views into contiguous rows. */
#include "base/size.h"
#include "format/layout.h"

#include <string.h>

/* A tile's rows and columns both stay in the first-level cache. */
#define TILE 32

/* Describes how a range of rows is read, and where its values then lie. All counts are in
 * values. */
typedef struct ReadPattern {
    uint64_t row_stride; /* in the file */
    uint64_t runs, run, pitch;
    uint64_t row_step, column_step; /* in memory */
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
static inline __attribute__((always_inline)) void
transpose_square(const uint8_t *in, size_t in_pitch, uint8_t *out, size_t out_pitch, size_t size) {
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

static inline __attribute__((always_inline)) void
transpose_tile(const uint8_t *in, size_t in_pitch, uint8_t *out, size_t out_pitch, size_t size) {
    const size_t side = sizeof(Words) / size;
    for (size_t row = 0; row < TILE; row += side) {
        for (size_t column = 0; column < TILE; column += side) {
            transpose_square(in + column * in_pitch + row * size, in_pitch,
                             out + row * out_pitch + column * size, out_pitch, size);
        }
    }
}

typedef struct CopySteps {
    size_t size;                  /* of a value */
    size_t row_step, column_step; /* of the input, in bytes */
    size_t out_pitch;
} CopySteps;

static inline __attribute__((always_inline)) void copy_values(const CopySteps *steps,
                                                              const uint8_t *in, size_t rows,
                                                              size_t columns, uint8_t *restrict out,
                                                              size_t size) {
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

const struct WeightLayout strided_layout = {strided_extents, strided_repack};
