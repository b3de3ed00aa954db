/* The causal depthwise convolution, followed by SiLU, in one pass over a range of columns. */
#ifndef SNUG_BACKEND_CPU_KERNELS_CONVOLVE_H
#define SNUG_BACKEND_CPU_KERNELS_CONVOLVE_H

#include "backend/cpu/kernels/rowwise.h"

/* A range's rows lie too far apart for the CPU to prefetch them by itself. */
#define CONVOLVE_AHEAD_TOKENS 4
#define USUAL_TAPS 4

INLINE void convolve_with(const ConvolveRange *given, uint64_t taps) {
    const ConvolveRange range = *given; /* a local copy cannot alias `out` */
    const uint64_t ahead = CONVOLVE_AHEAD_TOKENS * range.stride * sizeof(float);
    _Alignas(CACHE_LINE) float weights[CPU_MAX_TAPS][CONVOLVE_COLUMNS];
    for (uint64_t i = 0; i < range.columns; i++) {
        for (uint64_t tap = 0; tap < taps; tap++) {
            weights[tap][i] = range.kernel[i * taps + tap];
        }
    }
    for (uint64_t token = 0; token < range.tokens; token++) {
        const float *rows[CPU_MAX_TAPS];
        for (uint64_t tap = 0; tap < taps; tap++) {
            rows[tap] = convolve_history(&range, token + tap);
        }
        const float *in = range.in + token * range.stride;
        float *out = range.out + token * range.stride;
        const uint64_t later = token + CONVOLVE_AHEAD_TOKENS < range.tokens ? ahead : 0;
        for (uint32_t i = 0; i < range.columns; i += LANES) {
            const uint32_t left = range.columns - i;
            __builtin_prefetch((const uint8_t *)(in + i) + later, 0, 3);
            __builtin_prefetch((const uint8_t *)(out + i) + later, 1, 3);
            vf sum = vf_splat(0);
            for (uint64_t tap = 0; tap < taps; tap++) {
                sum = vf_fma(vf_load_some(rows[tap] + i, left),
                             vf_load_some(weights[tap] + i, left), sum);
            }
            vf_store_some(out + i, vf_activate(ACTIVATION_SILU, sum), left);
        }
    }
}

static void convolve_range(const ConvolveRange *range) {
    if (range->taps == USUAL_TAPS) {
        convolve_with(range, USUAL_TAPS);
    } else {
        convolve_with(range, range->taps);
    }
}

#endif
