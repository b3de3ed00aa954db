/* Attention kernels: writing to the KV cache, widening it to f32, and the online softmax. */
#ifndef SNUG_BACKEND_CPU_KERNELS_ATTENTION_H
#define SNUG_BACKEND_CPU_KERNELS_ATTENTION_H

#include "backend/cpu/kernels/gemm_float.h"

/* ---- Storing keys and values ---- */

/* Converts `size` values to f16, and stores them `stride` elements apart. */
INLINE void cache_store_f16(uint8_t *to, uint64_t stride, const float *values, uint32_t size) {
    for (uint32_t first = 0; first < size; first += LANES) {
        uint16_t halves[LANES];
        vf_store_f16(halves, vf_load_some(values + first, size - first));
        for (uint64_t i = 0; i < size_min(size - first, LANES); i++) {
            store_u16(to + (first + i) * stride * 2, halves[i]);
        }
    }
}

/* Quantises a block of 32 values, so that the one of largest magnitude gets the code `extreme`. */
static void cache_quantise(const float *values, float extreme, uint8_t scale[2], int8_t *codes) {
    vf maximum = vf_splat(0);
    vf lowest = vf_splat(0);
    for (uint32_t i = 0; i < BLOCK_VALUES; i += LANES) {
        const vf some = vf_load(values + i);
        maximum = vf_max(some, maximum);
        lowest = vf_min(some, lowest);
    }
    const float above = vf_reduce_max(maximum);
    const float below = vf_reduce_max(-lowest);
    float step = (above >= below ? above : -below) / extreme;
    /* A subnormal f16 scale is coarse, so it is rounded up before the codes are computed. */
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

/* ---- Widening a plane to f32 ---- */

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

/* Widens keys to [size][CACHE_PAGE_TOKENS]. The next LANES × size floats of `out` are scratch. */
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

/* Widens the values of slots [first, first + count) to [count][padded size]. */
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

/* ---- One step of the online softmax: a block of queries against one page ---- */

/* Whether the GEMM reads the f16 cache itself, not an f32 copy. The results are the same. */
INLINE bool attend_reads_directly(const QueryBlock *block, const CachePlane *plane) {
    return plane->type == TYPE_F16 && block->count <= 2 * GEMM_ROWS;
}

static void attend_score(const QueryBlock *block, const CachePlane *keys) {
    const bool direct = attend_reads_directly(block, keys);
    if (!direct) {
        cache_widen_keys(keys, block->head_size, block->plane);
    }
    gemm_run(&(Gemm){.rows = block->count,
                     .depth = block->head_size,
                     .columns = CACHE_PAGE_TOKENS,
                     .left = block->queries,
                     .left_stride = block->head_size,
                     .right = direct ? keys->bytes : (const uint8_t *)block->plane,
                     .right_stride = CACHE_PAGE_TOKENS,
                     .out = block->scores,
                     .out_stride = CACHE_PAGE_TOKENS,
                     .ahead = direct ? keys->ahead : NULL});
}

/* Adds the ALiBi bias, and sets scores outside the causal window, stale slots included, to −∞. */
INLINE void attend_mask(const QueryRow *row, uint32_t position, float *scores) {
    const float last = (float)((int64_t)row->position - position);
    const float first = (float)((int64_t)row->first - position);
    if (row->slope == 0 && first <= 0 && last >= CACHE_PAGE_TOKENS - 1) {
        return;
    }
    for (uint32_t i = 0; i < CACHE_PAGE_TOKENS; i += LANES) {
        const vf slots = vf_lane_numbers() + (float)i;
        const vf biased = vf_fma(slots - last, vf_splat(row->slope), vf_load(scores + i));
        vf_store(scores + i,
                 vf_select((slots >= first) & (slots <= last), biased, vf_splat(-INFINITY)));
    }
}

INLINE void softmax_rescale(SoftmaxState *state, uint32_t head_size, float maximum) {
    if (maximum > state->maximum) {
        const vf factor = vf_exp(vf_splat(state->maximum - maximum));
        float *values = softmax_values(state);
        for (uint32_t i = 0; i < head_size; i += LANES) {
            vf_store(values + i, vf_load(values + i) * factor);
        }
        state->total *= factor[0];
        state->maximum = maximum;
    }
}

/* Replaces one query's scores by exp(score − maximum), and updates its maximum and total. */
INLINE void attend_softmax(SoftmaxState *state, uint32_t head_size, float *scores) {
    vf maximum = vf_load(scores);
    for (uint32_t i = LANES; i < CACHE_PAGE_TOKENS; i += LANES) {
        maximum = vf_max(maximum, vf_load(scores + i));
    }
    softmax_rescale(state, head_size, vf_reduce_max(maximum));
    const float shift = state->maximum;
    vf total = vf_splat(0);
    for (uint32_t i = 0; i < CACHE_PAGE_TOKENS; i += LANES) {
        const vf weights = vf_exp(vf_load(scores + i) - shift);
        vf_store(scores + i, weights);
        total += weights;
    }
    state->total += vf_reduce_add(total);
}

/* Accumulates weights × values over only the slots that some query sees: the rest may be stale. */
static void attend_values(const QueryBlock *block, uint32_t position, const CachePlane *values,
                          SoftmaxState *states) {
    const uint64_t size = block->head_size;
    const uint32_t first = (uint32_t)size_sub(block->rows[0].first, position);
    const uint32_t end = (uint32_t)size_min(block->rows[block->count - 1].position + 1 - position,
                                            CACHE_PAGE_TOKENS);
    Gemm sum = {.rows = block->count,
                .depth = end - first,
                .columns = (uint32_t)size_round_up(size, LANES),
                .left = block->scores + first,
                .left_stride = CACHE_PAGE_TOKENS,
                .out = softmax_values(states),
                .out_stride = softmax_bytes(block->head_size) / sizeof(float),
                .adds = true};
    if (attend_reads_directly(block, values) && size % LANES == 0) {
        sum.right = values->bytes + first * size * 2;
        sum.ahead = values->ahead + first * size * 2;
        sum.right_stride = size;
    } else {
        cache_widen_values(values, size, first, end - first, block->plane);
        sum.right = (const uint8_t *)block->plane;
        sum.right_stride = attention_padded(block->head_size);
    }
    gemm_run(&sum);
}

static void attend_page(const QueryBlock *block, uint32_t position, const CachePlane *keys,
                        const CachePlane *values, SoftmaxState *states) {
    attend_score(block, keys);
    for (uint64_t row = 0; row < block->count; row++) {
        float *scores = block->scores + row * CACHE_PAGE_TOKENS;
        for (uint32_t i = 0; block->cap != 0 && i < CACHE_PAGE_TOKENS; i += LANES) {
            vf_store(scores + i, vf_soft_cap(vf_load(scores + i), block->cap));
        }
        attend_mask(&block->rows[row], position, scores);
        attend_softmax(softmax_at(states, block->head_size, row), block->head_size, scores);
    }
    attend_values(block, position, values, states);
}

static void attend_merge(SoftmaxState *into, SoftmaxState *part, uint32_t head_size) {
    softmax_rescale(into, head_size, part->maximum);
    softmax_rescale(part, head_size, into->maximum);
    float *values = softmax_values(into);
    for (uint32_t i = 0; i < head_size; i += LANES) {
        vf_store(values + i, vf_load(values + i) + vf_load(softmax_values(part) + i));
    }
    into->total += part->total;
}

#endif
