/* The AVX-512 set, with BW, DQ, VL and VNNI. scalar.c documents the primitives. */
#define SET_NAME "avx512"
#define SET_TABLE cpu_kernels_avx512
#define HAS_VNNI
#define WIDE_ZERO 128
#define DOT_ORIGIN ROUNDER_BITS

#include "backend/cpu/x86/lanes_512.h"

/* An accumulator starts at ROUNDER_BITS, so read as a float it is ROUNDER + the dot product. */
INLINE int32_t dot_start(InputForm form, const int8_t *values, uint32_t count) {
    __m128i sums = _mm_setzero_si128();
    UNROLLED for (uint32_t i = 0; i < count; i += 16) {
        sums = _mm_dpbusd_epi32(sums, _mm_set1_epi8((char)form.zero),
                                _mm_loadu_si128((const void *)(values + i)));
    }
    sums = _mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0x4E));
    return ROUNDER_BITS - _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0xB1)));
}

INLINE vi dot_step(InputForm form, vi dot, vu codes, vu values) {
    (void)form;
    return (vi)_mm512_dpbusd_epi32((__m512i)dot, (__m512i)codes, (__m512i)values);
}

/* Computes (ROUNDER + dot) × scale − ROUNDER × scale, which rounds only once if `scale` has at most
 * 22 significant bits. */
INLINE vf dot_finish(InputForm form, vi dot, vf scale) {
    (void)form;
    return vf_fma((vf)dot, scale, scale * -ROUNDER);
}

#include "backend/cpu/x86/gemv_decoders.h"

#include "backend/cpu/kernels/table.h"
