/* The product of x86/slice_product.h for two rows at once, one in each half of an AVX-512 vector.
 * Each half gets the same bits as there. */
#ifndef SNUG_BACKEND_CPU_X86_SLICE_PAIRS_H
#define SNUG_BACKEND_CPU_X86_SLICE_PAIRS_H

#include "backend/cpu/x86/slice_product.h"

typedef struct SlicePair {
    __m512i codes[2][4], factors[2];
    vf scales, offsets[2];
} SlicePair;

INLINE __m512i join_halves(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE __m512i in_both_halves(__m256i half) {
    return _mm512_broadcast_i64x4(half);
}

INLINE void join_slices(const LengthwiseForm *form, const StoredSlice *low, const StoredSlice *high,
                        SlicePair *pair) {
    UNROLLED for (uint32_t i = 0; i < SLICE_GROUPS; i++) {
        pair->codes[i / 4][i % 4] =
            join_halves(low->codes[i / 4][i % 4], high->codes[i / 4][i % 4]);
    }
    pair->scales = (vf)join_halves((__m256i)low->scales, (__m256i)high->scales);
    UNROLLED for (uint32_t part = 0; part < form_parts(form->input); part++) {
        if (!form->input.wide) {
            pair->factors[part] = join_halves(low->factors[part], high->factors[part]);
        }
        if (form->input.offsets) {
            pair->offsets[part] =
                (vf)join_halves((__m256i)low->offsets[part], (__m256i)high->offsets[part]);
        }
    }
}

INLINE __m512i add_pair_lanes(InputForm form, __m512i a, __m512i b) {
    return form.wide ? _mm512_add_epi32(a, b) : _mm512_add_epi16(a, b);
}

INLINE __m512i pair_set_dots(InputForm form, const __m512i codes[4], const ChunkSet values) {
    __m512i dots = multiply_bytes(form, codes[0], in_both_halves(values[0]));
    UNROLLED for (uint32_t i = 1; i < 4; i++) {
        dots =
            add_pair_lanes(form, dots, multiply_bytes(form, codes[i], in_both_halves(values[i])));
    }
    return dots;
}

INLINE __m512i pair_dots(const LengthwiseForm *form, const SlicePair *pair,
                         const ChunkSet values[2], uint32_t part) {
    const __m512i first = pair_set_dots(form->input, pair->codes[part], values[part]);
    if (form->input.halves) {
        return first;
    }
    const __m512i second = pair_set_dots(form->input, pair->codes[1], values[1]);
    if (!form->crossed) {
        return add_pair_lanes(form->input, first, second);
    }
    const __m512i middles = _mm512_set_epi64(13, 12, 7, 6, 9, 8, 3, 2);
    return add_pair_lanes(form->input, _mm512_mask_blend_epi64(0xCC, first, second),
                          _mm512_permutex2var_epi64(first, middles, second));
}

INLINE vf add_slice_pair(const LengthwiseForm *form, vf sum, const SlicePair *pair,
                         const InputSlice *input) {
    vf scaled = {0};
    UNROLLED for (uint32_t part = 0; part < form_parts(form->input); part++) {
        __m512i dots = pair_dots(form, pair, input->codes, part);
        if (form->input.zero) {
            dots = _mm512_sub_epi16(dots, in_both_halves(input->starts[part]));
        }
        if (!form->input.wide) {
            dots = _mm512_madd_epi16(dots, pair->factors[part]);
        }
        const vf scales = (vf)in_both_halves((__m256i)input->scales[part]);
        scaled = part == 0 ? vf_from_ints((vi)dots) * scales
                           : vf_fma(vf_from_ints((vi)dots), scales, scaled);
        if (form->input.offsets) {
            sum = vf_fma(pair->offsets[part], (vf)in_both_halves((__m256i)input->sums[part]), sum);
        }
    }
    return vf_fma(scaled, pair->scales, sum);
}

#endif
