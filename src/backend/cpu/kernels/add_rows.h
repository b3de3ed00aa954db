/* Sparse AXPY: adds listed weight rows, each times a factor, to an output vector. An output is one
 * FMA chain in row order, so it does not depend on how the work is split. For float types the chain
 * is the panel GEMM's without its zero terms, so the two agree bit for bit. */
#ifndef SNUG_BACKEND_CPU_KERNELS_ADD_ROWS_H
#define SNUG_BACKEND_CPU_KERNELS_ADD_ROWS_H

#include "backend/cpu/kernels/matmul_f32.h"

#include <stddef.h>

#define TILE_ROWS 4
/* Block scales are converted from f16 for this many blocks at once. */
#define SPAN_BLOCKS 16
#define BLOCK_VECTORS (BLOCK_VALUES / LANES)

typedef struct RowTile {
    const uint8_t *rows[TILE_ROWS];
    const uint8_t *next[TILE_ROWS]; /* a later tile's rows, which need software prefetch */
    const float *factors;
} RowTile;

INLINE void add_float_tile(WeightType type, const RowTile *tile, uint32_t height, uint64_t first,
                           uint64_t end, float *out) {
    vf factors[TILE_ROWS];
    UNROLLED for (uint32_t i = 0; i < height; i++) {
        factors[i] = vf_splat(tile->factors[i]);
    }
    for (uint64_t column = first; column < end; column += BLOCK_VALUES) {
        UNROLLED for (uint32_t i = 0; i < height; i++) {
            UNROLLED for (uint64_t at = 0; at < BLOCK_VALUES * float_bytes(type);
                          at += CACHE_LINE) {
                __builtin_prefetch(tile->next[i] + column * float_bytes(type) + at, 0, 2);
            }
        }
        UNROLLED for (uint64_t at = column; at < column + BLOCK_VALUES; at += LANES) {
            vf sum = vf_load(out + at);
            UNROLLED for (uint32_t i = 0; i < height; i++) {
                sum = vf_fma(factors[i], float_load(type, tile->rows[i], at), sum);
            }
            vf_store(out + at, sum);
        }
    }
}

/* XOR with 0x88 turns both Q4_0 codes of a byte into signed nibbles. The low one is then shifted to
 * bit 28 of its lane and the high one is left at bit 4. These factors scale them back down. */
#define LOW_CODE_UNIT 0x1p-28F
#define HIGH_CODE_UNIT 0x1p-4F

INLINE void add_q4_0_block(const uint8_t *block, float low_scale, float high_scale, vf *sums) {
    UNROLLED for (uint32_t i = 0; i < BLOCK_VECTORS / 2; i++) {
        const vi codes =
            vi_load_i8(block + offsetof(block_q4_0, codes) + (size_t)i * LANES) ^ (int8_t)-0x78;
        sums[i] = vf_fma(vf_splat(low_scale), vf_from_ints((vi)((vu)codes << 28)), sums[i]);
        sums[BLOCK_VECTORS / 2 + i] =
            vf_fma(vf_splat(high_scale), vf_from_ints(codes & ~15), sums[BLOCK_VECTORS / 2 + i]);
    }
}

INLINE void add_q8_0_block(const uint8_t *block, float scale, vf *sums) {
    UNROLLED for (uint32_t i = 0; i < BLOCK_VECTORS; i++) {
        const vi codes = vi_load_i8(block + offsetof(block_q8_0, codes) + (size_t)i * LANES);
        sums[i] = vf_fma(vf_splat(scale), vf_from_ints(codes), sums[i]);
    }
}

/* Adds blocks [first, first + count) of a Q4_0 or Q8_0 tile. A block starts with its scale. */
INLINE void add_block_span(WeightType type, const RowTile *tile, uint32_t height, uint64_t first,
                           uint64_t count, float *out) {
    const uint64_t bytes = type == TYPE_Q4_0 ? sizeof(block_q4_0) : sizeof(block_q8_0);
    uint16_t stored[TILE_ROWS][SPAN_BLOCKS];
    if (count % LANES != 0) {
        memset(stored, 0, sizeof stored);
    }
    _Pragma("GCC unroll 4") for (uint64_t block = 0; block < count; block++) {
        UNROLLED for (uint32_t i = 0; i < height; i++) {
            stored[i][block] = load_u16(tile->rows[i] + (first + block) * bytes);
        }
    }
    _Alignas(CACHE_LINE) float scales[2][TILE_ROWS][SPAN_BLOCKS];
    for (uint64_t block = 0; block < count; block += LANES) {
        UNROLLED for (uint32_t i = 0; i < height; i++) {
            const vf scale = vf_load_f16(&stored[i][block]) * tile->factors[i];
            vf_store(&scales[0][i][block], type == TYPE_Q4_0 ? scale * LOW_CODE_UNIT : scale);
            vf_store(&scales[1][i][block], scale * HIGH_CODE_UNIT);
        }
    }
    for (uint64_t block = 0; block < count; block++) {
        const uint64_t at = (first + block) * bytes;
        float *place = out + (first + block) * BLOCK_VALUES;
        vf sums[BLOCK_VECTORS];
        UNROLLED for (uint64_t i = 0; i < BLOCK_VECTORS; i++) {
            sums[i] = vf_load(place + i * LANES);
        }
        UNROLLED for (uint32_t i = 0; i < height; i++) {
            __builtin_prefetch(tile->next[i] + at, 0, 2);
            if (type == TYPE_Q4_0) {
                add_q4_0_block(tile->rows[i] + at, scales[0][i][block], scales[1][i][block], sums);
            } else {
                add_q8_0_block(tile->rows[i] + at, scales[0][i][block], sums);
            }
        }
        UNROLLED for (uint64_t i = 0; i < BLOCK_VECTORS; i++) {
            vf_store(place + i * LANES, sums[i]);
        }
    }
}

/* Adds as many whole tiles of `height` rows as fit from `row` on. Returns the first row left. */
INLINE uint32_t add_tiles(WeightType type, const RowList *list, const float *factors, uint32_t row,
                          uint32_t height, uint32_t first, uint32_t end, float *out) {
    for (; list->count - row >= height; row += height) {
        RowTile tile = {.factors = factors + row};
        UNROLLED for (uint32_t i = 0; i < height; i++) {
            tile.rows[i] = list->rows[row + i];
            tile.next[i] = row_list_at(list, row + 2 * height + i);
        }
        if (type != TYPE_Q4_0 && type != TYPE_Q8_0) {
            add_float_tile(type, &tile, height, first, end, out);
            continue;
        }
        for (uint32_t block = first / BLOCK_VALUES; block < end / BLOCK_VALUES;
             block += SPAN_BLOCKS) {
            add_block_span(type, &tile, height, block,
                           size_min(end / BLOCK_VALUES - block, SPAN_BLOCKS), out);
        }
    }
    return row;
}

INLINE void add_typed_rows(WeightType type, const RowList *list, const float *factors,
                           uint32_t first, uint32_t end, float *out) {
    const uint32_t row =
        add_tiles(type, list, factors, 0, LANES > 1 ? TILE_ROWS : 1, first, end, out);
    add_tiles(type, list, factors, row, 1, first, end, out);
}

static void add_unpacked_rows(const RowList *list, const float *factors, uint32_t first,
                              uint32_t end, float *out) {
    for (; first < end; first += PANEL_COLUMNS) {
        const uint32_t columns = (uint32_t)size_min(end - first, PANEL_COLUMNS);
        _Alignas(CACHE_LINE) FloatSlice sums, weights;
        float_prepare(out + first, columns, sums);
        for (uint32_t row = 0; row < list->count; row++) {
            float_unpack(list->format, list->rows[row], first, columns, weights);
            for (uint32_t i = 0; i < columns; i += LANES) {
                vf_store(sums + i,
                         vf_fma(vf_splat(factors[row]), vf_load(weights + i), vf_load(sums + i)));
            }
        }
        memcpy(out + first, sums, columns * sizeof *sums);
    }
}

static void add_rows(const RowList *rows, const float *factors, uint32_t first, uint32_t columns,
                     float *out) {
    const RowList list = *rows; /* a local copy cannot alias `out` */
    const uint32_t end = first + columns;
    uint32_t done = columns % BLOCK_VALUES == 0 ? end : end - columns % PANEL_COLUMNS;
    switch (list.format->type) {
    case TYPE_F32:
        add_typed_rows(TYPE_F32, &list, factors, first, done, out);
        break;
    case TYPE_F16:
        add_typed_rows(TYPE_F16, &list, factors, first, done, out);
        break;
    case TYPE_BF16:
        add_typed_rows(TYPE_BF16, &list, factors, first, done, out);
        break;
    case TYPE_Q4_0:
        add_typed_rows(TYPE_Q4_0, &list, factors, first, done, out);
        break;
    case TYPE_Q8_0:
        add_typed_rows(TYPE_Q8_0, &list, factors, first, done, out);
        break;
    default:
        done = first;
    }
    add_unpacked_rows(&list, factors, done, end, out);
}

#endif
