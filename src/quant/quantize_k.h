/* Quantisers of one block of 256 values. False if one is not finite or too large for its scale. */
#ifndef SNUG_QUANT_QUANTIZE_K_H
#define SNUG_QUANT_QUANTIZE_K_H

#include "quant/blocks.h"

/* Compares bits, so that a NaN counts as the largest. */
static inline float largest_magnitude(const float *values, size_t count) {
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        const int32_t magnitude = (int32_t)(float_to_bits(values[i]) & 0x7FFFFFFF);
        largest = magnitude > largest ? magnitude : largest;
    }
    return float_from_bits((uint32_t)largest);
}

bool quantize_q4_k(const float *values, void *block);
bool quantize_q5_k(const float *values, void *block);
bool quantize_q6_k(const float *values, void *block);

#endif
