/* The dot products of the AVX-512 sets with VNNI. sets/scalar.c documents the primitives. */
#ifndef SNUG_BACKEND_CPU_X86_VNNI_512_H
#define SNUG_BACKEND_CPU_X86_VNNI_512_H

#define HAS_BYTE_DOT
#define INT16_TOKENS 6
#define WIDE_ZERO 128
#define DOT_ORIGIN ROUNDER_BITS

#include "backend/cpu/x86/lanes_512.h"

INLINE vi dot_step(InputForm form, vi dot, vu codes, vu values) {
    (void)form;
    return (vi)_mm512_dpbusd_epi32((__m512i)dot, (__m512i)codes, (__m512i)values);
}

INLINE vi dot_pairs(vi dot, vu a, vu b) {
    return (vi)_mm512_dpwssd_epi32((__m512i)dot, (__m512i)a, (__m512i)b);
}

#endif
