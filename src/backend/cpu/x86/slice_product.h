/* One slice of a row times one slice of a token, with a group in each lane. */
#ifndef SNUG_BACKEND_CPU_X86_SLICE_PRODUCT_H
#define SNUG_BACKEND_CPU_X86_SLICE_PRODUCT_H

#include "backend/cpu/kernels/coded.h"

#include <immintrin.h>

/* A slice is 16 chunks of this many columns, in two sets of eight lanes. */
#define CHUNK_VALUES 16

typedef struct LengthwiseForm {
    InputForm input;  /* with halves, each set is a part with scales of its own */
    bool crossed;     /* lanes i and i + 4 of a set make up a group, and not lane i of each set */
    bool interleaved; /* a group's chunks are its even and its odd columns */
    uint8_t chunks[2][8];
} LengthwiseForm;

/* Vector i of a set has four columns of each lane's chunk, from column 4i on. */
typedef __m256i ChunkSet[4];

/* A weight is scale × factor × (code − zero) + offset. Wide forms have no factors. In a crossed
 * form, these have the groups of the first set and then those of the second. */
typedef struct StoredSlice {
    ChunkSet codes[2];
    __m256i factors[2]; /* in both halves of each lane */
    __m256 scales, offsets[2];
} StoredSlice;

typedef struct InputSlice {
    ChunkSet codes[2];
    __m256i starts[2]; /* they cancel the zero */
    __m256 scales[2], sums[2];
} InputSlice;

INLINE __m256i add_lanes(InputForm form, __m256i a, __m256i b) {
    return form.wide ? _mm256_add_epi32(a, b) : _mm256_add_epi16(a, b);
}

INLINE __m256i add_halves(__m256i shorts) {
    return _mm256_madd_epi16(shorts, _mm256_set1_epi16(1));
}

INLINE __m256i multiply_codes(InputForm form, __m256i codes, __m256i values) {
    /* Unsigned codes of 8 bits would saturate, so the activations take over their signs. */
    return form.wide ? add_halves(_mm256_maddubs_epi16(_mm256_abs_epi8(codes),
                                                       _mm256_sign_epi8(values, codes)))
                     : _mm256_maddubs_epi16(codes, values);
}

/* Before, vector i has the chunk of lane i and then that of lane i + 4. */
INLINE void turn_chunks(ChunkSet set) {
    const __m256i low_01 = _mm256_unpacklo_epi32(set[0], set[1]);
    const __m256i high_01 = _mm256_unpackhi_epi32(set[0], set[1]);
    const __m256i low_23 = _mm256_unpacklo_epi32(set[2], set[3]);
    const __m256i high_23 = _mm256_unpackhi_epi32(set[2], set[3]);
    set[0] = _mm256_unpacklo_epi64(low_01, low_23);
    set[1] = _mm256_unpackhi_epi64(low_01, low_23);
    set[2] = _mm256_unpacklo_epi64(high_01, high_23);
    set[3] = _mm256_unpackhi_epi64(high_01, high_23);
}

INLINE __m256i set_dots(InputForm form, const ChunkSet codes, const ChunkSet values) {
    __m256i dots = multiply_codes(form, codes[0], values[0]);
    UNROLLED for (uint32_t i = 1; i < 4; i++) {
        dots = add_lanes(form, dots, multiply_codes(form, codes[i], values[i]));
    }
    return dots;
}

/* The dot products of one part, a lane for each; as two 16-bit sums unless the form is wide. */
INLINE __m256i slice_dots(const LengthwiseForm *form, const ChunkSet codes[2],
                          const ChunkSet values[2], uint32_t part) {
    const __m256i first = set_dots(form->input, codes[part], values[part]);
    if (form->input.halves) {
        return first;
    }
    const __m256i second = set_dots(form->input, codes[1], values[1]);
    return form->crossed ? add_lanes(form->input, _mm256_blend_epi32(first, second, 0xF0),
                                     _mm256_permute2x128_si256(first, second, 0x21))
                         : add_lanes(form->input, first, second);
}

INLINE __m256 add_slice(const LengthwiseForm *form, __m256 sum, const StoredSlice *stored,
                        const InputSlice *input) {
    __m256 scaled = _mm256_setzero_ps();
    UNROLLED for (uint32_t part = 0; part < form_parts(form->input); part++) {
        __m256i dots = slice_dots(form, stored->codes, input->codes, part);
        if (form->input.zero) {
            dots = _mm256_sub_epi16(dots, input->starts[part]);
        }
        if (!form->input.wide) {
            dots = _mm256_madd_epi16(dots, stored->factors[part]);
        }
        if (part == 0) {
            scaled = _mm256_cvtepi32_ps(dots) * input->scales[0];
        } else {
            scaled = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), input->scales[1], scaled);
        }
        if (form->input.offsets) {
            sum = _mm256_fmadd_ps(stored->offsets[part], input->sums[part], sum);
        }
    }
    return _mm256_fmadd_ps(scaled, stored->scales, sum);
}

#endif
