/* Decoding kernels whose lanes run along a row, for the AVX2 and AVX-512 sets.
 *
 * Turning rows into lanes, as kernels/coded.h does, pays only when many tokens share the work. Here
 * a lane is one group of a row's slice, so the slice is scaled at once, and activations that were
 * put into the same order are read as whole vectors. */
#ifndef SNUG_BACKEND_CPU_X86_LENGTHWISE_H
#define SNUG_BACKEND_CPU_X86_LENGTHWISE_H

#include "backend/cpu/x86/slice_product.h"
#if LANES == 16
#include "backend/cpu/x86/slice_pairs.h"
#endif

/* A core reads memory fastest from a few distant places at once. */
#define STREAMED_ROWS 4
#define PREFETCH_BYTES 768

/* Decodes the slice from `column` on, whose blocks, if it has any, start at `blocks`. */
typedef void SliceDecoder(const RowFormat *format, const uint8_t *row, uint32_t column,
                          const uint8_t *blocks, StoredSlice *slice);

INLINE __m256i dots_with_constant(const LengthwiseForm *form, uint8_t code, const InputSlice *input,
                                  uint32_t part) {
    const __m256i same = _mm256_set1_epi8((char)code);
    const ChunkSet codes[2] = {{same, same, same, same}, {same, same, same, same}};
    return slice_dots(form, codes, input->codes, part);
}

INLINE __m128i input_chunk(const LengthwiseForm *form, const InputGroup *groups, uint32_t chunk) {
    const __m128i *codes = (const void *)groups[chunk / 2].codes;
    if (!form->interleaved) {
        return _mm_loadu_si128(codes + chunk % 2);
    }
    const __m128i places = _mm_set1_epi64x(0x0E0C0A0806040200 + chunk % 2 * 0x0101010101010101);
    return _mm_unpacklo_epi64(_mm_shuffle_epi8(_mm_loadu_si128(codes), places),
                              _mm_shuffle_epi8(_mm_loadu_si128(codes + 1), places));
}

/* A short last slice is moved to end with the row, and meets its first columns with zeros. */
INLINE void lengthwise_prepare(const LengthwiseForm *form, const float *values, uint32_t columns,
                               InputSlice *slice) {
    const uint32_t skipped = SLICE_GROUPS - columns / BLOCK_VALUES;
    CodedSlice groups;
    if (skipped > 0) {
        memset(groups, 0, sizeof groups);
    }
    coded_prepare((InputForm){0}, values, columns, groups + skipped);
    UNROLLED for (uint32_t set = 0; set < 2; set++) {
        UNROLLED for (uint32_t i = 0; i < 4; i++) {
            slice->codes[set][i] =
                _mm256_set_m128i(input_chunk(form, groups, form->chunks[set][i + 4]),
                                 input_chunk(form, groups, form->chunks[set][i]));
        }
        turn_chunks(slice->codes[set]);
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

/* The total of each of four vectors. */
INLINE __m128 add_up(ChunkSet sums) {
    turn_chunks(sums);
    const __m256 halves = ((__m256)sums[0] + (__m256)sums[1]) + ((__m256)sums[2] + (__m256)sums[3]);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

typedef struct LengthwiseType {
    const LengthwiseForm *form;
    uint32_t slice_bytes; /* of blocks that end with the row */
    SliceDecoder *decode;
} LengthwiseType;

/* A listed row prefetches the same slice of `next`. Another prefetches what follows it, with the
 * hardware's help. */
INLINE void read_row_slice(LengthwiseType type, bool listed, const RowFormat *format,
                           const uint8_t *row, const uint8_t *next, uint32_t column,
                           StoredSlice *stored) {
    const uint64_t start =
        format->bytes - (uint64_t)(format->columns - column) * type.slice_bytes / PANEL_COLUMNS;
    const uint8_t *blocks = row + start;
    UNROLLED for (uint32_t ahead = 0; ahead < type.slice_bytes; ahead += CACHE_LINE) {
        if (listed) {
            __builtin_prefetch(next + start + ahead, 0, 2);
        } else if (ahead + 16 < type.slice_bytes) {
            __builtin_prefetch(blocks + PREFETCH_BYTES + ahead);
        }
    }
    type.decode(format, row, column, blocks, stored);
}

INLINE void add_row_slice(LengthwiseType type, bool listed, const RowFormat *format,
                          const uint8_t *row, const uint8_t *next, uint32_t column,
                          PreparedInput input, __m256 *sums) {
    const InputSlice *slices = (const InputSlice *)input.slices;
    __asm__("" : "+r"(slices)); /* else the input is kept in registers, and then spilled */
    StoredSlice stored;
    read_row_slice(type, listed, format, row, next, column, &stored);
    _Pragma("GCC unroll 2") for (uint64_t token = 0; token < input.tokens; token++) {
        __m256 *sum = sums + token * STREAMED_ROWS;
        *sum = add_slice(type.form, *sum, &stored, slices + token);
    }
}

/* The sums of a set's rows for one token. */
typedef __m256 SetSums[STREAMED_ROWS];

#if LANES == 16
/* Several tokens pay for joining the rows in pairs, which fill the wider vectors. */
INLINE void add_set_slice(LengthwiseType type, const RowFormat *format, RowSet rows,
                          uint32_t column, PreparedInput input, SetSums *sums) {
    SlicePair pairs[STREAMED_ROWS / 2];
    _Pragma("GCC unroll 1") for (uint64_t i = 0; i < STREAMED_ROWS / 2; i++) {
        StoredSlice low = {0};
        StoredSlice high = {0};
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
INLINE void add_set_slice(LengthwiseType type, const RowFormat *format, RowSet rows,
                          uint32_t column, PreparedInput input, SetSums *sums) {
    _Pragma("GCC unroll 1") for (uint32_t i = 0; i < STREAMED_ROWS; i++) {
        add_row_slice(type, false, format, rows.first + i * rows.stride, NULL, column, input,
                      &sums[0][i]);
    }
}
#endif

/* With `one_token` a constant, the sums stay in registers. Both ways give the same bits. */
INLINE void lengthwise_rows(LengthwiseType type, bool one_token, RowSet rows, PreparedInput input,
                            float *out) {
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
        _mm_storeu_ps(out + token * STREAMED_ROWS, add_up(four));
    }
}

/* Each set of rows prefetches the next, since no hardware guesses where that lies. */
INLINE void lengthwise_listed(LengthwiseType type, RowList list, PreparedInput whole, float *out) {
    const RowFormat format = *list.format;
    for (uint32_t row = 0; row < list.count; row += STREAMED_ROWS) {
        const uint8_t *rows[2 * STREAMED_ROWS];
        UNROLLED for (uint32_t i = 0; i < 2 * STREAMED_ROWS; i++) {
            rows[i] = row_list_at(&list, row + i);
        }
        row_list_announce(&list, row, STREAMED_ROWS);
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
        const __m128 totals = add_up(four);
        for (uint32_t i = 0; i < STREAMED_ROWS && row + i < list.count; i++) {
            out[row + i] = totals[i];
        }
    }
}

/* Types of one form share their input. */
#define LENGTHWISE_FORM(name, ...)                                                                 \
    static const LengthwiseForm name = {__VA_ARGS__};                                              \
    static void name##_prepare(const float *values, uint32_t columns, void *slice) {               \
        lengthwise_prepare(&(name), values, columns, slice);                                       \
    }

/* Defines name_lengthwise from slice_of_name. */
#define LENGTHWISE_KERNEL(name, form_name, bytes)                                                  \
    static void name##_along_rows(const RowSet *rows, const PreparedInput *input, float *sums) {   \
        const LengthwiseType type = {&(form_name), bytes, slice_of_##name};                        \
        if (input->tokens == 1) {                                                                  \
            lengthwise_rows(type, true, *rows, *input, sums);                                      \
        } else {                                                                                   \
            lengthwise_rows(type, false, *rows, *input, sums);                                     \
        }                                                                                          \
    }                                                                                              \
    static void name##_listed(const RowList *rows, const PreparedInput *input, float *sums) {      \
        lengthwise_listed((LengthwiseType){&(form_name), bytes, slice_of_##name}, *rows, *input,   \
                          sums);                                                                   \
    }                                                                                              \
    static const MatmulKernel name##_lengthwise = {.quantises = true,                              \
                                                   .slice_bytes = sizeof(InputSlice),              \
                                                   .fused_rows = STREAMED_ROWS,                    \
                                                   .prepare = form_name##_prepare,                 \
                                                   .fused = name##_along_rows,                     \
                                                   .listed = name##_listed}

#endif
