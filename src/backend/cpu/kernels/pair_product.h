/* The product of rows of int16 pairs and a strip of the KV cache, which prefetches as it goes. */
#ifndef SNUG_BACKEND_CPU_KERNELS_PAIR_PRODUCT_H
#define SNUG_BACKEND_CPU_KERNELS_PAIR_PRODUCT_H

#include "backend/cpu/kernels/cache_codes.h"

#define PAIR_ROWS 6
#define PAIR_COLUMNS (PAIR_VECTORS * LANES)
/* A quantised strip is unpacked in registers for tiles of this height, which leaves room for it.
 * For more than two such tiles it is cheaper to unpack it once, into scratch. */
#define PACKED_ROWS 4

/* A cursor that prefetches one head of a page and then the next one, as a single stream. */
typedef struct Lookahead {
    uintptr_t at, end;
    uintptr_t jump; /* from `end` to the next head */
    uint32_t pace;  /* bytes for each row that a tile reads */
    uint32_t burst; /* bytes between two stages of the softmax, during which memory would idle */
} Lookahead;

INLINE void lookahead_step(Lookahead *ahead, uint32_t lines, uint32_t pace) {
    const uintptr_t first = ahead->at + (ahead->at >= ahead->end ? ahead->jump : 0);
    UNROLLED for (uintptr_t line = 0; line < lines; line++) {
        __builtin_prefetch((const void *)(first + line * CACHE_LINE), 0, 3);
    }
    ahead->at += pace;
}

INLINE void lookahead_skip(Lookahead *ahead, uint64_t bytes) {
    for (uint64_t done = 0; done < bytes; done += CACHE_LINE) {
        lookahead_step(ahead, 1, CACHE_LINE);
    }
}

/* out[row][column] = out × keep[row] + factors[row] × the sum over k of left[row][k] ·
 * right[k][column]. Strides count pairs or floats. */
typedef struct PairProduct {
    uint32_t rows;
    const uint8_t *left;
    Strip right;
    float *out;
    uint64_t left_stride, out_stride;
    const float *factors;
    const float *keep; /* NULL overwrites `out` */
    Lookahead ahead;
} PairProduct;

typedef struct PairTile {
    uint32_t bits;
    bool is_key;
    uint64_t row, column;
    uint32_t rows, vectors;
} PairTile;

/* Multiplies by one stored row of the strip. `left` is at the first pair that this row meets. */
INLINE void tile_add(const PairProduct *product, PairTile tile, const uint8_t *left,
                     const uint8_t *right, const uint32_t *fractions,
                     PairSums (*sums)[PAIR_VECTORS]) {
    UNROLLED for (uint64_t field = 0; field < 16 / tile.bits; field++) {
        vu pairs[PAIR_VECTORS];
        UNROLLED for (uint64_t v = 0; v < tile.vectors; v++) {
            pairs[v] = strip_pairs(tile.bits, tile.is_key, right, fractions, field, v * LANES);
        }
        UNROLLED for (uint64_t r = 0; r < tile.rows; r++) {
            const vu factor =
                vu_splat(load_u32(left + (r * product->left_stride + field * tile.bits) * 4));
            UNROLLED for (uint32_t v = 0; v < tile.vectors; v++) {
                sums[r][v] = pairs_dot(sums[r][v], factor, pairs[v]);
            }
        }
    }
}

INLINE void tile_finish(const PairProduct *product, PairTile tile, PairSums (*sums)[PAIR_VECTORS]) {
    UNROLLED for (uint64_t r = 0; r < tile.rows; r++) {
        float *out = product->out + (tile.row + r) * product->out_stride + tile.column;
        const vf factor = vf_splat(product->factors[tile.row + r]);
        if (!product->keep) {
            UNROLLED for (uint64_t v = 0; v < tile.vectors; v++) {
                vf_store(out + v * LANES, vf_from_ints(pairs_total(sums[r][v])) * factor);
            }
            continue;
        }
        const vf keep = vf_splat(product->keep[tile.row + r]);
        UNROLLED for (uint64_t v = 0; v < tile.vectors; v++) {
            vf_store(out + v * LANES, vf_fma(vf_from_ints(pairs_total(sums[r][v])), factor,
                                             vf_load(out + v * LANES) * keep));
        }
    }
}

INLINE void product_tile(PairProduct *product, PairTile tile) {
    const Strip *strip = &product->right;
    const uint8_t *left = product->left + tile.row * product->left_stride * 4;
    const uint8_t *right = strip->matrix + tile.column * 4;
    PairSums sums[PAIR_ROWS][PAIR_VECTORS];
    UNROLLED for (uint32_t r = 0; r < tile.rows; r++) {
        UNROLLED for (uint32_t v = 0; v < tile.vectors; v++) {
            sums[r][v] = pairs_zero();
        }
    }
    uint64_t stored = 0;
    do {
        const uint64_t row = stored / tile.bits * RUN_ROWS + stored % tile.bits;
        lookahead_step(&product->ahead, (tile.vectors * LANES * 2 + CACHE_LINE - 1) / CACHE_LINE,
                       product->ahead.pace * tile.vectors / PAIR_VECTORS);
        tile_add(product, tile, left + row * 4, right,
                 strip->fractions + fraction_index(tile.is_key, row, tile.column), sums);
        right += strip->stride * 4;
    } while (++stored < (uint64_t)strip->runs * tile.bits);
    tile_finish(product, tile, sums);
}

/* Computes all whole tiles of height `rows` from `row` on. Returns the first row left over. */
INLINE uint32_t product_band(PairProduct *product, uint32_t bits, bool is_key, uint32_t row,
                             uint32_t rows) {
    for (; product->rows - row >= rows; row += rows) {
        if (PAIR_COLUMNS > RUN_VALUES && product->right.columns == RUN_VALUES) {
            product_tile(product, (PairTile){bits, is_key, row, 0, rows, PAIR_VECTORS / 2});
            continue;
        }
        for (uint32_t column = 0; column < product->right.columns; column += PAIR_COLUMNS) {
            product_tile(product, (PairTile){bits, is_key, row, column, rows, PAIR_VECTORS});
        }
    }
    return row;
}

INLINE void product_bands(PairProduct *given, uint32_t bits, bool is_key) {
    PairProduct product = *given; /* a local copy cannot alias `out` */
    uint32_t row = bits == 16 ? product_band(&product, bits, is_key, 0, PAIR_ROWS) : 0;
    row = product_band(&product, bits, is_key, row, PACKED_ROWS);
    row = product_band(&product, bits, is_key, row, 3);
    row = product_band(&product, bits, is_key, row, 2);
    product_band(&product, bits, is_key, row, 1);
}

static void product_of_pairs(PairProduct *product) {
    product_bands(product, 16, false);
}

INLINE void product_of_packed(PairProduct *product, uint32_t bits, bool is_key, uint32_t *scratch) {
    if (product->rows <= 2 * PACKED_ROWS) {
        product_bands(product, bits, is_key);
        return;
    }
    strip_unpack(&product->right, bits, is_key, scratch);
    product->right.matrix = (const uint8_t *)scratch;
    product->ahead.pace = (product->ahead.pace * bits + 15) / 16;
    product_of_pairs(product);
}

/* Moves `ahead` on by half of the strip, evenly over the time that the product takes. */
static void product_run(PairProduct *product, Lookahead *ahead, uint32_t *scratch) {
    const Strip strip = product->right;
    const bool is_packed = strip.bits < 16 && product->rows <= 2 * PACKED_ROWS;
    const uint32_t bands = is_packed ? (product->rows + PACKED_ROWS - 1) / PACKED_ROWS
                                     : (product->rows + PAIR_ROWS - 1) / PAIR_ROWS;
    product->ahead = *ahead;
    product->ahead.pace = (PAIR_COLUMNS * 2 + bands - 1) / bands;
    ahead->at += (uint64_t)strip.runs * strip.bits * strip.stride * 2;
    if (strip.bits == 16) {
        product_of_pairs(product);
    } else if (strip.bits == 8 && strip.is_key) {
        product_of_packed(product, 8, true, scratch);
    } else if (strip.bits == 8) {
        product_of_packed(product, 8, false, scratch);
    } else if (strip.is_key) {
        product_of_packed(product, 4, true, scratch);
    } else {
        product_of_packed(product, 4, false, scratch);
    }
}

#endif
