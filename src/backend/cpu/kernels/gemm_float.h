/* The f32 GEMM that attention and float panels share, and the matmul kernels that keep activations
 * in f32: for F32, F16, BF16 and, through its scalar `unpack`, any type without a kernel. A GEMM
 * output is one FMA chain in order of k, so it does not depend on the tiling. */
#ifndef SNUG_BACKEND_CPU_KERNELS_GEMM_FLOAT_H
#define SNUG_BACKEND_CPU_KERNELS_GEMM_FLOAT_H

#include "backend/cpu/kernels/vector_math.h"

#define GEMM_ROWS 6
#define GEMM_COLUMNS (GEMM_VECTORS * LANES)

/* out[row][column] (+)= the sum over k of left[row][k] × right[k][column]. Strides count values. */
typedef struct Gemm {
    uint32_t rows, depth;
    uint32_t columns; /* a multiple of LANES */
    const float *left;
    const uint8_t *right;
    float *out;
    uint64_t left_stride, right_stride, out_stride;
    bool adds;            /* accumulates into `out` instead of overwriting it */
    const uint8_t *ahead; /* if set, `right` is f16, and the same offsets here are prefetched */
} Gemm;

INLINE void gemm_micro_kernel(const Gemm *gemm, bool f16, uint64_t row, uint32_t rows,
                              uint64_t column, uint32_t vectors) {
    const uint64_t value_bytes = f16 ? 2 : 4;
    const float *left = gemm->left + row * gemm->left_stride;
    float *out = gemm->out + row * gemm->out_stride + column;
    vf sums[GEMM_ROWS][GEMM_VECTORS];
    UNROLLED for (uint64_t r = 0; r < rows; r++) {
        UNROLLED for (uint64_t v = 0; v < vectors; v++) {
            sums[r][v] = gemm->adds ? vf_load(out + r * gemm->out_stride + v * LANES) : vf_splat(0);
        }
    }
    _Pragma("GCC unroll 4") for (uint64_t k = 0; k < gemm->depth; k++) {
        vf right[GEMM_VECTORS];
        UNROLLED for (uint64_t v = 0; v < vectors; v++) {
            const uint64_t at = (k * gemm->right_stride + column + v * LANES) * value_bytes;
            right[v] = f16 ? vf_load_f16(gemm->right + at) : vf_load(gemm->right + at);
            if (f16 && v * LANES * value_bytes % CACHE_LINE == 0) {
                __builtin_prefetch(gemm->ahead + at, 0, 2);
            }
        }
        UNROLLED for (uint64_t r = 0; r < rows; r++) {
            const vf factor = vf_splat(left[r * gemm->left_stride + k]);
            UNROLLED for (uint32_t v = 0; v < vectors; v++) {
                sums[r][v] = vf_fma(factor, right[v], sums[r][v]);
            }
        }
    }
    UNROLLED for (uint64_t r = 0; r < rows; r++) {
        UNROLLED for (uint64_t v = 0; v < vectors; v++) {
            vf_store(out + r * gemm->out_stride + v * LANES, sums[r][v]);
        }
    }
}

/* Computes all whole tiles of height `rows` from `row` on. Returns the first row left over. */
INLINE uint32_t gemm_band(const Gemm *gemm, bool f16, uint32_t row, uint32_t rows) {
    for (; gemm->rows - row >= rows; row += rows) {
        uint32_t column = 0;
        for (; gemm->columns - column >= GEMM_COLUMNS; column += GEMM_COLUMNS) {
            gemm_micro_kernel(gemm, f16, row, rows, column, GEMM_VECTORS);
        }
        for (; column < gemm->columns; column += LANES) {
            gemm_micro_kernel(gemm, f16, row, rows, column, 1);
        }
    }
    return row;
}

INLINE void gemm_bands(const Gemm *gemm, bool f16) {
    uint32_t row = gemm_band(gemm, f16, 0, GEMM_ROWS);
    row = gemm_band(gemm, f16, row, 4);
    row = gemm_band(gemm, f16, row, 2);
    gemm_band(gemm, f16, row, 1);
}

static void gemm_run(const Gemm *gemm) {
    const Gemm local = *gemm; /* a local copy cannot alias `out` */
    if (local.ahead) {
        gemm_bands(&local, true);
    } else {
        gemm_bands(&local, false);
    }
}

/* ---- Matmul kernels for float weights ---- */

#define FLOAT_ROWS 4
#define FLOAT_TOKENS GEMM_VECTORS

typedef float FloatSlice[PANEL_COLUMNS];

INLINE uint64_t float_bytes(WeightType type) {
    return type == TYPE_F32 ? 4 : 2;
}

INLINE vf float_load(WeightType type, const uint8_t *values, uint64_t index) {
    const uint8_t *from = values + index * float_bytes(type);
    if (type == TYPE_F32) {
        return vf_load(from);
    }
    return type == TYPE_F16 ? vf_load_f16(from) : (vf)(vu_load_u16(from) << 16);
}

/* Whether the weights are stored as `type` and `columns` of them fill whole vectors. */
INLINE bool float_is_direct(WeightType type, const RowFormat *format, uint32_t columns) {
    return format->type == type && columns % LANES == 0;
}

static void float_pad(float *slice, uint32_t columns) {
    memset(slice + columns, 0, (size_round_up(columns, MAX_LANES) - columns) * sizeof *slice);
}

static void float_unpack(const RowSet *rows, uint32_t row, uint32_t first, uint32_t columns,
                         float *slice) {
    const RowFormat *format = rows->format;
    type_find(format->type)
        ->unpack(format, rows->first + row * rows->stride, first, columns, slice);
    float_pad(slice, columns);
}

static void float_prepare(const float *values, uint32_t columns, void *slice) {
    memcpy(slice, values, columns * sizeof *values);
    float_pad(slice, columns);
}

/* ---- Fused path: lanes are columns, reduced at the end of the row ---- */

INLINE void float_dots(WeightType type, const RowSet *rows, uint32_t columns, const float *slices,
                       uint32_t tokens, vf (*totals)[FLOAT_ROWS]) {
    vf sums[FLOAT_TOKENS][FLOAT_ROWS];
    UNROLLED for (uint32_t i = 0; i < tokens * FLOAT_ROWS; i++) {
        sums[i / FLOAT_ROWS][i % FLOAT_ROWS] = totals[i / FLOAT_ROWS][i % FLOAT_ROWS];
    }
    for (uint64_t column = 0; column < columns; column += LANES) {
        UNROLLED for (uint32_t row = 0; row < FLOAT_ROWS; row++) {
            const vf weights = float_load(type, rows->first + row * rows->stride, column);
            UNROLLED for (uint64_t token = 0; token < tokens; token++) {
                const vf values = vf_load(slices + token * PANEL_COLUMNS + column);
                sums[token][row] = vf_fma(weights, values, sums[token][row]);
            }
        }
    }
    UNROLLED for (uint32_t i = 0; i < tokens * FLOAT_ROWS; i++) {
        totals[i / FLOAT_ROWS][i % FLOAT_ROWS] = sums[i / FLOAT_ROWS][i % FLOAT_ROWS];
    }
}

INLINE void float_slice_dots(WeightType type, const RowSet *rows, uint32_t columns,
                             const float *slices, uint32_t tokens, vf (*totals)[FLOAT_ROWS]) {
    uint64_t token = 0;
    for (; tokens - token >= FLOAT_TOKENS; token += FLOAT_TOKENS) {
        float_dots(type, rows, columns, slices + token * PANEL_COLUMNS, FLOAT_TOKENS,
                   totals + token);
    }
    for (; token < tokens; token++) {
        float_dots(type, rows, columns, slices + token * PANEL_COLUMNS, 1, totals + token);
    }
}

static void float_unpacked_dots(const RowSet *rows, uint32_t first, uint32_t columns,
                                const float *slices, uint32_t tokens, vf (*totals)[FLOAT_ROWS]) {
    _Alignas(CACHE_LINE) FloatSlice unpacked[FLOAT_ROWS];
    for (uint32_t row = 0; row < FLOAT_ROWS; row++) {
        float_unpack(rows, row, first, columns, unpacked[row]);
    }
    const uint8_t *bytes = (const uint8_t *)unpacked;
    const RowSet plain = {NULL, bytes, sizeof(FloatSlice)};
    float_slice_dots(TYPE_F32, &plain, columns, slices, tokens, totals);
}

INLINE void float_fused(WeightType type, const RowSet *rows, const PreparedInput *input,
                        float *sums) {
    vf totals[FUSED_TOKENS][FLOAT_ROWS];
    memset(totals, 0, input->tokens * sizeof *totals);
    for (uint32_t first = 0; first < rows->format->columns; first += PANEL_COLUMNS) {
        const uint32_t columns = (uint32_t)size_min(rows->format->columns - first, PANEL_COLUMNS);
        const float *slices = (const float *)(input->slices + first / PANEL_COLUMNS * input->pitch);
        if (float_is_direct(type, rows->format, columns)) {
            const uint64_t at = first * float_bytes(type);
            const RowSet part = {NULL, rows->first + at, rows->stride};
            float_slice_dots(type, &part, columns, slices, input->tokens, totals);
        } else {
            float_unpacked_dots(rows, first, columns, slices, input->tokens, totals);
        }
    }
    for (uint32_t i = 0; i < input->tokens * FLOAT_ROWS; i++) {
        sums[i] = vf_reduce_add(totals[i / FLOAT_ROWS][i % FLOAT_ROWS]);
    }
}

/* GEMV over listed rows. Each tile prefetches the next, whose addresses hardware cannot predict. */
INLINE void float_indexed(WeightType type, const RowList *list, const PreparedInput *input,
                          float *sums) {
    const uint32_t columns = list->format->columns;
    const uint32_t line_values = CACHE_LINE / float_bytes(type);
    for (uint32_t row = 0; row < list->count; row += FLOAT_ROWS) {
        const uint8_t *rows[2 * FLOAT_ROWS];
        UNROLLED for (uint32_t i = 0; i < 2 * FLOAT_ROWS; i++) {
            rows[i] = row_list_at(list, row + i);
        }
        vf totals[FLOAT_ROWS] = {0};
        for (uint64_t column = 0; column < columns; column += line_values) {
            const float *values =
                (const float *)(input->slices + column / PANEL_COLUMNS * input->pitch) +
                column % PANEL_COLUMNS;
            UNROLLED for (uint32_t i = 0; i < FLOAT_ROWS; i++) {
                __builtin_prefetch(rows[FLOAT_ROWS + i] + column * float_bytes(type), 0, 2);
                UNROLLED for (uint32_t at = 0; at < line_values; at += LANES) {
                    totals[i] = vf_fma(float_load(type, rows[i], column + at), vf_load(values + at),
                                       totals[i]);
                }
            }
        }
        for (uint32_t i = 0; i < FLOAT_ROWS && row + i < list->count; i++) {
            sums[row + i] = vf_reduce_add(totals[i]);
        }
    }
}

/* ---- Panel path: a panel is [strips][PANEL_COLUMNS][GEMM_COLUMNS], with rows innermost ---- */

typedef float FloatStrip[PANEL_COLUMNS][GEMM_COLUMNS];

INLINE void float_pack(WeightType type, const RowSet *rows, uint32_t count, uint32_t first,
                       uint32_t columns, FloatStrip *panel) {
    _Alignas(CACHE_LINE) FloatSlice plain[LANES];
    for (uint32_t start = 0; start < count; start += LANES) {
        for (uint32_t lane = 0, row = start; lane < LANES; lane++, row++) {
            if (row >= count) {
                memset(plain[lane], 0, sizeof(FloatSlice));
            } else if (float_is_direct(type, rows->format, columns)) {
                for (uint32_t i = 0; i < columns; i += LANES) {
                    vf_store(plain[lane] + i,
                             float_load(type, rows->first + row * rows->stride, first + i));
                }
            } else {
                float_unpack(rows, row, first, columns, plain[lane]);
            }
        }
        transpose_rows((const float *)plain, PANEL_COLUMNS, columns,
                       (float *)panel[start / GEMM_COLUMNS] + start % GEMM_COLUMNS,
                       sizeof **panel / sizeof(float));
    }
}

static void float_multiply(const void *panel, uint32_t columns, const void *slices, uint32_t tokens,
                           float *sums) {
    for (uint32_t row = 0; row < PANEL_ROWS; row += GEMM_COLUMNS) {
        gemm_run(&(Gemm){
            .rows = tokens,
            .depth = columns,
            .columns = GEMM_COLUMNS,
            .left = slices,
            .left_stride = PANEL_COLUMNS,
            .right = (const uint8_t *)panel + row / GEMM_COLUMNS * sizeof(FloatStrip),
            .right_stride = (uint64_t)GEMM_COLUMNS,
            .out = sums + row,
            .out_stride = PANEL_ROWS,
            .adds = true,
        });
    }
}

#define FLOAT_KERNEL(name, type)                                                                   \
    static void name##_fused(const RowSet *rows, const PreparedInput *input, float *sums) {        \
        float_fused(type, rows, input, sums);                                                      \
    }                                                                                              \
    static void name##_indexed(const RowList *rows, const PreparedInput *input, float *sums) {     \
        float_indexed(type, rows, input, sums);                                                    \
    }                                                                                              \
    static void name##_pack(const RowSet *rows, uint32_t count, uint32_t first, uint32_t columns,  \
                            void *panel) {                                                         \
        float_pack(type, rows, count, first, columns, panel);                                      \
    }                                                                                              \
    static const MatmulKernel name##_kernel = {.slice_bytes = sizeof(FloatSlice),                  \
                                               .panel_bytes = PANEL_ROWS * sizeof(FloatSlice),     \
                                               .fused_rows = FLOAT_ROWS,                           \
                                               .panel_row_step = 1,                                \
                                               .burst_tokens = WHOLE_TILE_TOKENS,                  \
                                               .prepare = float_prepare,                           \
                                               .fused = name##_fused,                              \
                                               .indexed = name##_indexed,                          \
                                               .pack = name##_pack,                                \
                                               .multiply = float_multiply}

FLOAT_KERNEL(f32, TYPE_F32);
FLOAT_KERNEL(f16, TYPE_F16);
FLOAT_KERNEL(bf16, TYPE_BF16);

#endif
