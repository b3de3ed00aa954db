/* The f32 GEMM that attention and float panels share. An output is one FMA chain in order of k, so
 * it does not depend on the tiling. */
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

#endif
