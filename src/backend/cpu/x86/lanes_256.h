/* The primitives that the two 256-bit sets share. sets/scalar.c documents them. */
#ifndef SNUG_BACKEND_CPU_X86_LANES_256_H
#define SNUG_BACKEND_CPU_X86_LANES_256_H

#define LANES 8
#define GEMM_VECTORS 2
#define QGEMM_VECTORS 2
#define QGEMM_FUSED_TOKENS 12
#define IN_REGISTER(x) __asm__ volatile("" : "+x"(x))

#include "backend/cpu/x86/common.h"

INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vf vf_min(vf a, vf b) {
    return _mm256_min_ps(a, b);
}

INLINE vf vf_max(vf a, vf b) {
    return _mm256_max_ps(a, b);
}

INLINE float vf_reduce_add(vf x) {
    __m128 part = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    part += _mm_movehl_ps(part, part);
    return part[0] + part[1];
}

INLINE float vf_reduce_max(vf x) {
    __m128 part = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    part = _mm_max_ps(part, _mm_movehl_ps(part, part));
    return _mm_max_ss(part, _mm_movehdup_ps(part))[0];
}

INLINE vi vi_max(vi a, vi b) {
    return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

INLINE int32_t vi_reduce_max(vi x) {
    __m128i part =
        _mm_max_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    part = _mm_max_epi32(part, _mm_shuffle_epi32(part, 0x4E));
    return _mm_cvtsi128_si32(_mm_max_epi32(part, _mm_shuffle_epi32(part, 0xB1)));
}

INLINE vf vf_load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE void vf_store_f16(void *to, vf values) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vf vf_from_f16(vu words) {
    const __m256i low_halves = _mm256_set1_epi64x(0x0D0C090805040100);
    const __m256i packed = _mm256_shuffle_epi8((__m256i)words, low_halves);
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08)));
}

INLINE vs vs_load_i8(const void *from) {
    return (vs)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}

INLINE vu vu_join_halves(vu low, vu high) {
    return (vu)_mm256_blend_epi16((__m256i)low, (__m256i)(high << 16), 0xAA);
}

INLINE vu vu_load_u16(const void *from) {
    return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE vi vi_load_i8(const void *from) {
    return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

INLINE void vi_store_i8(int8_t *to, vi values) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                           _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(shorts, shorts));
}

INLINE void vu_read_4(const uint8_t *const *starts, uint64_t at, vu words[4]) {
    __m256i rows[4];
    UNROLLED for (uint64_t i = 0; i < 4; i++) {
        rows[i] =
            _mm256_loadu2_m128i((const void *)(starts[i + 4] + at), (const void *)(starts[i] + at));
    }
    const __m256i low_01 = _mm256_unpacklo_epi32(rows[0], rows[1]);
    const __m256i low_23 = _mm256_unpacklo_epi32(rows[2], rows[3]);
    const __m256i high_01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
    const __m256i high_23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    words[0] = (vu)_mm256_unpacklo_epi64(low_01, low_23);
    words[1] = (vu)_mm256_unpackhi_epi64(low_01, low_23);
    words[2] = (vu)_mm256_unpacklo_epi64(high_01, high_23);
    words[3] = (vu)_mm256_unpackhi_epi64(high_01, high_23);
}

INLINE vu vu_look_up(const void *table, vu indices) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)),
                                   (__m256i)indices);
}

INLINE vu vu_pick_bytes(vu words, uint32_t places) {
    const vu starts = (vu){0, 4, 8, 12, 0, 4, 8, 12} * EACH_BYTE(1);
    return (vu)_mm256_shuffle_epi8((__m256i)words, (__m256i)(starts + places));
}

#endif
