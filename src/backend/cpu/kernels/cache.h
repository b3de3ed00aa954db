/* Writing keys and values into a plane of the cache, and widening a plane to f32. */
#ifndef SNUG_BACKEND_CPU_KERNELS_CACHE_H
#define SNUG_BACKEND_CPU_KERNELS_CACHE_H

#include "backend/cpu/kernels/vector_math.h"

/* Writes each value `stride` halves after the last. */
INLINE void cache_store_f16(uint8_t *to, uint64_t stride, const float *values, uint32_t size) {
    for (uint32_t first = 0; first < size; first += LANES) {
        uint16_t halves[LANES];
        vf_store_f16(halves, vf_load_some(values + first, size - first));
        for (uint64_t i = 0; i < size_min(size - first, LANES); i++) {
            store_u16(to + (first + i) * stride * 2, halves[i]);
        }
    }
}

/* The value of largest magnitude gets the code `extreme`. */
static void cache_quantise(const float *values, float extreme, uint8_t scale[2], int8_t *codes) {
    vf highest = vf_splat(0);
    vf lowest = vf_splat(0);
    for (uint32_t i = 0; i < BLOCK_VALUES; i += LANES) {
        const vf some = vf_load(values + i);
        highest = vf_max(some, highest);
        lowest = vf_min(some, lowest);
    }
    const float above = vf_highest(highest);
    const float below = vf_highest(-lowest);
    float step = (above >= below ? above : -below) / extreme;
    /* A subnormal scale is coarse, so the codes are taken from the one that is stored. */
    if (fabsf(step) < F16_SMALLEST_NORMAL) {
        step = copysignf(ceilf(fabsf(step) / F16_SMALLEST) * F16_SMALLEST, step);
    }
    const float inverse = step != 0 ? 1 / step : 0;
    store_f16(scale, isnan(values[0]) ? NAN : step);
    for (uint32_t i = 0; i < BLOCK_VALUES; i += LANES) {
        vi_store_i8(codes + i, vf_round(vf_load(values + i) * inverse));
    }
}

static void cache_store_blocks(const CachePlane *plane, uint32_t slot, const float *values,
                               uint32_t size) {
    const uint64_t blocks = size / BLOCK_VALUES;
    for (uint64_t index = slot * blocks; index < (slot + 1) * blocks; index++) {
        if (plane->type == TYPE_Q8_0) {
            block_q8_0 *block = (block_q8_0 *)plane->bytes + index;
            cache_quantise(values, 127, block->scale, block->codes);
        } else {
            block_q4_0 *block = (block_q4_0 *)plane->bytes + index;
            int8_t codes[BLOCK_VALUES];
            cache_quantise(values, -8, block->scale, codes);
            for (uint32_t i = 0; i < sizeof block->codes; i++) {
                block->codes[i] = (uint8_t)(size_min((uint8_t)(codes[i] + 8), 15) |
                                            size_min((uint8_t)(codes[i + 16] + 8), 15) << 4);
            }
        }
        values += BLOCK_VALUES;
    }
}

static void cache_store_key(const CachePlane *plane, uint32_t slot, const float *key,
                            uint32_t size) {
    if (plane->type == TYPE_F16) {
        cache_store_f16(plane->bytes + (uint64_t)slot * 2, CACHE_PAGE_TOKENS, key, size);
    } else {
        cache_store_blocks(plane, slot, key, size);
    }
}

static void cache_store_value(const CachePlane *plane, uint32_t slot, const float *values,
                              uint32_t size) {
    if (plane->type == TYPE_F16) {
        cache_store_f16(plane->bytes + (uint64_t)slot * size * 2, 1, values, size);
    } else {
        cache_store_blocks(plane, slot, values, size);
    }
}

/* ---- Widening ---- */

INLINE void cache_widen_f16(const CachePlane *plane, uint64_t first, uint64_t count, float *out) {
    uint64_t i = 0;
    for (; count - i >= LANES; i += LANES) {
        __builtin_prefetch(plane->ahead + (first + i) * 2, 0, 2);
        vf_store(out + i, vf_load_f16(plane->bytes + (first + i) * 2));
    }
    for (; i < count; i++) {
        out[i] = load_f16(plane->bytes + (first + i) * 2);
    }
}

static void cache_widen_blocks(const CachePlane *plane, uint64_t first, uint64_t count,
                               float *out) {
    for (uint64_t index = first / BLOCK_VALUES; index < (first + count) / BLOCK_VALUES; index++) {
        if (plane->type == TYPE_Q8_0) {
            const block_q8_0 *block = (const block_q8_0 *)plane->bytes + index;
            const vf scale = vf_from_f16(vu_splat(load_u16(block->scale)));
            __builtin_prefetch(plane->ahead + index * sizeof *block, 0, 2);
            UNROLLED for (uint32_t i = 0; i < BLOCK_VALUES; i += LANES) {
                vf_store(out + i, vf_from_ints(vi_load_i8(block->codes + i)) * scale);
            }
        } else {
            const block_q4_0 *block = (const block_q4_0 *)plane->bytes + index;
            const vf scale = vf_from_f16(vu_splat(load_u16(block->scale)));
            __builtin_prefetch(plane->ahead + index * sizeof *block, 0, 2);
            UNROLLED for (uint32_t i = 0; i < sizeof block->codes; i += LANES) {
                const vu pairs = (vu)vi_load_i8(block->codes + i);
                vf_store(out + i, vf_from_ints((vi)(pairs & 15) - 8) * scale);
                vf_store(out + i + 16, vf_from_ints((vi)(pairs >> 4 & 15) - 8) * scale);
            }
        }
        out += BLOCK_VALUES;
    }
}

/* A row of CACHE_PAGE_TOKENS slots for each dimension. Uses LANES heads of scratch after those. */
static void cache_widen_keys(const CachePlane *plane, uint64_t size, float *out) {
    if (plane->type == TYPE_F16) {
        cache_widen_f16(plane, 0, size * CACHE_PAGE_TOKENS, out);
        return;
    }
    float *rows = out + size * CACHE_PAGE_TOKENS;
    for (uint32_t slot = 0; slot < CACHE_PAGE_TOKENS; slot += LANES) {
        cache_widen_blocks(plane, slot * size, LANES * size, rows);
        transpose_rows(rows, size, (uint32_t)size, out + slot, CACHE_PAGE_TOKENS);
    }
}

/* A padded row for each of `count` slots from `first` on. */
static void cache_widen_values(const CachePlane *plane, uint64_t size, uint32_t first,
                               uint32_t count, float *out) {
    const uint64_t padded = attention_padded((uint32_t)size);
    if (plane->type != TYPE_F16) {
        cache_widen_blocks(plane, first * size, count * size, out);
        return;
    }
    for (uint64_t i = 0; i < count; i++) {
        vf_store(out + (i + 1) * padded - LANES, vf_splat(0));
        cache_widen_f16(plane, (first + i) * size, size, out + i * padded);
    }
}

#endif
