/* Lets the AVX-512 sets run on a CPU with AVX2: SIMDe's intrinsics, and those that it lacks. */
#ifndef SNUG_TESTS_AVX512_EMULATION_H
#define SNUG_TESTS_AVX512_EMULATION_H

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE /* or compiling takes many minutes */
#include <simde/x86/avx512.h>
#include <simde/x86/gfni.h>

#define UNEXPANDED_KERNELS
#define IN_REGISTER(x) (void)(x)

#define LOW_HALF(x) __builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7)
#define HIGH_HALF(x) __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15)
#define JOINED(a, b)                                                                               \
    __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)

static inline float emulated_reduce(__m512 x, int highest) {
    for (int width = 8; width > 0; width /= 2) {
        for (int i = 0; i < width; i++) {
            x[i] = !highest ? x[i] + x[i + width] : x[i] > x[i + width] ? x[i] : x[i + width];
        }
    }
    return x[0];
}

static inline int emulated_largest(__v16si x) {
    for (int i = 1; i < 16; i++) {
        x[0] = x[i] > x[0] ? x[i] : x[0];
    }
    return x[0];
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
#define _mm512_cvtepi32_epi16(x) (__m256i) __builtin_convertvector((__v16si)(x), __v16hi)
#define _mm512_cvtepi32_epi8(x) (__m128i) __builtin_convertvector((__v16si)(x), __v16qs)
#define _mm512_cvtepi8_epi32(x) __builtin_convertvector((__v16qs)(x), __v16si)
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector((__v16hu)(x), __v16si)
#define _mm512_cvtph_ps(x)                                                                         \
    JOINED(_mm256_cvtph_ps(_mm256_castsi256_si128(x)),                                             \
           _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)))
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, mode)                                                                   \
    _mm256_set_m128i(_mm256_cvtps_ph(HIGH_HALF(x), mode), _mm256_cvtps_ph(LOW_HALF(x), mode))
#undef _mm512_madd_epi16
#define _mm512_madd_epi16(a, b) simde_mm512_madd_epi16(a, b)
#define _mm512_reduce_add_ps(x) emulated_reduce(x, 0)
#define _mm512_reduce_max_epi32(x) emulated_largest((__v16si)(x))
#define _mm512_reduce_max_ps(x) emulated_reduce(x, 1)
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
