/* The int8 GEMV that the x86 sets use for decode, with lanes along one weight row.
 *
 * Transposing rows into lanes, as kernels/gemm_int8.h does, pays only for many tokens. Here each of
 * 8 lanes accumulates one group of a row's 256-column slice, so one multiply scales the whole
 * slice. The activations are permuted beforehand into the order in which the weights decode. */
#ifndef SNUG_BACKEND_CPU_X86_GEMV_H
#define SNUG_BACKEND_CPU_X86_GEMV_H

#include "backend/cpu/kernels/gemm_int8.h"
#include "backend/cpu/x86/common.h"

/* A slice is 16 chunks of 16 columns, arranged as two sets of 8 lanes with a chunk in each lane. */
#define CHUNK_VALUES 16

typedef struct GemvForm {
    InputForm input;  /* with `input.halves`, each of the two sets has its own scales */
    bool crossed;     /* a group is lanes i and i + 4 of one set, not lane i of both sets */
    bool interleaved; /* a group's two chunks are its even and its odd columns */
    uint8_t chunks[2][8];
} GemvForm;

/* Eight chunks, one per lane after transpose_words: vector i holds columns 4i to 4i + 3 of each. */
typedef __m256i ChunkSet[4];

/* A decoded slice: weight = scale × factor × (code − zero) + offset. Wide forms have no factors. In
 * a crossed form, lanes 0 to 3 of each factor, scale and offset serve set 0, and the rest set 1. */
typedef struct WeightSlice {
    ChunkSet codes[2];
    __m256i factors[2]; /* integer group scales, repeated in both int16 halves of each lane */
    __m256 scales, offsets[2];
} WeightSlice;

typedef struct InputSlice {
    ChunkSet codes[2];
    __m256i starts[2]; /* zero point × sum of activations, subtracted from the dot products */
    __m256 scales[2], sums[2];
} InputSlice;

INLINE __m256i add_lanes(InputForm form, __m256i a, __m256i b) {
    return form.wide ? _mm256_add_epi32(a, b) : _mm256_add_epi16(a, b);
}

INLINE __m256i set_dots(InputForm form, const ChunkSet codes, const ChunkSet values) {
    __m256i dots = multiply_codes(form, codes[0], values[0]);
    UNROLLED for (uint32_t i = 1; i < 4; i++) {
        dots = add_lanes(form, dots, multiply_codes(form, codes[i], values[i]));
    }
    return dots;
}

/* Returns each lane's dot product over a group of 32 columns or, with `form->input.halves`, over
 * its 16 columns of set `part`. A lane is two int16 sums, or an int32 with `form->input.wide`. */
INLINE __m256i slice_dots(const GemvForm *form, const ChunkSet codes[2], const ChunkSet values[2],
                          uint32_t part) {
    const __m256i first = set_dots(form->input, codes[part], values[part]);
    if (form->input.halves) {
        return first;
    }
    const __m256i second = set_dots(form->input, codes[1], values[1]);
    return form->crossed ? add_lanes(form->input, _mm256_blend_epi32(first, second, 0xF0),
                                     _mm256_permute2x128_si256(first, second, 0x21))
                         : add_lanes(form->input, first, second);
}

INLINE __m256 add_slice(const GemvForm *form, __m256 sum, const WeightSlice *stored,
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

#if LANES == 16
/* ---- Two rows at once, one in each half of an AVX-512 vector, with the same rounding ---- */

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

INLINE void join_slices(const GemvForm *form, const WeightSlice *low, const WeightSlice *high,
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

INLINE __m512i pair_dots(const GemvForm *form, const SlicePair *pair, const ChunkSet values[2],
                         uint32_t part) {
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

INLINE vf add_slice_pair(const GemvForm *form, vf sum, const SlicePair *pair,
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

/* ---- Whole rows ---- */

/* The GEMV reads this many distant rows at once, as several streams get more bandwidth. */
#define STREAMED_ROWS 4
#define PREFETCH_BYTES 768

/* Decodes the slice of `row` that starts at `column`. `blocks` points to its blocks or codes. */
typedef void SliceDecoder(const RowFormat *format, const uint8_t *row, uint32_t column,
                          const uint8_t *blocks, WeightSlice *slice);

INLINE __m256i dots_with_constant(const GemvForm *form, uint8_t code, const InputSlice *input,
                                  uint32_t part) {
    const __m256i same = _mm256_set1_epi8((char)code);
    const ChunkSet codes[2] = {{same, same, same, same}, {same, same, same, same}};
    return slice_dots(form, codes, input->codes, part);
}

INLINE __m128i input_chunk(const GemvForm *form, const InputGroup *groups, uint32_t chunk) {
    const __m128i *codes = (const void *)groups[chunk / 2].codes;
    if (!form->interleaved) {
        return _mm_loadu_si128(codes + chunk % 2);
    }
    const __m128i places = _mm_set1_epi64x(0x0E0C0A0806040200 + chunk % 2 * 0x0101010101010101);
    return _mm_unpacklo_epi64(_mm_shuffle_epi8(_mm_loadu_si128(codes), places),
                              _mm_shuffle_epi8(_mm_loadu_si128(codes + 1), places));
}

/* Quantises and permutes a slice of activations. A short last slice is padded with zeros at the
 * front, because the kernel then reads the row's last 256 columns, some for the second time. */
INLINE void gemv_prepare(const GemvForm *form, const float *values, uint32_t columns,
                         InputSlice *slice) {
    const uint32_t skipped = SLICE_GROUPS - columns / BLOCK_VALUES;
    QuantisedSlice groups;
    if (skipped > 0) {
        memset(groups, 0, sizeof groups);
    }
    quantise_slice((InputForm){0}, values, columns, groups + skipped);
    UNROLLED for (uint32_t set = 0; set < 2; set++) {
        UNROLLED for (uint32_t i = 0; i < 4; i++) {
            slice->codes[set][i] =
                _mm256_set_m128i(input_chunk(form, groups, form->chunks[set][i + 4]),
                                 input_chunk(form, groups, form->chunks[set][i]));
        }
        transpose_words(slice->codes[set]);
    }
    UNROLLED for (uint32_t part = 0; part < form_parts(form->input); part++) {
        __m256 scales = _mm256_setzero_ps();
        UNROLLED for (uint32_t lane = 0; lane < 8; lane++) {
            scales[lane] = groups[form->chunks[form->crossed ? lane / 4 : part][lane] / 2].scale;
        }
        slice->scales[part] = scales;
        if (form->input.zero) {
            slice->starts[part] = dots_with_constant(form, form->input.zero, slice, part);
        }
        if (form->input.offsets) {
            slice->sums[part] =
                scales * _mm256_cvtepi32_ps(add_halves(dots_with_constant(form, 1, slice, part)));
        }
    }
}

/* Returns the horizontal sums of four float vectors. */
INLINE __m128 reduce_four(ChunkSet sums) {
    transpose_words(sums);
    const __m256 halves = ((__m256)sums[0] + (__m256)sums[1]) + ((__m256)sums[2] + (__m256)sums[3]);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

typedef struct GemvType {
    const GemvForm *form;
    uint32_t slice_bytes; /* stored bytes per slice; the slices end where the row ends */
    SliceDecoder *decode;
} GemvType;

/* Decodes one slice. With `indexed` it prefetches the same slice of the row `next`. Otherwise it
 * prefetches further along `row`, and may leave a slice's last line to the hardware prefetcher. */
INLINE void read_row_slice(GemvType type, bool indexed, const RowFormat *format, const uint8_t *row,
                           const uint8_t *next, uint32_t column, WeightSlice *stored) {
    const uint64_t start =
        format->bytes - (uint64_t)(format->columns - column) * type.slice_bytes / PANEL_COLUMNS;
    const uint8_t *blocks = row + start;
    UNROLLED for (uint32_t ahead = 0; ahead < type.slice_bytes; ahead += CACHE_LINE) {
        if (indexed) {
            __builtin_prefetch(next + start + ahead, 0, 2);
        } else if (ahead + 16 < type.slice_bytes) {
            __builtin_prefetch(blocks + PREFETCH_BYTES + ahead);
        }
    }
    type.decode(format, row, column, blocks, stored);
}

INLINE void add_row_slice(GemvType type, bool indexed, const RowFormat *format, const uint8_t *row,
                          const uint8_t *next, uint32_t column, PreparedInput input, __m256 *sums) {
    const InputSlice *slices = (const InputSlice *)input.slices;
    __asm__("" : "+r"(slices)); /* stops the compiler hoisting input loads, then spilling */
    WeightSlice stored;
    read_row_slice(type, indexed, format, row, next, column, &stored);
    _Pragma("GCC unroll 2") for (uint64_t token = 0; token < input.tokens; token++) {
        __m256 *sum = sums + token * STREAMED_ROWS;
        *sum = add_slice(type.form, *sum, &stored, slices + token);
    }
}

/* One token's accumulators, one for each row of a RowSet. */
typedef __m256 SetSums[STREAMED_ROWS];

#if LANES == 16
/* With several tokens, it pays to join two decoded rows into 512-bit vectors. */
INLINE void add_set_slice(GemvType type, const RowFormat *format, RowSet rows, uint32_t column,
                          PreparedInput input, SetSums *sums) {
    SlicePair pairs[STREAMED_ROWS / 2];
    _Pragma("GCC unroll 1") for (uint64_t i = 0; i < STREAMED_ROWS / 2; i++) {
        WeightSlice low = {0};
        WeightSlice high = {0};
        const uint8_t *row = rows.first + 2 * i * rows.stride;
        read_row_slice(type, false, format, row, NULL, column, &low);
        read_row_slice(type, false, format, row + rows.stride, NULL, column, &high);
        join_slices(type.form, &low, &high, &pairs[i]);
    }
    const InputSlice *slices = (const InputSlice *)input.slices;
    _Pragma("GCC unroll 1") for (uint64_t token = 0; token < input.tokens; token++) {
        vf own[STREAMED_ROWS / 2];
        UNROLLED for (uint64_t i = 0; i < STREAMED_ROWS / 2; i++) {
            own[i] = vf_load((const float *)&sums[token][2 * i]);
            own[i] = add_slice_pair(type.form, own[i], &pairs[i], slices + token);
        }
        UNROLLED for (uint64_t i = 0; i < STREAMED_ROWS / 2; i++) {
            vf_store((float *)&sums[token][2 * i], own[i]);
        }
    }
}
#else
INLINE void add_set_slice(GemvType type, const RowFormat *format, RowSet rows, uint32_t column,
                          PreparedInput input, SetSums *sums) {
    _Pragma("GCC unroll 1") for (uint32_t i = 0; i < STREAMED_ROWS; i++) {
        add_row_slice(type, false, format, rows.first + i * rows.stride, NULL, column, input,
                      &sums[0][i]);
    }
}
#endif

/* A constant `one_token` keeps the accumulators in registers. It does not change the result. */
INLINE void gemv_rows(GemvType type, bool one_token, RowSet rows, PreparedInput input, float *out) {
    const RowFormat format = *rows.format;
    input.tokens = one_token ? 1 : input.tokens;
    _Alignas(CACHE_LINE) SetSums sums[FUSED_TOKENS];
    for (uint64_t token = 0; token < input.tokens; token++) {
        UNROLLED for (uint32_t i = 0; i < STREAMED_ROWS; i++) {
            sums[token][i] = _mm256_setzero_ps();
        }
    }
    for (uint32_t next = 0; next < format.columns; next += PANEL_COLUMNS) {
        const uint32_t column = (uint32_t)size_min(next, format.columns - PANEL_COLUMNS);
        if (one_token) {
            UNROLLED for (uint32_t i = 0; i < STREAMED_ROWS; i++) {
                add_row_slice(type, false, &format, rows.first + i * rows.stride, NULL, column,
                              input, &sums[0][i]);
            }
        } else {
            add_set_slice(type, &format, rows, column, input, sums);
        }
        input.slices += input.pitch;
    }
    for (uint64_t token = 0; token < input.tokens; token++) {
        ChunkSet four = {(__m256i)sums[token][0], (__m256i)sums[token][1], (__m256i)sums[token][2],
                         (__m256i)sums[token][3]};
        _mm_storeu_ps(out + token * STREAMED_ROWS, reduce_four(four));
    }
}

/* GEMV over listed rows. Each tile prefetches the next, whose addresses hardware cannot predict. */
INLINE void gemv_indexed(GemvType type, RowList list, PreparedInput whole, float *out) {
    const RowFormat format = *list.format;
    for (uint32_t row = 0; row < list.count; row += STREAMED_ROWS) {
        const uint8_t *rows[2 * STREAMED_ROWS];
        UNROLLED for (uint32_t i = 0; i < 2 * STREAMED_ROWS; i++) {
            rows[i] = row_list_at(&list, row + i);
        }
        row_list_prefetch(&list, row, STREAMED_ROWS);
        PreparedInput input = {whole.slices, whole.pitch, 1};
        __m256 sums[STREAMED_ROWS] = {0};
        for (uint32_t next = 0; next < format.columns; next += PANEL_COLUMNS) {
            const uint32_t column = (uint32_t)size_min(next, format.columns - PANEL_COLUMNS);
            UNROLLED for (uint32_t i = 0; i < STREAMED_ROWS; i++) {
                add_row_slice(type, true, &format, rows[i], rows[STREAMED_ROWS + i], column, input,
                              &sums[i]);
            }
            input.slices += input.pitch;
        }
        ChunkSet four = {(__m256i)sums[0], (__m256i)sums[1], (__m256i)sums[2], (__m256i)sums[3]};
        const __m128 totals = reduce_four(four);
        for (uint32_t i = 0; i < STREAMED_ROWS && row + i < list.count; i++) {
            out[row + i] = totals[i];
        }
    }
}

/* Defines a GemvForm and its `prepare`. Types of the same form can share prepared activations. */
#define GEMV_FORM(name, ...)                                                                       \
    static const GemvForm name = {__VA_ARGS__};                                                    \
    static void name##_prepare(const float *values, uint32_t columns, void *slice) {               \
        gemv_prepare(&(name), values, columns, slice);                                             \
    }

/* Defines the MatmulKernel <name>_gemv from the decoder slice_of_<name>. */
#define GEMV_KERNEL(name, form_name, bytes)                                                        \
    static void name##_gemv_fused(const RowSet *rows, const PreparedInput *input, float *sums) {   \
        const GemvType type = {&(form_name), bytes, slice_of_##name};                              \
        if (input->tokens == 1) {                                                                  \
            gemv_rows(type, true, *rows, *input, sums);                                            \
        } else {                                                                                   \
            gemv_rows(type, false, *rows, *input, sums);                                           \
        }                                                                                          \
    }                                                                                              \
    static void name##_indexed(const RowList *rows, const PreparedInput *input, float *sums) {     \
        gemv_indexed((GemvType){&(form_name), bytes, slice_of_##name}, *rows, *input, sums);       \
    }                                                                                              \
    static const MatmulKernel name##_gemv = {.slice_bytes = sizeof(InputSlice),                    \
                                             .fused_rows = STREAMED_ROWS,                          \
                                             .prepare = form_name##_prepare,                       \
                                             .fused = name##_gemv_fused,                           \
                                             .indexed = name##_indexed}

#endif
