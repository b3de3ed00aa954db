/* Attention in f32 over a cache of true f16, for the heads and CPUs that integer codes do not suit.
 * Keys are [head_size][slots], and values [slots][head_size]. */
#ifndef SNUG_BACKEND_CPU_KERNELS_ATTENTION_FLOAT_H
#define SNUG_BACKEND_CPU_KERNELS_ATTENTION_FLOAT_H

#include "backend/cpu/kernels/gemm_float.h"
#include "backend/cpu/kernels/softmax.h"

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

static void cache_store_key(const CachePlane *plane, uint32_t slot, const float *key,
                            uint32_t size) {
    cache_store_f16(plane->bytes + (uint64_t)slot * 2, CACHE_PAGE_TOKENS, key, size);
}

static void cache_store_value(const CachePlane *plane, uint32_t slot, const float *values,
                              uint32_t size) {
    cache_store_f16(plane->bytes + (uint64_t)slot * size * 2, 1, values, size);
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

/* Widens the values of slots [first, first + count) to [count][padded size]. */
static void cache_widen_values(const CachePlane *plane, uint64_t size, uint32_t first,
                               uint32_t count, float *out) {
    const uint64_t padded = attention_padded((uint32_t)size);
    for (uint64_t i = 0; i < count; i++) {
        vf_store(out + (i + 1) * padded - LANES, vf_splat(0));
        cache_widen_f16(plane, (first + i) * size, size, out + i * padded);
    }
}

/* ---- One step of the online softmax: a block of queries against one page ---- */

static float attend_load_query(const float *query, float scale, uint32_t size, float *out) {
    for (uint32_t i = 0; i < size; i++) {
        out[i] = query[i] * scale;
    }
    return 1;
}

/* Whether the GEMM reads the f16 cache itself, not an f32 copy. The results are the same. */
INLINE bool attend_reads_directly(const QueryBlock *block) {
    return block->count <= 2 * GEMM_ROWS;
}

static void attend_score(const QueryBlock *block, const CachePlane *keys) {
    const bool direct = attend_reads_directly(block);
    if (!direct) {
        cache_widen_f16(keys, 0, (uint64_t)block->head_size * CACHE_PAGE_TOKENS, block->plane);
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
    if (attend_reads_directly(block) && size % LANES == 0) {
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
        const bool is_plain = row_sees_all(&block->rows[row], position, CACHE_PAGE_TOKENS);
        for (uint32_t i = 0; !is_plain && i < CACHE_PAGE_TOKENS; i += LANES) {
            vf_store(scores + i, row_mask(&block->rows[row], position, i, vf_load(scores + i)));
        }
        attend_softmax(softmax_at(states, block->head_size, row), block->head_size, scores);
    }
    attend_values(block, position, values, states);
}

#endif
