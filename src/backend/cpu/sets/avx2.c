/* The AVX2 set, with FMA and F16C. scalar.c documents the primitives. */
#define SET_NAME "avx2"
#define SET_TABLE cpu_kernels_avx2
#define QGEMM_TOKENS 4
#define INT16_TOKENS 4
#define WIDE_ZERO 0
#define DOT_ORIGIN 0

#include "backend/cpu/x86/lanes_256.h"

INLINE vi dot_pairs(vi dot, vu a, vu b) {
    return (vi)((vu)dot + (vu)_mm256_madd_epi16((__m256i)a, (__m256i)b));
}

INLINE vi dot_step(InputForm form, vi dot, vu codes, vu values) {
    const __m256i bytes = (__m256i)codes;
    if (!form.wide) {
        return (vi)((vs)dot + (vs)_mm256_maddubs_epi16(bytes, (__m256i)values));
    }
    /* maddubs would saturate on unsigned 8-bit codes, so the signs move to the activations. */
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8(bytes), _mm256_sign_epi8((__m256i)values, bytes));
    return dot_pairs(dot, (vu)pairs, vu_splat(0x00010001));
}

INLINE vi dot_total(InputForm form, vi dot) {
    return form.wide ? dot : dot_pairs((vi){0}, (vu)dot, vu_splat(0x00010001));
}

#include "backend/cpu/kernels/table.h"
