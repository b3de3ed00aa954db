/* One step of the online softmax: some queries against one page of one cache head. */
#ifndef SNUG_BACKEND_CPU_KERNELS_ATTEND_H
#define SNUG_BACKEND_CPU_KERNELS_ATTEND_H

#include "backend/cpu/kernels/cache.h"
#include "backend/cpu/kernels/product.h"

/* A few queries convert f16 as they load it. More share one widened copy, to the same bits. */
INLINE bool attend_reads_directly(const QueryBlock *block, const CachePlane *plane) {
    return plane->type == TYPE_F16 && block->count <= 2 * PRODUCT_ROWS;
}

static void attend_score(const QueryBlock *block, const CachePlane *keys) {
    const bool direct = attend_reads_directly(block, keys);
    if (!direct) {
        cache_widen_keys(keys, block->head_size, block->plane);
    }
    product_run(&(Product){.rows = block->count,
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

/* Adds ALiBi, and gives what the query cannot see, stale slots included, a score of -infinity. */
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

INLINE void softmax_raise(SoftmaxState *state, uint32_t head_size, float highest) {
    if (highest > state->highest) {
        const vf factor = vf_exp(vf_splat(state->highest - highest));
        float *values = softmax_values(state);
        for (uint32_t i = 0; i < head_size; i += LANES) {
            vf_store(values + i, vf_load(values + i) * factor);
        }
        state->total *= factor[0];
        state->highest = highest;
    }
}

/* Turns a row of scores into weights. */
INLINE void attend_weigh(SoftmaxState *state, uint32_t head_size, float *scores) {
    vf highest = vf_load(scores);
    for (uint32_t i = LANES; i < CACHE_PAGE_TOKENS; i += LANES) {
        highest = vf_max(highest, vf_load(scores + i));
    }
    softmax_raise(state, head_size, vf_highest(highest));
    const float shift = state->highest;
    vf total = vf_splat(0);
    for (uint32_t i = 0; i < CACHE_PAGE_TOKENS; i += LANES) {
        const vf weights = vf_exp(vf_load(scores + i) - shift);
        vf_store(scores + i, weights);
        total += weights;
    }
    state->total += vf_sum(total);
}

/* Only over slots that some query sees: the others may be stale. */
static void attend_gather(const QueryBlock *block, uint32_t position, const CachePlane *values,
                          SoftmaxState *states) {
    const uint64_t size = block->head_size;
    const uint32_t first = (uint32_t)size_sub(block->rows[0].first, position);
    const uint32_t end = (uint32_t)size_min(block->rows[block->count - 1].position + 1 - position,
                                            CACHE_PAGE_TOKENS);
    Product sum = {.rows = block->count,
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
    product_run(&sum);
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
        attend_weigh(softmax_at(states, block->head_size, row), block->head_size, scores);
    }
    attend_gather(block, position, values, states);
}

static void attend_merge(SoftmaxState *into, SoftmaxState *part, uint32_t head_size) {
    softmax_raise(into, head_size, part->highest);
    softmax_raise(part, head_size, into->highest);
    float *values = softmax_values(into);
    for (uint32_t i = 0; i < head_size; i += LANES) {
        vf_store(values + i, vf_load(values + i) + vf_load(softmax_values(part) + i));
    }
    into->total += part->total;
}

#endif
