/* Decoding kernels whose lanes run along a row, for the AVX2 and AVX-512 sets.
 *
 * Turning rows into lanes, as kernels/coded.h does, pays only when many tokens share the work.
 * Here the stored bytes stay where they are, and the activations are put into their order. Products
 * are added up in 16 bits until each lane holds one group, so a whole slice is scaled at once. */
#ifndef SNUG_CPU_X86_LENGTHWISE_H
#define SNUG_CPU_X86_LENGTHWISE_H

#include "cpu/kernels/coded.h"

#include <immintrin.h>

/* A core reads memory fastest from a few distant places at once, with little prefetching. */
#define STREAMED_ROWS 4
#define PREFETCH_BYTES 256
/* Half of a vector of codes. */
#define CHUNK_VALUES 16

typedef struct lengthwise_form {
    input_form input;
    bool interleaved;                /* a group's chunks are its even and its odd columns */
    uint8_t chunks[SLICE_GROUPS][2]; /* the chunk in each half of each vector of codes */
} lengthwise_form;

/* A weight is scale × factor × (code − zero) + offset. Lane 4h + i is the group in half h of
 * vectors 2i and 2i + 1; or in a form with halves, for part p, the chunk in half h of vector
 * 4p + i. Wide forms have no factors. */
typedef struct stored_slice {
    __m256i codes[SLICE_GROUPS];
    __m256i factors[2]; /* in both halves of each lane */
    __m256 scales, offsets[2];
} stored_slice;

typedef struct input_slice {
    __m256i codes[SLICE_GROUPS];
    __m256i starts[2]; /* they cancel the zero */
    __m256 scales[2], sums[2];
} input_slice;

/* Decodes the slice from `column` on, whose blocks, if it has any, start at `blocks`. */
typedef void slice_decoder(const row_format *format, const uint8_t *row, uint32_t column,
                           const uint8_t *blocks, stored_slice *slice);

INLINE __m256i add_lanes(input_form form, __m256i a, __m256i b) {
    return form.wide ? _mm256_add_epi32(a, b) : _mm256_add_epi16(a, b);
}

INLINE __m256i add_halves(__m256i shorts) {
    return _mm256_madd_epi16(shorts, _mm256_set1_epi16(1));
}

INLINE __m256i multiply_codes(input_form form, __m256i codes, __m256i values) {
    /* Unsigned codes of 8 bits would saturate, so the activations take over their signs. */
    return form.wide ? add_halves(_mm256_maddubs_epi16(_mm256_abs_epi8(codes),
                                                       _mm256_sign_epi8(values, codes)))
                     : _mm256_maddubs_epi16(codes, values);
}

/* The dot products of one part, a lane for each; as two 16-bit sums unless the form is wide. */
INLINE __m256i slice_dots(input_form form, const __m256i *codes, const __m256i *values,
                          uint32_t part) {
    __m256i dots[4];
    UNROLLED for (uint32_t i = 0; i < 4; i++) {
        const uint32_t at = form.halves ? 4 * part + i : 2 * i;
        dots[i] = multiply_codes(form, codes[at], values[at]);
        if (!form.halves) {
            dots[i] = add_lanes(form, dots[i], multiply_codes(form, codes[at + 1], values[at + 1]));
        }
    }
    const __m256i low = add_lanes(form, _mm256_unpacklo_epi32(dots[0], dots[1]),
                                  _mm256_unpackhi_epi32(dots[0], dots[1]));
    const __m256i high = add_lanes(form, _mm256_unpacklo_epi32(dots[2], dots[3]),
                                   _mm256_unpackhi_epi32(dots[2], dots[3]));
    return add_lanes(form, _mm256_unpacklo_epi64(low, high), _mm256_unpackhi_epi64(low, high));
}

INLINE __m256i dots_with_constant(bool halves, uint8_t code, const input_slice *input,
                                  uint32_t part) {
    __m256i codes[SLICE_GROUPS];
    UNROLLED for (uint32_t i = 0; i < SLICE_GROUPS; i++) {
        codes[i] = _mm256_set1_epi8((char)code);
    }
    return slice_dots((input_form){.halves = halves}, codes, input->codes, part);
}

INLINE __m128i input_chunk(const lengthwise_form *form, const input_group *groups, uint32_t chunk) {
    const __m128i *codes = (const void *)groups[chunk / 2].codes;
    if (!form->interleaved) {
        return _mm_loadu_si128(codes + chunk % 2);
    }
    const __m128i places = _mm_set1_epi64x(0x0E0C0A0806040200 + chunk % 2 * 0x0101010101010101);
    return _mm_unpacklo_epi64(_mm_shuffle_epi8(_mm_loadu_si128(codes), places),
                              _mm_shuffle_epi8(_mm_loadu_si128(codes + 1), places));
}

/* A short last slice is moved to end with the row, and meets its first columns with zeros. */
INLINE void lengthwise_prepare(const lengthwise_form *form, const float *values, uint32_t columns,
                               input_slice *slice) {
    const uint32_t skipped = SLICE_GROUPS - columns / BLOCK_VALUES;
    const bool halves = form->input.halves;
    coded_slice groups;
    if (skipped > 0) {
        memset(groups, 0, sizeof groups);
    }
    coded_prepare((input_form){0}, values, columns, groups + skipped);
    UNROLLED for (uint32_t i = 0; i < SLICE_GROUPS; i++) {
        slice->codes[i] = _mm256_set_m128i(input_chunk(form, groups, form->chunks[i][1]),
                                           input_chunk(form, groups, form->chunks[i][0]));
    }
    UNROLLED for (uint32_t part = 0; part < form_parts(form->input); part++) {
        __m256 scales = _mm256_setzero_ps();
        UNROLLED for (uint32_t lane = 0; lane < 8; lane++) {
            const uint32_t vector = halves ? 4 * part + lane % 4 : 2 * (lane % 4);
            scales[lane] = groups[form->chunks[vector][lane / 4] / 2].scale;
        }
        slice->scales[part] = scales;
        if (form->input.zero) {
            slice->starts[part] = dots_with_constant(halves, form->input.zero, slice, part);
        }
        if (form->input.offsets) {
            slice->sums[part] =
                scales * _mm256_cvtepi32_ps(add_halves(dots_with_constant(halves, 1, slice, part)));
        }
    }
}

INLINE __m256 add_slice(input_form form, __m256 sum, const stored_slice *stored,
                        const input_slice *input) {
    UNROLLED for (uint32_t part = 0; part < form_parts(form); part++) {
        __m256i dots = slice_dots(form, stored->codes, input->codes, part);
        if (form.zero) {
            dots = _mm256_sub_epi16(dots, input->starts[part]);
        }
        if (!form.wide) {
            dots = _mm256_madd_epi16(dots, stored->factors[part]);
        }
        sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots) * stored->scales, input->scales[part], sum);
        if (form.offsets) {
            sum = _mm256_fmadd_ps(stored->offsets[part], input->sums[part], sum);
        }
    }
    return sum;
}

INLINE float add_up(__m256 sums) {
    __m128 part = _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
    part += _mm_movehl_ps(part, part);
    return part[0] + part[1];
}

/* `slice_bytes` are stored for a whole slice, in blocks that end with the row. */
INLINE void lengthwise_tokens(input_form form, uint32_t slice_bytes, slice_decoder *decode,
                              row_set rows, prepared_input input, float *out) {
    const row_format format = *rows.format;
    __m256 sums[FUSED_TOKENS][STREAMED_ROWS];
    for (uint32_t token = 0; token < input.tokens; token++) {
        UNROLLED for (uint32_t i = 0; i < STREAMED_ROWS; i++) {
            sums[token][i] = _mm256_setzero_ps();
        }
    }
    for (uint32_t next = 0; next < format.columns; next += PANEL_COLUMNS) {
        const uint32_t column = (uint32_t)size_min(next, format.columns - PANEL_COLUMNS);
        const uint64_t at =
            format.bytes - (uint64_t)(format.columns - column) * slice_bytes / PANEL_COLUMNS;
        UNROLLED for (uint32_t i = 0; i < STREAMED_ROWS; i++) {
            const uint8_t *row = rows.first + i * rows.stride;
            UNROLLED for (uint32_t ahead = 0; ahead + 16 < slice_bytes; ahead += CACHE_LINE) {
                __builtin_prefetch(row + at + PREFETCH_BYTES + ahead);
            }
            const input_slice *slices = (const input_slice *)input.slices;
            __asm__("" : "+r"(slices)); /* else the input is kept in registers, and then spilled */
            stored_slice stored;
            decode(&format, row, column, row + at, &stored);
            for (uint32_t token = 0; token < input.tokens; token++) {
                sums[token][i] = add_slice(form, sums[token][i], &stored, slices + token);
            }
        }
        input.slices += input.pitch;
    }
    for (uint32_t token = 0; token < input.tokens; token++) {
        UNROLLED for (uint32_t i = 0; i < STREAMED_ROWS; i++) {
            *out++ = add_up(sums[token][i]);
        }
    }
}

/* Types of one form share their input. */
#define LENGTHWISE_FORM(name, ...)                                                                 \
    static const lengthwise_form name = {__VA_ARGS__};                                             \
    static void name##_prepare(const float *values, uint32_t columns, void *slice) {               \
        lengthwise_prepare(&(name), values, columns, slice);                                       \
    }

/* Defines name_lengthwise from slice_of_name. */
#define LENGTHWISE_KERNEL(name, form_name, bytes)                                                  \
    static void name##_along_rows(const row_set *rows, const prepared_input *input, float *sums) { \
        if (input->tokens == 1) {                                                                  \
            const prepared_input one = {input->slices, input->pitch, 1};                           \
            lengthwise_tokens((form_name).input, bytes, slice_of_##name, *rows, one, sums);        \
        } else {                                                                                   \
            lengthwise_tokens((form_name).input, bytes, slice_of_##name, *rows, *input, sums);     \
        }                                                                                          \
    }                                                                                              \
    static const matmul_kernel name##_lengthwise = {.quantises = true,                             \
                                                    .slice_bytes = sizeof(input_slice),            \
                                                    .fused_rows = STREAMED_ROWS,                   \
                                                    .prepare = form_name##_prepare,                \
                                                    .fused = name##_along_rows}

#endif
