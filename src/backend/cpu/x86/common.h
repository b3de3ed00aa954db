/* What all x86 sets share. */
#ifndef SNUG_BACKEND_CPU_X86_COMMON_H
#define SNUG_BACKEND_CPU_X86_COMMON_H

#include "backend/cpu/kernels/lanes.h"

#include <immintrin.h>

INLINE int32_t sum_bytes(const int8_t *values, uint32_t count) {
    __m128i sums = _mm_setzero_si128();
    UNROLLED for (uint32_t i = 0; i < count; i += 16) {
        const __m128i raised = _mm_loadu_si128((const void *)(values + i)) ^ _mm_set1_epi8(-128);
        sums += _mm_sad_epu8(raised, _mm_setzero_si128());
    }
    return _mm_cvtsi128_si32(sums + _mm_unpackhi_epi64(sums, sums)) - 128 * (int32_t)count;
}

#ifndef HAS_BYTE_DOT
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
