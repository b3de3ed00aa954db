/* One step of the online softmax over a page of integer codes (cache_codes.h).
 *
 * Queries and softmax weights are rounded to int16 too, each row with a step of its own. Both
 * products are then exact, so their order and tiling change no bit, and a stale code times a weight
 * of 0 is 0 whatever its bits are. */
#ifndef SNUG_BACKEND_CPU_KERNELS_ATTENTION_CODED_H
#define SNUG_BACKEND_CPU_KERNELS_ATTENTION_CODED_H

#include "backend/cpu/kernels/pair_product.h"
#include "backend/cpu/kernels/softmax.h"

#include <float.h>

/* How far prefetching runs ahead. It covers the steps of the values, and stays within L1. */
#define LOOKAHEAD_BYTES 12288

static float coded_load_query(const float *query, float scale, uint32_t size, float *out) {
    const float step = fitting_step(query, size, LARGEST_CODE, true);
    const vf inverse = vf_splat(1 / step);
    for (uint64_t row = 0; row < size / 2; row += LANES) {
        const float *low = query + row_slot(row);
        vf_store(out + row, (vf)vu_join_halves(pairs_round(vf_load(low), inverse),
                                               pairs_round(vf_load(low + RUN_ROWS), inverse)));
    }
    return step * scale;
}

/* Finds the steps of a plane's first `slots` slots, and returns its first strip. */
INLINE Strip plane_open(const QueryBlock *block, const CachePlane *plane, bool is_key,
                        uint32_t slots, float *steps, Lookahead *ahead) {
    const uint32_t size = block->head_size;
    const uint64_t width = is_key ? CACHE_PAGE_TOKENS : strip_width(size, 0);
    uint32_t *fractions = (uint32_t *)block->plane + (uint64_t)size * PAGE_ROWS;
    if (plane->type != TYPE_F16) {
        lookahead_skip(ahead, scales_bytes(plane->type, size));
        block_steps(plane, is_key, size, steps, fractions);
        fractions_pair(is_key, size, fractions);
    } else if (is_key) {
        key_steps(plane->bytes, steps);
    } else {
        value_steps(plane->bytes, width, slots, steps);
    }
    return (Strip){.bits = code_bits(plane->type),
                   .is_key = is_key,
                   .runs = (is_key ? size : slots) / RUN_VALUES,
                   .columns = is_key ? slots : (uint32_t)width,
                   .stride = width,
                   .matrix = plane->bytes + scales_bytes(plane->type, size),
                   .fractions = fractions};
}

/* ---- The softmax. Its loops over rows are short, so that a CPU overlaps their reductions. ---- */

/* One number for each query of a block. */
typedef struct PageRows {
    _Alignas(CACHE_LINE) float maximum[QUERY_BLOCK_ROWS]; /* of the page's scores */
    float total[QUERY_BLOCK_ROWS], squares[QUERY_BLOCK_ROWS];
    float before[QUERY_BLOCK_ROWS]; /* the maximum of earlier pages */
    float keep[QUERY_BLOCK_ROWS], factors[QUERY_BLOCK_ROWS], inverse[QUERY_BLOCK_ROWS];
} PageRows;

/* Returns e^x for x up to 0 within 4e-6, which is far finer than a weight's code. Below e^−16 it
 * returns 0, so no weight's square is subnormal. */
INLINE vf weight_exp(vf x) {
    static const float minimax[] = {9.582853e-3F, 5.5906425e-2F, 0.24024099F, 0.69312419F, 1};
    const vf shifted = vf_fma(x, vf_splat(1.44269504F), vf_splat(ROUNDER + 127));
    const vf rest = vf_fma(x, vf_splat(1.44269504F), ROUNDER + 127 - shifted);
    const vf power = (vf)((vu)shifted << 23);
    return vf_select(x < -16.0F, vf_splat(0), vf_polynomial(rest, minimax, 5) * power);
}

INLINE void page_maxima(const QueryBlock *block, uint32_t position, uint32_t slots,
                        const float *key_steps, PageRows *rows) {
    const uint32_t count = block->count;
    const float cap = block->cap;
    for (uint64_t row = 0; row < count; row++) {
        float *scores = block->scores + row * CACHE_PAGE_TOKENS;
        const QueryRow query = block->rows[row];
        const bool is_plain = row_sees_all(&query, position, slots);
        vf maximum = vf_splat(-FLT_MAX);
        if (is_plain && cap == 0) {
            UNROLLED for (uint32_t i = 0; i < slots; i += LANES) {
                const vf some = vf_load(scores + i) * vf_load(key_steps + i);
                vf_store(scores + i, some);
                maximum = vf_max(some, maximum);
            }
        } else {
            for (uint32_t i = 0; i < slots; i += LANES) {
                vf some = vf_load(scores + i) * vf_load(key_steps + i);
                some = row_mask(&query, position, i, cap != 0 ? vf_soft_cap(some, cap) : some);
                vf_store(scores + i, some);
                maximum = vf_max(some, maximum);
            }
        }
        rows->maximum[row] = vf_reduce_max(maximum);
    }
}

/* Replaces each score by exp(score − the page's maximum) × the step of its value. */
INLINE void page_weights(const QueryBlock *block, uint32_t slots, const float *value_steps,
                         PageRows *rows) {
    const uint32_t count = block->count;
    float *scores = block->scores;
    for (uint32_t row = 0; row < count; row++, scores += CACHE_PAGE_TOKENS) {
        const float maximum = rows->maximum[row];
        vf total = vf_splat(0);
        vf squares = vf_splat(0);
        UNROLLED for (uint32_t i = 0; i < slots; i += LANES) {
            const vf share = weight_exp(vf_load(scores + i) - maximum);
            const vf weights = share * vf_load(value_steps + i);
            vf_store(scores + i, weights);
            total += share;
            squares = vf_fma(weights, weights, squares);
        }
        rows->total[row] = vf_reduce_add(total);
        rows->squares[row] = vf_reduce_add(squares);
    }
}

/* Brings the page and the states to their common maximum, with a query in each lane. */
INLINE void page_join(const QueryBlock *block, PageRows *rows, SoftmaxState *states) {
    for (uint32_t row = 0; row < block->count; row += LANES) {
        const vf before = vf_load(rows->before + row);
        const vf own = vf_load(rows->maximum + row);
        const vi rises = own > before;
        const vf smaller = vf_exp(-vf_abs(own - before));
        const vf share = vf_select(rises, vf_splat(1), smaller);
        const vf step = vf_sqrt(vf_load(rows->squares + row)) * (1 / WEIGHT_LENGTH);
        vf_store(rows->maximum + row, vf_select(rises, own, before));
        vf_store(rows->total + row, vf_load(rows->total + row) * share);
        vf_store(rows->keep + row, vf_select(rises, smaller, vf_splat(1)));
        /* Far smaller shares are lost in rounding, and their products would be subnormal. */
        vf_store(rows->factors + row, step * vf_select(share < 0x1p-48F, vf_splat(0), share));
        vf_store(rows->inverse + row, 1.0F / vf_max(step, vf_splat(0x1p-100F)));
    }
    for (uint32_t row = 0; row < block->count; row++) {
        SoftmaxState *state = softmax_at(states, block->head_size, row);
        state->maximum = rows->maximum[row];
        state->total = state->total * rows->keep[row] + rows->total[row];
    }
}

/* Turns scores into the pairs of their weights, in place. Slots from `slots` on are masked. */
INLINE void page_softmax(const QueryBlock *block, uint32_t position, uint32_t slots,
                         const float *key_steps, float *value_steps, PageRows *rows,
                         SoftmaxState *states, Lookahead *ahead) {
    UNROLLED for (uint32_t i = 0; i < slots; i += LANES) { /* a stale step may be NaN */
        const vf steps = vf_load(value_steps + i);
        vf_store(value_steps + i, vf_select(steps < INFINITY, steps, vf_splat(0)));
    }
    lookahead_skip(ahead, ahead->burst);
    page_maxima(block, position, slots, key_steps, rows);
    lookahead_skip(ahead, ahead->burst);
    page_weights(block, slots, value_steps, rows);
    lookahead_skip(ahead, ahead->burst);
    page_join(block, rows, states);
    const uint32_t count = block->count;
    float *scores = block->scores;
    for (uint32_t row = 0; row < count; row++, scores += CACHE_PAGE_TOKENS) {
        const vf inverse = vf_splat(rows->inverse[row]);
        UNROLLED for (uint64_t i = 0; i < slots / 2; i += LANES) {
            const float *low = scores + row_slot(i);
            vf_store(scores + i, (vf)vu_join_halves(pairs_round(vf_load(low), inverse),
                                                    pairs_round(vf_load(low + RUN_ROWS), inverse)));
        }
    }
}

static void coded_attend(const QueryBlock *block, uint32_t position, const CachePlane *keys,
                         const CachePlane *values, SoftmaxState *states) {
    const uint32_t size = block->head_size;
    /* A few queries wait for memory, and half a page would leave holes in their prefetches. */
    const bool is_half =
        block->count > PAIR_ROWS && block->rows[block->count - 1].position - position < RUN_VALUES;
    const uint32_t slots = is_half ? RUN_VALUES : CACHE_PAGE_TOKENS;
    _Alignas(CACHE_LINE) float steps[2][CACHE_PAGE_TOKENS];
    PageRows rows;
    const uint32_t last = (block->count - 1) / LANES * LANES; /* its spare lanes are computed too */
    vf_store(rows.maximum + last, vf_splat(0));
    vf_store(rows.total + last, vf_splat(0));
    vf_store(rows.squares + last, vf_splat(0));
    vf_store(rows.before + last, vf_splat(0));
    for (uint32_t row = 0; row < block->count; row++) {
        rows.factors[row] = block->rows[row].step;
        rows.before[row] = softmax_at(states, size, row)->maximum;
    }
    const uintptr_t start = (uintptr_t)keys->bytes;
    const uintptr_t end = (uintptr_t)values->bytes + coded_plane_bytes(values->type, size);
    /* Four bursts prefetch the half of the codes that the products leave. */
    Lookahead ahead = {.at = size_min(start + LOOKAHEAD_BYTES, end),
                       .end = end,
                       .jump = (uintptr_t)keys->ahead - end,
                       .burst = size * (code_bits(keys->type) + code_bits(values->type))};
    product_run(&(PairProduct){.rows = block->count,
                               .left = (const uint8_t *)block->queries,
                               .left_stride = size,
                               .right = plane_open(block, keys, true, slots, steps[0], &ahead),
                               .out = block->scores,
                               .out_stride = CACHE_PAGE_TOKENS,
                               .factors = rows.factors},
                &ahead, (uint32_t *)block->plane);
    lookahead_skip(&ahead, ahead.burst);
    const Strip first = plane_open(block, values, false, slots, steps[1], &ahead);
    if (is_half) {
        page_softmax(block, position, RUN_VALUES, steps[0], steps[1], &rows, states, &ahead);
    } else {
        page_softmax(block, position, CACHE_PAGE_TOKENS, steps[0], steps[1], &rows, states, &ahead);
    }
    for (uint32_t column = 0; column < size; column += STRIP_COLUMNS) {
        Strip strip = first;
        strip.stride = strip.columns = (uint32_t)strip_width(size, column);
        strip.matrix += strip_offset(strip.bits, column);
        strip.fractions += fraction_index(false, 0, column);
        product_run(&(PairProduct){.rows = block->count,
                                   .left = (const uint8_t *)block->scores,
                                   .left_stride = CACHE_PAGE_TOKENS,
                                   .right = strip,
                                   .out = softmax_values(states) + column,
                                   .out_stride = softmax_bytes(size) / sizeof(float),
                                   .factors = rows.factors,
                                   .keep = rows.keep},
                    &ahead, (uint32_t *)block->plane);
    }
}

#endif
