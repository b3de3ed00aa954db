/* The primitives that the two AVX-512 sets share. */
#ifndef SNUG_BACKEND_CPU_X86_LANES_512_H
#define SNUG_BACKEND_CPU_X86_LANES_512_H

#define LANES 16
#define GEMM_VECTORS 4
#define QGEMM_VECTORS 4
#define QGEMM_TOKENS 3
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

INLINE vf vf_load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE void vf_store_f16(void *to, vf values) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vf vf_from_f16(vu words) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)words));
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

INLINE void vu_gather_4(const uint8_t *first, uint64_t stride, vu words[4]) {
    __m512i rows[4];
    UNROLLED for (uint64_t i = 0; i < 4; i++) {
        const __m256i low = _mm256_loadu2_m128i((const void *)(first + (i + 4) * stride),
                                                (const void *)(first + i * stride));
        rows[i] = _mm512_inserti32x4(_mm512_castsi256_si512(low),
                                     _mm_loadu_si128((const void *)(first + (i + 8) * stride)), 2);
        rows[i] = _mm512_inserti32x4(rows[i],
                                     _mm_loadu_si128((const void *)(first + (i + 12) * stride)), 3);
    }
    const __m512i low_01 = _mm512_unpacklo_epi32(rows[0], rows[1]);
    const __m512i low_23 = _mm512_unpacklo_epi32(rows[2], rows[3]);
    const __m512i high_01 = _mm512_unpackhi_epi32(rows[0], rows[1]);
    const __m512i high_23 = _mm512_unpackhi_epi32(rows[2], rows[3]);
    words[0] = (vu)_mm512_unpacklo_epi64(low_01, low_23);
    words[1] = (vu)_mm512_unpackhi_epi64(low_01, low_23);
    words[2] = (vu)_mm512_unpacklo_epi64(high_01, high_23);
    words[3] = (vu)_mm512_unpackhi_epi64(high_01, high_23);
}

INLINE vu vu_look_up(const void *table, vu indices) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)),
                                   (__m512i)indices);
}

INLINE vu vu_repeat_byte(vu words, uint32_t byte) {
    const vu places = (vu)_mm512_set4_epi32(12, 8, 4, 0) + byte;
    return (vu)_mm512_shuffle_epi8((__m512i)words, (__m512i)(places * 0x01010101));
}

INLINE __m512i add_pairs(__m512i shorts) {
    return _mm512_madd_epi16(shorts, _mm512_set1_epi16(1));
}

/* Multiplies without VNNI. Each lane gets two int16 sums, or one int32 if `form.wide`. */
INLINE __m512i multiply_bytes(InputForm form, __m512i codes, __m512i values) {
    if (!form.wide) {
        return _mm512_maddubs_epi16(codes, values);
    }
    /* maddubs would saturate on unsigned 8-bit codes, so the signs move to the activations. */
    values =
        _mm512_mask_sub_epi8(values, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), values);
    return add_pairs(_mm512_maddubs_epi16(_mm512_abs_epi8(codes), values));
}

#endif
