/* Slice decoders for gemv.h. quant/blocks.h and quant/grouped.h describe the stored layouts. The
 * BY_ tables give the chunk that each lane of the two sets holds after decoding. */
#ifndef SNUG_BACKEND_CPU_X86_GEMV_DECODERS_H
#define SNUG_BACKEND_CPU_X86_GEMV_DECODERS_H

#include "backend/cpu/x86/gemv.h"
#include "quant/grouped.h"

#include <stddef.h>

/* clang-format off */
#define BY_BLOCKS    {{0, 2, 4, 6, 8, 10, 12, 14}, {1, 3, 5, 7, 9, 11, 13, 15}}
#define BY_PAIRS     {{0, 4, 8, 12, 2, 6, 10, 14}, {1, 5, 9, 13, 3, 7, 11, 15}}
#define BY_NIBBLES   {{0, 4, 8, 12, 1, 5, 9, 13}, {2, 6, 10, 14, 3, 7, 11, 15}}
#define BY_BIT_PAIRS {{0, 2, 4, 6, 1, 3, 5, 7}, {8, 10, 12, 14, 9, 11, 13, 15}}
#define BY_SIX_BITS  {{0, 8, 2, 10, 1, 9, 3, 11}, {4, 12, 6, 14, 5, 13, 7, 15}}
/* clang-format on */
/* The group that each lane accumulates in the BY_PAIRS and BY_NIBBLES orders. */
#define EVEN_THEN_ODD ((__v8su){0, 2, 4, 6, 1, 3, 5, 7})

GEMV_FORM(centred_blocks, .input = {.zero = 8}, .chunks = BY_BLOCKS)
GEMV_FORM(wide_blocks, .input = {.wide = true}, .chunks = BY_BLOCKS)
GEMV_FORM(wide_pairs, .input = {.wide = true}, .chunks = BY_PAIRS)
GEMV_FORM(centred_pairs, .input = {.zero = 16}, .chunks = BY_PAIRS)
GEMV_FORM(packed_pairs, .input = {.offsets = true}, .interleaved = true, .chunks = BY_PAIRS)
GEMV_FORM(k_nibbles, .input = {.offsets = true}, .crossed = true, .chunks = BY_NIBBLES)
GEMV_FORM(centred_k_nibbles, .input = {.offsets = true, .zero = 16}, .crossed = true,
          .chunks = BY_NIBBLES)
GEMV_FORM(two_bits, .input = {.halves = true, .offsets = true}, .chunks = BY_BIT_PAIRS)
GEMV_FORM(three_bits, .input = {.halves = true, .zero = 4}, .chunks = BY_BIT_PAIRS)
GEMV_FORM(six_bits, .input = {.halves = true, .zero = 32}, .chunks = BY_SIX_BITS)

#define SLICE_DECODER(name)                                                                        \
    INLINE void slice_of_##name(__attribute__((unused)) const RowFormat *format,                   \
                                __attribute__((unused)) const uint8_t *row,                        \
                                __attribute__((unused)) uint32_t column, const uint8_t *blocks,    \
                                WeightSlice *slice)

INLINE __m256i load_32(const uint8_t *from) {
    return _mm256_loadu_si256((const void *)from);
}

INLINE __m256i load_16_twice(const uint8_t *from) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)from));
}

INLINE __m256i load_16_and_16(const uint8_t *low, const uint8_t *high) {
    return _mm256_loadu2_m128i((const void *)high, (const void *)low);
}

INLINE __m256 splat_f16(const uint8_t *from) {
    return _mm256_cvtph_ps(_mm_set1_epi16((short)load_u16(from)));
}

/* Takes `count` bits of each byte from bit `from` on, and puts them at bit `to`. */
INLINE __m256i bits_of(__m256i bytes, int from, int count, int to) {
    const __m256i moved = from == to  ? bytes
                          : from > to ? _mm256_srli_epi16(bytes, from - to)
                                      : _mm256_slli_epi16(bytes, to - from);
    return moved & _mm256_set1_epi8((char)(((1 << count) - 1) << to));
}

/* Loads and transposes four vectors, `stride` bytes apart, whose 16-byte halves are `second` bytes
 * apart. The low nibbles become set 0, and the high nibbles set 1. */
INLINE void read_nibble_sets(const uint8_t *codes, size_t stride, size_t second,
                             WeightSlice *slice) {
    ChunkSet bytes;
    UNROLLED for (size_t i = 0; i < 4; i++, codes += stride) {
        bytes[i] = second == 16 ? load_32(codes) : load_16_and_16(codes, codes + second);
    }
    transpose_words(bytes);
    UNROLLED for (size_t i = 0; i < 4; i++) {
        slice->codes[0][i] = bits_of(bytes[i], 0, 4, 0);
        slice->codes[1][i] = bits_of(bytes[i], 4, 4, 0);
    }
}

/* Broadcasts word `word` within each 128-bit half, and shifts its lane i right by i × `bits`. */
INLINE __m256i fan_out(__m256i words, uint32_t word, uint32_t bits) {
    const __m256i repeated = word == 0   ? _mm256_shuffle_epi32(words, 0x00)
                             : word == 1 ? _mm256_shuffle_epi32(words, 0x55)
                             : word == 2 ? _mm256_shuffle_epi32(words, 0xAA)
                                         : _mm256_shuffle_epi32(words, 0xFF);
    return (__m256i)((__v8su)repeated >> (__v8su){0, 1, 2, 3, 0, 1, 2, 3} * bits);
}

/* Copies byte places[i] of the same 128-bit half into the bytes of lane i that `mask` selects. The
 * other bytes become 0. */
INLINE __m256i spread_bytes(__m256i bytes, __v8su places, uint32_t mask) {
    return _mm256_shuffle_epi8(bytes, (__m256i)((places * 0x01010101U & mask) | ~mask));
}

INLINE void map_slice_levels(WeightSlice *slice, const int8_t levels[16], uint8_t zero) {
    const __m256i table =
        _mm256_add_epi8(load_16_twice((const uint8_t *)levels), _mm256_set1_epi8((char)zero));
    UNROLLED for (uint32_t i = 0; i < SLICE_GROUPS; i++) {
        __m256i *codes = &slice->codes[i % 2][i / 2];
        *codes = _mm256_shuffle_epi8(table, *codes);
    }
}

/* ---- Blocks of 32 ---- */

SLICE_DECODER(q4_0) {
    read_nibble_sets(blocks + offsetof(block_q4_0, codes), sizeof(block_q4_0),
                     4 * sizeof(block_q4_0), slice);
    /* Blocks are 16 + 2 bytes apart, so scale i is f16 number i of the 16 bytes from 16i on. */
    const __m256i scales = _mm256_blend_epi32(
        _mm256_blend_epi32(load_32(blocks), load_32(blocks + 32), 0x22),
        _mm256_blend_epi32(load_32(blocks + 64), load_32(blocks + 96), 0x88), 0xCC);
    slice->scales = _mm256_cvtph_ps(
        _mm_blend_epi16(_mm256_castsi256_si128(scales), _mm256_extracti128_si256(scales, 1), 0xAA));
    slice->factors[0] = _mm256_set1_epi16(1);
}

SLICE_DECODER(iq4_nl) {
    slice_of_q4_0(format, row, column, blocks, slice);
    map_slice_levels(slice, iq4_levels, 0);
}

/* Exponents 0 and 1 would give subnormal scales, which are flushed to 0. */
SLICE_DECODER(mxfp4) {
    read_nibble_sets(blocks + offsetof(block_mxfp4, codes), 2 * sizeof(block_mxfp4),
                     sizeof(block_mxfp4), slice);
    map_slice_levels(slice, mxfp4_levels, centred_pairs.input.zero);
    /* Blocks are 16 + 1 bytes apart, so exponent i is byte i of the 16 bytes from 16i on. */
    const __m256i bytes = _mm256_blend_epi32(
        _mm256_blend_epi16(load_32(blocks), load_32(blocks + 32), 0x02),
        _mm256_blend_epi16(load_32(blocks + 64), load_32(blocks + 96), 0x08), 0x22);
    const __m256i exponents =
        _mm256_subs_epu8(spread_bytes(bytes, EVEN_THEN_ODD, 0xFF), _mm256_set1_epi32(1));
    slice->scales = (__m256)_mm256_slli_epi32(exponents, 23);
    slice->factors[0] = _mm256_set1_epi16(1);
}

/* Gathers two Q8_0 blocks' scales. Blocks are 32 + 2 bytes apart, so block i's scale is f16 number
 * i of the 16 bytes from byte 32i on. The result's other six f16 values are junk. */
INLINE __m128i q8_0_scale_pair(const uint8_t *from) {
    return _mm_blend_epi16(_mm_loadu_si128((const void *)from),
                           _mm_loadu_si128((const void *)(from + 32)), 0xAA);
}

SLICE_DECODER(q8_0) {
    UNROLLED for (size_t set = 0; set < 2; set++) {
        const uint8_t *codes = blocks + offsetof(block_q8_0, codes) + set * CHUNK_VALUES;
        UNROLLED for (size_t i = 0; i < 4; i++, codes += sizeof(block_q8_0)) {
            slice->codes[set][i] = load_16_and_16(codes, codes + 4 * sizeof(block_q8_0));
        }
        transpose_words(slice->codes[set]);
    }
    slice->scales = _mm256_cvtph_ps(_mm_blend_epi32(
        _mm_blend_epi32(q8_0_scale_pair(blocks), q8_0_scale_pair(blocks + 64), 0x2),
        _mm_blend_epi32(q8_0_scale_pair(blocks + 128), q8_0_scale_pair(blocks + 192), 0x8), 0xC));
}

/* ---- Blocks of 256, in groups of 32 ---- */

/* Decodes a block of Q4_K, or of Q5_K, which starts with the same fields. */
INLINE void slice_of_nibbles(const uint8_t *block, bool five_bits, WeightSlice *slice) {
    const size_t codes_at = five_bits ? offsetof(block_q5_k, codes) : offsetof(block_q4_k, codes);
    read_nibble_sets(block + codes_at, 32, 16, slice);
    UNROLLED for (uint32_t i = 0; i < 4 * five_bits; i++) {
        const __m256i high = fan_out(load_32(block + offsetof(block_q5_k, high)), i, 2);
        slice->codes[0][i] |= bits_of(high, 0, 1, 4);
        slice->codes[1][i] |= bits_of(high, 1, 1, 4);
    }
    /* Each 128-bit half of `groups` gets the eight 6-bit scales, then the eight minimums. */
    const __m256i head = load_16_twice(block);
    const __m256i low = _mm256_srlv_epi32(_mm256_shuffle_epi32(head, 0xED),
                                          _mm256_setr_epi32(0, 0, 0, 4, 0, 0, 0, 4));
    const __m256i groups = (low & _mm256_set1_epi64x(0x0F0F0F0F3F3F3F3F)) |
                           (_mm256_srli_epi32(_mm256_shuffle_epi32(head, 0x84), 2) &
                            _mm256_set1_epi64x(0x3030303000000000));
    const __m256 both = _mm256_cvtph_ps(_mm_set1_epi32((int)load_u32(block)));
    slice->factors[0] = spread_bytes(groups, EVEN_THEN_ODD, 0x00FF00FF);
    slice->scales = _mm256_moveldup_ps(both);
    slice->offsets[0] = -(_mm256_movehdup_ps(both) *
                          _mm256_cvtepi32_ps(spread_bytes(groups, EVEN_THEN_ODD + 8, 0xFF)));
    if (five_bits) {
        const __m256i sixteen_times = _mm256_madd_epi16(slice->factors[0], _mm256_set1_epi16(8));
        slice->offsets[0] =
            _mm256_fmadd_ps(_mm256_cvtepi32_ps(sixteen_times), slice->scales, slice->offsets[0]);
    }
}

SLICE_DECODER(q4_k) {
    slice_of_nibbles(blocks, false, slice);
}

SLICE_DECODER(q5_k) {
    slice_of_nibbles(blocks, true, slice);
}

SLICE_DECODER(iq4_xs) {
    read_nibble_sets(blocks + offsetof(block_iq4_xs, codes), 32, 16, slice);
    map_slice_levels(slice, iq4_levels, 0);
    const __v8su low =
        load_u32(blocks + offsetof(block_iq4_xs, groups_low)) >> 4 * EVEN_THEN_ODD & 0x0F;
    const __v8su high = load_u32(blocks) >> (12 + 2 * EVEN_THEN_ODD) & 0x30;
    slice->scales = splat_f16(blocks) * _mm256_cvtepi32_ps((__m256i)((low | high) - 32));
}

/* ---- Blocks of 256, in groups of 16 ---- */

/* Gives each lane of set `part` its chunk's byte of `groups`, in the bytes that `mask` selects. */
INLINE __m256i spread_groups(const GemvForm *form, uint32_t part, __m256i groups, uint32_t mask) {
    const uint8_t *at = form->chunks[part];
    return spread_bytes(groups, (__v8su){at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]},
                        mask);
}

INLINE void spread_signed_factors(const GemvForm *form, __m256i groups, WeightSlice *slice) {
    UNROLLED for (uint32_t part = 0; part < 2; part++) {
        slice->factors[part] = _mm256_srai_epi16(spread_groups(form, part, groups, 0xFF00FF00), 8);
    }
}

INLINE void read_bit_pairs(const uint8_t *codes, WeightSlice *slice) {
    UNROLLED for (uint32_t i = 0; i < 4; i++) {
        slice->codes[0][i] = bits_of(fan_out(load_32(codes), i, 2), 0, 2, 0);
        slice->codes[1][i] = bits_of(fan_out(load_32(codes + 32), i, 2), 0, 2, 0);
    }
}

SLICE_DECODER(q2_k) {
    read_bit_pairs(blocks + offsetof(block_q2_k, codes), slice);
    const __m256i groups = load_16_twice(blocks + offsetof(block_q2_k, groups));
    slice->scales = splat_f16(blocks + offsetof(block_q2_k, scale));
    UNROLLED for (uint32_t part = 0; part < 2; part++) {
        slice->factors[part] = spread_groups(&two_bits, part, bits_of(groups, 0, 4, 0), 0x00FF00FF);
        slice->offsets[part] =
            -(splat_f16(blocks + offsetof(block_q2_k, min_scale)) *
              _mm256_cvtepi32_ps(spread_groups(&two_bits, part, bits_of(groups, 4, 4, 0), 0xFF)));
    }
}

SLICE_DECODER(q3_k) {
    read_bit_pairs(blocks + offsetof(block_q3_k, codes), slice);
    UNROLLED for (uint32_t i = 0; i < 4; i++) {
        const __m256i third = fan_out(load_32(blocks + offsetof(block_q3_k, high)), i, 1);
        slice->codes[0][i] |= bits_of(third, 0, 1, 2);
        slice->codes[1][i] |= bits_of(third, 4, 1, 2);
    }
    const __m256i tail = load_16_twice(blocks + offsetof(block_q3_k, groups) - 4);
    const __v8su low = (__v8su)_mm256_shuffle_epi32(tail, 0x99) >> (__v8su){0, 0, 4, 4, 0, 0, 4, 4};
    const __v8su high =
        (__v8su)_mm256_shuffle_epi32(tail, 0xFF) >> (__v8su){0, 2, 4, 6, 0, 2, 4, 6};
    const __m256i groups = bits_of((__m256i)low, 0, 4, 0) | bits_of((__m256i)high, 0, 2, 4);
    spread_signed_factors(&three_bits, _mm256_sub_epi8(groups, _mm256_set1_epi8(32)), slice);
    slice->scales = splat_f16(blocks + offsetof(block_q3_k, scale));
}

SLICE_DECODER(q6_k) {
    const uint8_t *high_bits = blocks + offsetof(block_q6_k, high);
    ChunkSet low = {load_32(blocks), load_32(blocks + 64), load_32(blocks + 32),
                    load_32(blocks + 96)};
    ChunkSet high = {load_32(high_bits), load_32(high_bits + 32)};
    high[2] = _mm256_srli_epi16(high[0], 2);
    high[3] = _mm256_srli_epi16(high[1], 2);
    transpose_words(low);
    transpose_words(high);
    UNROLLED for (uint32_t i = 0; i < 4; i++) {
        slice->codes[0][i] = bits_of(low[i], 0, 4, 0) | bits_of(high[i], 0, 2, 4);
        slice->codes[1][i] = bits_of(low[i], 4, 4, 0) | bits_of(high[i], 4, 2, 4);
    }
    spread_signed_factors(&six_bits, load_16_twice(blocks + offsetof(block_q6_k, groups)), slice);
    slice->scales = splat_f16(blocks + offsetof(block_q6_k, scale));
}

/* ---- GPTQ and AWQ ---- */

/* Sets `*first` to the slice's first scale record. Returns each lane's record, counted from it. */
INLINE __m256i find_records(const RowFormat *format, uint32_t column, uint64_t *first) {
    /* Float division is exact enough, since a block's middle is far from any group boundary. */
    const __m256 middles = (float)column + 32 * (0.5F + _mm256_cvtepi32_ps((__m256i)EVEN_THEN_ODD));
    const __v8si records = (__v8si)_mm256_cvttps_epi32(middles * (1 / (float)format->group));
    *first = (uint32_t)records[0];
    return (__m256i)(records - records[0]);
}

SLICE_DECODER(int4) {
    read_nibble_sets(blocks, 32, 16, slice);
    uint64_t first;
    const __m256i places = find_records(format, column, &first);
    const __v8su records = (__v8su)_mm256_permutevar8x32_epi32(load_32(row + 4 * first), places);
    slice->factors[0] = _mm256_set1_epi16(1);
    slice->scales = (__m256)(records & ~GROUP_ZERO_MASK);
    slice->offsets[0] = -(slice->scales * _mm256_cvtepi32_ps((__m256i)(records & GROUP_ZERO_MASK)));
}

SLICE_DECODER(int4_wide) {
    read_nibble_sets(blocks, 32, 16, slice);
    uint64_t first;
    const __m256i places = find_records(format, column, &first);
    const uint8_t *records = row + WIDE_RECORD_BYTES * first;
    const __m256 low = (__m256)load_16_and_16(records, records + 32);
    const __m256 high = (__m256)load_16_and_16(records + 16, records + 48);
    slice->factors[0] = _mm256_set1_epi16(1);
    slice->scales = _mm256_permutevar8x32_ps(_mm256_shuffle_ps(low, high, 0x88), places);
    slice->offsets[0] = _mm256_permutevar8x32_ps(_mm256_shuffle_ps(low, high, 0xDD), places);
}

GEMV_KERNEL(q4_0, centred_blocks, SLICE_GROUPS * sizeof(block_q4_0));
GEMV_KERNEL(iq4_nl, wide_blocks, SLICE_GROUPS * sizeof(block_iq4_nl));
GEMV_KERNEL(mxfp4, centred_pairs, SLICE_GROUPS * sizeof(block_mxfp4));
GEMV_KERNEL(q8_0, wide_blocks, SLICE_GROUPS * sizeof(block_q8_0));
GEMV_KERNEL(q4_k, k_nibbles, sizeof(block_q4_k));
GEMV_KERNEL(q5_k, centred_k_nibbles, sizeof(block_q5_k));
GEMV_KERNEL(iq4_xs, wide_pairs, sizeof(block_iq4_xs));
GEMV_KERNEL(q2_k, two_bits, sizeof(block_q2_k));
GEMV_KERNEL(q3_k, three_bits, sizeof(block_q3_k));
GEMV_KERNEL(q6_k, six_bits, sizeof(block_q6_k));
GEMV_KERNEL(int4, packed_pairs, PANEL_COLUMNS / 2);
GEMV_KERNEL(int4_wide, packed_pairs, PANEL_COLUMNS / 2);

#define SET_GEMV_KERNELS                                                                           \
    [TYPE_Q4_0] = &q4_0_gemv, [TYPE_IQ4_NL] = &iq4_nl_gemv, [TYPE_Q8_0] = &q8_0_gemv,              \
    [TYPE_Q4_K] = &q4_k_gemv, [TYPE_Q5_K] = &q5_k_gemv, [TYPE_IQ4_XS] = &iq4_xs_gemv,              \
    [TYPE_Q2_K] = &q2_k_gemv, [TYPE_Q3_K] = &q3_k_gemv, [TYPE_Q6_K] = &q6_k_gemv,                  \
    [TYPE_INT4] = &int4_gemv, [TYPE_INT4_WIDE] = &int4_wide_gemv, [TYPE_MXFP4] = &mxfp4_gemv

#endif
