/* The AVX-512 set for CPUs without VNNI. scalar.c documents the primitives. */
#define SET_NAME "avx512bw"
#define SET_TABLE cpu_kernels_avx512bw
#define WIDE_ZERO 0
#define DOT_ORIGIN 0

#include "backend/cpu/x86/lanes_512.h"

INLINE vi dot_step(InputForm form, vi dot, vu codes, vu values) {
    const __m512i products = multiply_bytes(form, (__m512i)codes, (__m512i)values);
    dot = form.wide ? dot + (vi)products : (vi)_mm512_add_epi16((__m512i)dot, products);
    IN_REGISTER(dot);
    return dot;
}

INLINE vf dot_finish(InputForm form, vi dot, vf scale) {
    return vf_from_ints(form.wide ? dot : (vi)add_pairs((__m512i)dot)) * scale;
}

#include "backend/cpu/x86/gemv_decoders.h"

#include "backend/cpu/kernels/table.h"
