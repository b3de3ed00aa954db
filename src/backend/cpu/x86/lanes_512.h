/* The primitives that the AVX-512 sets share. sets/scalar.c documents them. */
#ifndef SNUG_BACKEND_CPU_X86_LANES_512_H
#define SNUG_BACKEND_CPU_X86_LANES_512_H

#define LANES 16
#define GEMM_VECTORS 4
#define QGEMM_VECTORS 4
#define QGEMM_TOKENS 3
#define QGEMM_FUSED_TOKENS 32
#define HAS_READ_8
#ifndef IN_REGISTER /* the SIMDe emulation defines its own */
#define IN_REGISTER(x) __asm__ volatile("" : "+v"(x))
#endif

#include "backend/cpu/x86/common.h"

INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vf vf_min(vf a, vf b) {
    return _mm512_min_ps(a, b);
}

INLINE vf vf_max(vf a, vf b) {
    return _mm512_max_ps(a, b);
}

INLINE float vf_reduce_add(vf x) {
    return _mm512_reduce_add_ps(x);
}

INLINE float vf_reduce_max(vf x) {
    return _mm512_reduce_max_ps(x);
}

INLINE vi vi_max(vi a, vi b) {
    return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE int32_t vi_reduce_max(vi x) {
    return _mm512_reduce_max_epi32((__m512i)x);
}

INLINE vf vf_load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE void vf_store_f16(void *to, vf values) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vf vf_from_f16(vu words) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)words));
}

INLINE vs vs_load_i8(const void *from) {
    return (vs)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
}

INLINE vu vu_join_halves(vu low, vu high) {
    return (vu)_mm512_mask_blend_epi16(0xAAAAAAAA, (__m512i)low, (__m512i)(high << 16));
}

INLINE vu vu_load_u16(const void *from) {
    return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE vi vi_load_i8(const void *from) {
    return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

INLINE void vi_store_i8(int8_t *to, vi values) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)values));
}

/* Transposes 4 × 4 words in each 128-bit quarter. */
INLINE void transpose_quarters(const __m512i rows[4], vu words[4]) {
    const __m512i low_01 = _mm512_unpacklo_epi32(rows[0], rows[1]);
    const __m512i low_23 = _mm512_unpacklo_epi32(rows[2], rows[3]);
    const __m512i high_01 = _mm512_unpackhi_epi32(rows[0], rows[1]);
    const __m512i high_23 = _mm512_unpackhi_epi32(rows[2], rows[3]);
    words[0] = (vu)_mm512_unpacklo_epi64(low_01, low_23);
    words[1] = (vu)_mm512_unpackhi_epi64(low_01, low_23);
    words[2] = (vu)_mm512_unpacklo_epi64(high_01, high_23);
    words[3] = (vu)_mm512_unpackhi_epi64(high_01, high_23);
}

INLINE void vu_read_4(const uint8_t *const *starts, uint64_t at, vu words[4]) {
    __m512i rows[4];
    UNROLLED for (uint64_t i = 0; i < 4; i++) {
        const __m256i low =
            _mm256_loadu2_m128i((const void *)(starts[i + 4] + at), (const void *)(starts[i] + at));
        rows[i] = _mm512_inserti32x4(_mm512_castsi256_si512(low),
                                     _mm_loadu_si128((const void *)(starts[i + 8] + at)), 2);
        rows[i] =
            _mm512_inserti32x4(rows[i], _mm_loadu_si128((const void *)(starts[i + 12] + at)), 3);
    }
    transpose_quarters(rows, words);
}

INLINE __m512i load_halves(const uint8_t *low, const uint8_t *high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256((const void *)low)),
                              _mm256_loadu_si256((const void *)high), 1);
}

INLINE void vu_read_8(const uint8_t *const *starts, uint64_t at, vu words[8]) {
    __m512i rows[8];
    UNROLLED for (uint64_t i = 0; i < 4; i++) {
        const __m512i low = load_halves(starts[i] + at, starts[i + 4] + at);
        const __m512i high = load_halves(starts[i + 8] + at, starts[i + 12] + at);
        rows[i] = _mm512_shuffle_i32x4(low, high, 0x88);
        rows[i + 4] = _mm512_shuffle_i32x4(low, high, 0xDD);
    }
    transpose_quarters(rows, words);
    transpose_quarters(rows + 4, words + 4);
}

INLINE vu vu_look_up(const void *table, vu indices) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)),
                                   (__m512i)indices);
}

INLINE vu vu_pick_bytes(vu words, uint32_t places) {
    const vu starts = (vu)_mm512_set4_epi32(12, 8, 4, 0) * EACH_BYTE(1);
    return (vu)_mm512_shuffle_epi8((__m512i)words, (__m512i)(starts + places));
}

#endif
