/* The AVX2 set with VNNI, as in Alder Lake and later. scalar.c documents the primitives. */
#define SET_NAME "avxvnni"
#define SET_TABLE cpu_kernels_avxvnni
#define HAS_BYTE_DOT
#define QGEMM_TOKENS 6
#define INT16_TOKENS 6
#define WIDE_ZERO 128
#define DOT_ORIGIN ROUNDER_BITS

#include "backend/cpu/x86/lanes_256.h"

INLINE vi dot_step(InputForm form, vi dot, vu codes, vu values) {
    (void)form;
    return (vi)_mm256_dpbusd_avx_epi32((__m256i)dot, (__m256i)codes, (__m256i)values);
}

INLINE vi dot_pairs(vi dot, vu a, vu b) {
    return (vi)_mm256_dpwssd_avx_epi32((__m256i)dot, (__m256i)a, (__m256i)b);
}

#include "backend/cpu/kernels/table.h"
