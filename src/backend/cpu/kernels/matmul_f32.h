/* The matmul kernel that keeps activations in f32. It reads F32, F16 and BF16 weights itself, and
 * any other type through its scalar `unpack`. Each lane holds a different row, and an output is one
 * FMA chain in order of columns, in a panel or not. */
#ifndef SNUG_BACKEND_CPU_KERNELS_MATMUL_F32_H
#define SNUG_BACKEND_CPU_KERNELS_MATMUL_F32_H

#include "backend/cpu/kernels/gemm_float.h"
#include "backend/cpu/kernels/words.h"

/* Several vectors of rows give independent chains, which hide the latency of an FMA. */
#define FLOAT_ROWS MAX_LANES
#define FLOAT_VECTORS (FLOAT_ROWS / LANES)
#define FLOAT_STEP 16

typedef float FloatSlice[PANEL_COLUMNS];

/* A panel is [strips][PANEL_COLUMNS][GEMM_COLUMNS], with rows innermost. */
typedef vf FloatStrip[PANEL_COLUMNS][GEMM_VECTORS];

INLINE uint64_t float_bytes(WeightType type) {
    return type == TYPE_F32 ? 4 : type == TYPE_F16 || type == TYPE_BF16 ? 2 : 1;
}

/* Loads LANES consecutive values of F32, F16 or BF16. */
INLINE vf float_load(WeightType type, const uint8_t *values, uint64_t index) {
    const uint8_t *from = values + index * float_bytes(type);
    if (type == TYPE_F32) {
        return vf_load(from);
    }
    return type == TYPE_F16 ? vf_load_f16(from) : (vf)(vu_load_u16(from) << 16);
}

static void float_pad(float *slice, uint32_t columns) {
    memset(slice + columns, 0, (size_round_up(columns, FLOAT_STEP) - columns) * sizeof *slice);
}

static void float_unpack(const RowFormat *format, const uint8_t *row, uint32_t first,
                         uint32_t columns, float *slice) {
    type_find(format->type)->unpack(format, row, first, columns, slice);
    float_pad(slice, columns);
}

static void float_prepare(const float *values, uint32_t columns, void *slice) {
    memcpy(slice, values, columns * sizeof *values);
    float_pad(slice, columns);
}

/* Where a slice's weights go: into a panel from its row `row` on, or into products with `input`. */
typedef struct FloatSink {
    FloatStrip *panel;
    uint32_t row, tokens;
    const float *input;
    vf *sums;
} FloatSink;

INLINE void float_read(WeightType type, RowCursor from, vf columns[FLOAT_STEP]) {
    vu words[FLOAT_STEP];
    read_words(from, 0, (uint32_t)(FLOAT_STEP * float_bytes(type) / 4), words);
    UNROLLED for (uint32_t i = 0; i < FLOAT_STEP; i++) {
        const vu pair = words[type == TYPE_F32 ? i : i / 2];
        columns[i] = type == TYPE_F32   ? (vf)pair
                     : type == TYPE_F16 ? vf_from_f16(pair >> i % 2 * 16)
                                        : (vf)(i % 2 ? pair & 0xFFFF0000 : pair << 16);
    }
}

INLINE void float_emit(FloatSink sink, uint64_t column, uint64_t v, const vf columns[FLOAT_STEP]) {
    const uint64_t vector = sink.row / LANES + v;
    if (sink.panel) {
        UNROLLED for (uint32_t i = 0; i < FLOAT_STEP; i++) {
            sink.panel[vector / GEMM_VECTORS][column + i][vector % GEMM_VECTORS] = columns[i];
        }
    }
    for (uint64_t token = 0; token < sink.tokens; token++) {
        vf sum = sink.sums[token * FLOAT_VECTORS + v];
        UNROLLED for (uint32_t i = 0; i < FLOAT_STEP; i++) {
            sum = vf_fma(vf_splat(sink.input[token * PANEL_COLUMNS + column + i]), columns[i], sum);
        }
        sink.sums[token * FLOAT_VECTORS + v] = sum;
    }
}

INLINE void float_columns(WeightType type, const RowSet *set, uint64_t first, uint32_t count,
                          FloatSink sink) {
    for (uint64_t column = 0; column < count; column += FLOAT_STEP) {
        const uint64_t at = (first + column) * float_bytes(type);
        for (uint32_t row = 0; at % CACHE_LINE == 0 && sink.tokens && row < FLOAT_ROWS; row++) {
            __builtin_prefetch(set->ahead[row] + at, 0, 2);
        }
        _Pragma("GCC unroll 1") for (uint64_t v = 0; v < FLOAT_VECTORS; v++) {
            vf columns[FLOAT_STEP];
            float_read(type, (RowCursor){set->rows + v * LANES, at}, columns);
            float_emit(sink, column, v, columns);
        }
    }
}

static void float_slice(const RowSet *set, uint32_t first, uint32_t columns, FloatSink sink) {
    const WeightType type = columns % FLOAT_STEP == 0 ? set->format->type : TYPE_COUNT;
    _Alignas(CACHE_LINE) FloatSlice plain[FLOAT_ROWS];
    RowSet unpacked;
    if (type == TYPE_F16) {
        float_columns(TYPE_F16, set, first, columns, sink);
    } else if (type == TYPE_BF16) {
        float_columns(TYPE_BF16, set, first, columns, sink);
    } else {
        for (uint32_t row = 0; type != TYPE_F32 && row < FLOAT_ROWS; row++) {
            float_unpack(set->format, set->rows[row], first, columns, plain[row]);
            unpacked.rows[row] = unpacked.ahead[row] = (const uint8_t *)plain[row];
        }
        float_columns(TYPE_F32, type == TYPE_F32 ? set : &unpacked, type == TYPE_F32 ? first : 0,
                      columns, sink);
    }
}

static void float_fused(const RowSet *set, const PreparedInput *input, float *sums) {
    memset(sums, 0, input->tokens * sizeof(float[FLOAT_ROWS]));
    for (uint32_t first = 0; first < set->format->columns; first += PANEL_COLUMNS) {
        const uint8_t *slices = input->slices + first / PANEL_COLUMNS * input->pitch;
        float_slice(set, first, (uint32_t)size_min(set->format->columns - first, PANEL_COLUMNS),
                    (FloatSink){NULL, 0, input->tokens, (const float *)slices, (vf *)sums});
    }
}

static void float_pack(const RowSet *set, uint32_t first, uint32_t columns, void *panel,
                       uint32_t row) {
    float_slice(set, first, columns, (FloatSink){.panel = panel, .row = row});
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

static const MatmulKernel f32_kernel = {.slice_bytes = sizeof(FloatSlice),
                                        .panel_bytes = PANEL_ROWS * sizeof(FloatSlice),
                                        .set_rows = FLOAT_ROWS,
                                        .fused_tokens = 8,
                                        .burst_tokens = 4 * GEMM_ROWS,
                                        .prepare = float_prepare,
                                        .fused = float_fused,
                                        .pack = float_pack,
                                        .multiply = float_multiply};

#endif
