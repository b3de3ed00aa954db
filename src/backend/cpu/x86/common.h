/* What all x86 sets share: a 256-bit transpose, and int8 dot products built on maddubs. */
#ifndef SNUG_BACKEND_CPU_X86_COMMON_H
#define SNUG_BACKEND_CPU_X86_COMMON_H

#include "backend/cpu/kernels/lanes.h"

#include <immintrin.h>

/* Transposes 4 × 4 words in each 128-bit half. If vector i holds 16 bytes for lane i and 16 for
 * lane i + 4, then afterwards vector j holds word j for every lane. */
INLINE void transpose_words(__m256i set[4]) {
    const __m256i low_01 = _mm256_unpacklo_epi32(set[0], set[1]);
    const __m256i high_01 = _mm256_unpackhi_epi32(set[0], set[1]);
    const __m256i low_23 = _mm256_unpacklo_epi32(set[2], set[3]);
    const __m256i high_23 = _mm256_unpackhi_epi32(set[2], set[3]);
    set[0] = _mm256_unpacklo_epi64(low_01, low_23);
    set[1] = _mm256_unpackhi_epi64(low_01, low_23);
    set[2] = _mm256_unpacklo_epi64(high_01, high_23);
    set[3] = _mm256_unpackhi_epi64(high_01, high_23);
}

/* Adds the two int16 halves of each lane into an int32. */
INLINE __m256i add_halves(__m256i shorts) {
    return _mm256_madd_epi16(shorts, _mm256_set1_epi16(1));
}

INLINE __m256i multiply_codes(InputForm form, __m256i codes, __m256i values) {
    /* maddubs would saturate on unsigned 8-bit codes, so the signs move to the activations. */
    return form.wide ? add_halves(_mm256_maddubs_epi16(_mm256_abs_epi8(codes),
                                                       _mm256_sign_epi8(values, codes)))
                     : _mm256_maddubs_epi16(codes, values);
}

#ifndef HAS_VNNI
/* Without VNNI, an accumulator lane is two int16 sums unless `form.wide`. The sums may wrap midway,
 * but this initial value subtracts the zero point, so the final sums are in range. */
INLINE int32_t dot_start(InputForm form, const int8_t *values, uint32_t count) {
    __m128i sums = _mm_setzero_si128();
    UNROLLED for (uint32_t i = 0; i < count; i += 16) {
        sums = _mm_sub_epi16(sums, _mm_maddubs_epi16(_mm_set1_epi8((char)form.zero),
                                                     _mm_loadu_si128((const void *)(values + i))));
    }
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4E));
    return _mm_cvtsi128_si32(_mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xB1)));
}
#endif

#endif
