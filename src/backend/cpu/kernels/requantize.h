/* Rounds weights to 4 bits for a low-bit copy, about as fast as memory delivers them. Each group's
 * range is cut into 15 equal steps, without the search that makes row_quantize far slower. */
#ifndef SNUG_BACKEND_CPU_KERNELS_REQUANTIZE_H
#define SNUG_BACKEND_CPU_KERNELS_REQUANTIZE_H

#include "backend/cpu/kernels/matmul_f32.h"

#define SLICE_GROUPS (PANEL_COLUMNS / BLOCK_VALUES)

static void slice_load(const RowFormat *format, const uint8_t *row, uint32_t first,
                       uint32_t columns, float *slice) {
    if (format->type == TYPE_BF16) {
        for (uint32_t i = 0; i < columns; i += LANES) {
            vf_store(slice + i, float_load(TYPE_BF16, row, first + i));
        }
    } else if (format->type == TYPE_F16) {
        for (uint32_t i = 0; i < columns; i += LANES) {
            vf_store(slice + i, float_load(TYPE_F16, row, first + i));
        }
    } else if (format->type == TYPE_Q8_0) {
        const block_q8_0 *block = (const block_q8_0 *)row + first / BLOCK_VALUES;
        for (uint32_t at = 0; at < columns; at += BLOCK_VALUES, block++) {
            const vf scale = vf_from_f16(vu_splat(load_u16(block->scale)));
            for (uint32_t i = 0; i < BLOCK_VALUES; i += LANES) {
                vf_store(slice + at + i, vf_from_ints(vi_load_i8(block->codes + i)) * scale);
            }
        }
    } else {
        type_find(format->type)->unpack(format, row, first, columns, slice);
    }
}

/* A group's value is `step` × code − `depth`. Neither is negative. */
typedef struct Grid {
    float step, depth;
} Grid;

INLINE float larger(float a, float b) {
    return a > b ? a : b;
}

INLINE Grid grid_around(const float *group) {
    vf lowest = {0}, highest = {0};
    for (uint32_t i = 0; i < BLOCK_VALUES; i += LANES) {
        lowest = vf_min(vf_load(group + i), lowest);
        highest = vf_max(vf_load(group + i), highest);
    }
    const float depth = vf_reduce_max(-lowest);
    return (Grid){(vf_reduce_max(highest) + depth) * (1.0F / 15), depth};
}

/* NaN becomes 0. */
INLINE vi round_within(vf x, float most) {
    return vf_round(vf_min(vf_max(x, vf_splat(0)), vf_splat(most)));
}

INLINE void nibbles_store(const float *low, Grid low_grid, const float *high, Grid high_grid,
                          uint32_t count, uint8_t *out) {
    const float low_inverse = 1 / low_grid.step, high_inverse = 1 / high_grid.step;
    for (uint32_t i = 0; i < count; i += LANES) {
        const vi below = round_within((vf_load(low + i) + low_grid.depth) * low_inverse, 15);
        const vi above = round_within((vf_load(high + i) + high_grid.depth) * high_inverse, 15);
        /* vi_store_i8 may saturate, so the byte is given as a signed number. */
        vi_store_i8((int8_t *)out + i, ((below + above * 16) ^ 128) - 128);
    }
}

/* Stores `scale` as a finite f16, and returns that. */
INLINE float scale_store(uint8_t field[2], float scale) {
    uint16_t halves[LANES];
    vf_store_f16(halves, vf_max(vf_min(vf_splat(scale), vf_splat(65504)), vf_splat(-65504)));
    store_u16(field, halves[0]);
    return vf_from_f16(vu_splat(halves[0]))[0];
}

INLINE void requantize_q4_1(const float *group, block_q4_1 *block) {
    Grid grid = grid_around(group);
    grid = (Grid){scale_store(block->scale, grid.step), -scale_store(block->offset, -grid.depth)};
    nibbles_store(group, grid, group + BLOCK_VALUES / 2, grid, BLOCK_VALUES / 2, block->codes);
}

/* Rounds a block's 8 steps or depths to 6-bit multiples of one f16. */
INLINE void multiples_store(float values[MAX_LANES], uint8_t field[2], int8_t codes[MAX_LANES]) {
    float largest = 0;
    for (uint32_t i = 0; i < SLICE_GROUPS; i++) {
        largest = larger(values[i], largest);
    }
    const float unit = scale_store(field, largest * (1.0F / 63));
    for (uint32_t i = 0; i < SLICE_GROUPS; i += LANES) {
        const vi multiples = round_within(vf_load(values + i) * (1 / unit), 63);
        vi_store_i8(codes + i, multiples);
        vf_store(values + i, vf_from_ints(multiples) * unit);
    }
}

INLINE void requantize_q4_k(const float *slice, block_q4_k *block) {
    float steps[MAX_LANES] = {0}, depths[MAX_LANES] = {0};
    for (uint64_t i = 0; i < SLICE_GROUPS; i++) {
        const Grid grid = grid_around(slice + i * BLOCK_VALUES);
        steps[i] = grid.step;
        depths[i] = grid.depth;
    }
    int8_t scales[MAX_LANES], mins[MAX_LANES];
    multiples_store(steps, block->scale, scales);
    multiples_store(depths, block->min_scale, mins);
    q4_k_pack_groups(scales, mins, block->groups);
    for (uint64_t i = 0; i < SLICE_GROUPS; i += 2) {
        const float *low = slice + i * BLOCK_VALUES;
        nibbles_store(low, (Grid){steps[i], depths[i]}, low + BLOCK_VALUES,
                      (Grid){steps[i + 1], depths[i + 1]}, BLOCK_VALUES,
                      block->codes + i * BLOCK_VALUES / 2);
    }
}

static void requantize_row(const RowFormat *format, const uint8_t *row, const float *scales,
                           WeightType type, uint8_t *out) {
    _Alignas(CACHE_LINE) float slice[PANEL_COLUMNS];
    for (uint32_t first = 0; first < format->columns; first += PANEL_COLUMNS) {
        const uint32_t columns = (uint32_t)size_min(format->columns - first, PANEL_COLUMNS);
        slice_load(format, row, first, columns, slice);
        for (uint32_t i = 0; i < columns; i += LANES) {
            vf_store(slice + i, vf_load(slice + i) * vf_load(scales + first + i));
        }
        if (type == TYPE_Q4_K) {
            requantize_q4_k(slice, (block_q4_k *)out + first / PANEL_COLUMNS);
            continue;
        }
        for (uint32_t i = 0; i < columns; i += BLOCK_VALUES) {
            requantize_q4_1(slice + i, (block_q4_1 *)out + (first + i) / BLOCK_VALUES);
        }
    }
}

#endif
