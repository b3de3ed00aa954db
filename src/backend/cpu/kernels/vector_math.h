/* Functions of vectors that are built on a set's primitives. */
#ifndef SNUG_BACKEND_CPU_KERNELS_VECTOR_MATH_H
#define SNUG_BACKEND_CPU_KERNELS_VECTOR_MATH_H

#include "backend/cpu/kernels/lanes.h"

#include <math.h>

/* Loads min(count, LANES) values, and sets the other lanes to 0. */
INLINE vf vf_load_some(const float *from, uint32_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        return vf_load(from);
    }
    float padded[LANES] = {0};
    memcpy(padded, from, count * sizeof *from);
    return vf_load(padded);
}

INLINE void vf_store_some(float *to, vf stored, uint32_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        vf_store(to, stored);
        return;
    }
    float padded[LANES];
    vf_store(padded, stored);
    memcpy(to, padded, count * sizeof *to);
}

INLINE vf vf_lane_numbers(void) {
    static const float numbers[MAX_LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vf_load(numbers);
}

INLINE vf vf_abs(vf x) {
    return (vf)((vu)x & 0x7FFFFFFF);
}

/* The compiler makes this one instruction. */
INLINE vf vf_sqrt(vf x) {
    float lanes[LANES];
    vf_store(lanes, x);
    for (uint32_t i = 0; i < LANES; i++) {
        lanes[i] = sqrtf(lanes[i]);
    }
    return vf_load(lanes);
}

/* Rounds to the nearest integer. Magnitudes must be below 2^22. */
INLINE vi vf_round(vf x) {
    return (vi)((vu)(x + ROUNDER) - ROUNDER_BITS);
}

INLINE vf vf_polynomial(vf x, const float *highest_first, int terms) {
    vf sum = vf_splat(highest_first[0]);
    UNROLLED for (int i = 1; i < terms; i++) {
        sum = vf_fma(sum, x, vf_splat(highest_first[i]));
    }
    return sum;
}

/* Returns e^x for x up to 88, with a relative error within 3e-7, and exactly 1 at 0. Below -64 it
 * returns 0, which keeps slow subnormals out of the products that follow. */
INLINE vf vf_exp(vf x) {
    static const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    const vf shifted = vf_fma(x, vf_splat(1.44269504F), vf_splat(ROUNDER));
    const vf exponent = shifted - ROUNDER;
    /* Range reduction splits ln 2 in two parts, so that the product with the larger is exact. */
    const vf rest =
        vf_fma(exponent, vf_splat(2.12194440e-4F), vf_fma(exponent, vf_splat(-0.693359375F), x));
    const vf power = (vf)(((vu)shifted + 127) << 23);
    return vf_select(x < -64.0F, vf_splat(0), vf_polynomial(rest, taylor, 7) * power);
}

/* Returns cap × tanh(x / cap). Near 0 a Taylor series avoids the cancellation in 1 − e^−2x. */
INLINE vf vf_soft_cap(vf x, float cap) {
    static const float series[] = {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1};
    const vf ratio = x * (1 / cap);
    const vf power = vf_exp(-2.0F * vf_abs(ratio));
    const vf far = (vf)((vu)((1.0F - power) / (1.0F + power)) | ((vu)ratio & 0x80000000)) * cap;
    return vf_select(vf_abs(ratio) < 0.3F, x * vf_polynomial(ratio * ratio, series, 5), far);
}

#endif
