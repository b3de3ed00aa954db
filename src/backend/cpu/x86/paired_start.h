/* Where a dot product starts in the sets without VNNI. */
#ifndef SNUG_BACKEND_CPU_X86_PAIRED_START_H
#define SNUG_BACKEND_CPU_X86_PAIRED_START_H

#include "backend/cpu/kernels/lanes.h"

#include <immintrin.h>

/* Unless the codes are wide, a lane is two sums of 16 bits. They may wrap on the way, but the start
 * centres them, so they end in range. */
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
