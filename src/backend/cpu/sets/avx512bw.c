/* The AVX-512 set for CPUs without VNNI. scalar.c documents the primitives. */
#define SET_NAME "avx512bw"
#define SET_TABLE cpu_kernels_avx512bw
#define INT16_TOKENS 6
#define WIDE_ZERO 0
#define DOT_ORIGIN 0

#include "backend/cpu/x86/lanes_512.h"

INLINE vi dot_pairs(vi dot, vu a, vu b) {
    return (vi)_mm512_add_epi32((__m512i)dot, _mm512_madd_epi16((__m512i)a, (__m512i)b));
}

INLINE vi dot_step(InputForm form, vi dot, vu codes, vu values) {
    const __m512i bytes = (__m512i)codes;
    if (!form.wide) {
        return (vi)((vs)dot + (vs)_mm512_maddubs_epi16(bytes, (__m512i)values));
    }
    /* maddubs would saturate on unsigned 8-bit codes, so the signs move to the activations. */
    const __m512i signed_values = _mm512_mask_sub_epi8((__m512i)values, _mm512_movepi8_mask(bytes),
                                                       _mm512_setzero_si512(), (__m512i)values);
    return dot_pairs(dot, (vu)_mm512_maddubs_epi16(_mm512_abs_epi8(bytes), signed_values),
                     vu_splat(0x00010001));
}

INLINE vi dot_total(InputForm form, vi dot) {
    return form.wide ? dot : dot_pairs((vi){0}, (vu)dot, vu_splat(0x00010001));
}

#include "backend/cpu/kernels/table.h"
