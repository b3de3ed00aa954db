/* The register-tiled product of floats that float panels and attention share. Each output is one
 * chain of multiply-adds in order of depth, so its bits do not depend on the tile it falls in. */
#ifndef SNUG_BACKEND_CPU_KERNELS_PRODUCT_H
#define SNUG_BACKEND_CPU_KERNELS_PRODUCT_H

#include "backend/cpu/kernels/vector_math.h"

#define PRODUCT_ROWS 6
#define PRODUCT_WIDTH (PRODUCT_VECTORS * LANES)

/* out[row][column] (+)= the sum over k of left[row][k] × right[k][column]. Strides count values. */
typedef struct Product {
    uint32_t rows, depth;
    uint32_t columns; /* a multiple of LANES */
    const float *left;
    const uint8_t *right;
    float *out;
    uint64_t left_stride, right_stride, out_stride;
    bool adds;            /* to what `out` holds */
    const uint8_t *ahead; /* if set, `right` is f16, and this is prefetched as that is read */
} Product;

INLINE void product_tile(const Product *job, bool f16, uint64_t row, uint32_t rows, uint64_t column,
                         uint32_t vectors) {
    const uint64_t value_bytes = f16 ? 2 : 4;
    const float *left = job->left + row * job->left_stride;
    float *out = job->out + row * job->out_stride + column;
    vf sums[PRODUCT_ROWS][PRODUCT_VECTORS];
    UNROLLED for (uint64_t r = 0; r < rows; r++) {
        UNROLLED for (uint64_t v = 0; v < vectors; v++) {
            sums[r][v] = job->adds ? vf_load(out + r * job->out_stride + v * LANES) : vf_splat(0);
        }
    }
    _Pragma("GCC unroll 4") for (uint64_t k = 0; k < job->depth; k++) {
        vf right[PRODUCT_VECTORS];
        UNROLLED for (uint64_t v = 0; v < vectors; v++) {
            const uint64_t at = (k * job->right_stride + column + v * LANES) * value_bytes;
            right[v] = f16 ? vf_load_f16(job->right + at) : vf_load(job->right + at);
            if (f16 && v * LANES * value_bytes % CACHE_LINE == 0) {
                __builtin_prefetch(job->ahead + at, 0, 2);
            }
        }
        UNROLLED for (uint64_t r = 0; r < rows; r++) {
            const vf factor = vf_splat(left[r * job->left_stride + k]);
            UNROLLED for (uint32_t v = 0; v < vectors; v++) {
                sums[r][v] = vf_fma(factor, right[v], sums[r][v]);
            }
        }
    }
    UNROLLED for (uint64_t r = 0; r < rows; r++) {
        UNROLLED for (uint64_t v = 0; v < vectors; v++) {
            vf_store(out + r * job->out_stride + v * LANES, sums[r][v]);
        }
    }
}

/* Covers what it can of the rows from `row` on with tiles of one height. Returns the next row. */
INLINE uint32_t product_band(const Product *job, bool f16, uint32_t row, uint32_t rows) {
    for (; job->rows - row >= rows; row += rows) {
        uint32_t column = 0;
        for (; job->columns - column >= PRODUCT_WIDTH; column += PRODUCT_WIDTH) {
            product_tile(job, f16, row, rows, column, PRODUCT_VECTORS);
        }
        for (; column < job->columns; column += LANES) {
            product_tile(job, f16, row, rows, column, 1);
        }
    }
    return row;
}

INLINE void product_bands(const Product *job, bool f16) {
    uint32_t row = product_band(job, f16, 0, PRODUCT_ROWS);
    row = product_band(job, f16, row, 4);
    row = product_band(job, f16, row, 2);
    product_band(job, f16, row, 1);
}

static void product_run(const Product *job) {
    const Product local = *job; /* so that stores to `out` cannot change it */
    if (local.ahead) {
        product_bands(&local, true);
    } else {
        product_bands(&local, false);
    }
}

#endif
