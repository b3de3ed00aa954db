/* Primitives on "pairs": lanes that hold two int16 each. The compiler's target selects them. */
#ifndef SNUG_BACKEND_CPU_KERNELS_PAIRS_H
#define SNUG_BACKEND_CPU_KERNELS_PAIRS_H

#include "backend/cpu/kernels/vector_math.h"

#if LANES > 1 && defined(__ARM_NEON)

/* Arm multiplies int16 no faster than floats, and on some cores at half their rate. */
#define PAIRS_BEAT_FLOATS false
#define PAIR_VECTORS 2

typedef struct PairSums {
    int32x4_t low, high;
} PairSums;

INLINE PairSums pairs_dot(PairSums sums, vu a, vu b) {
    return (PairSums){vmlal_s16(sums.low, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)),
                      vmlal_high_s16(sums.high, (int16x8_t)a, (int16x8_t)b)};
}

INLINE vi pairs_total(PairSums sums) {
    return vpaddq_s32(sums.low, sums.high);
}

INLINE vu pairs_scale(vu pairs, vu fractions) {
    return (vu)vqrdmulhq_s16((int16x8_t)pairs, (int16x8_t)fractions);
}

#else

#define PAIRS_BEAT_FLOATS true
/* The width of a tile of products, in vectors. */
#define PAIR_VECTORS (LANES == 16 ? 4 : 2)

typedef struct PairSums {
    vu lanes;
} PairSums;

/* Adds to each lane the dot product of its pairs. Sums wrap, so only the total has to fit. */
INLINE PairSums pairs_dot(PairSums sums, vu a, vu b) {
    vu lanes = (vu)dot_pairs((vi)sums.lanes, a, b);
    IN_REGISTER(lanes);
    return (PairSums){lanes};
}

INLINE vi pairs_total(PairSums sums) {
    return (vi)sums.lanes;
}

/* Multiplies each int16 by a fraction of 32768, and rounds. */
INLINE vu pairs_scale(vu pairs, vu fractions) {
#if LANES == 16
    return (vu)_mm512_mulhrs_epi16((__m512i)pairs, (__m512i)fractions);
#elif LANES == 8
    return (vu)_mm256_mulhrs_epi16((__m256i)pairs, (__m256i)fractions);
#else
    const int32_t low = (int16_t)pairs[0] * (int16_t)fractions[0] + 0x4000;
    const int32_t high = (int16_t)(pairs[0] >> 16) * (int16_t)(fractions[0] >> 16) + 0x4000;
    return (vu){((uint32_t)low >> 15 & 0xFFFF) | (uint32_t)high >> 15 << 16};
#endif
}

#endif

INLINE PairSums pairs_zero(void) {
    static const PairSums zero;
    return zero;
}

/* Collects the lowest bits of 8 pairs in memory. Bit i of each half of the result is pair i's. */
INLINE uint32_t pairs_lowest_bits(const uint8_t *pairs) {
#if LANES > 1 && !defined(__ARM_NEON)
    const __m256i all = _mm256_loadu_si256((const void *)pairs);
    return (uint32_t)_mm256_movemask_ps((__m256)_mm256_slli_epi32(all, 31)) |
           (uint32_t)_mm256_movemask_ps((__m256)_mm256_slli_epi32(all, 15)) << 16;
#else
    uint32_t bits = 0;
    for (uint64_t i = 0; i < 8; i++) {
        bits |= (load_u32(pairs + i * 4) & 0x10001) << i;
    }
    return bits;
#endif
}

/* Rounds x × factor to an int16 in the low half of each lane. The high half is arbitrary. */
INLINE vu pairs_round(vf x, vf factor) {
    return (vu)vf_fma(x, factor, vf_splat(ROUNDER));
}

#endif
