/* Decoders from each stored type to the WeightGroups of gemm_int8.h, with a row in each lane.
 * quant/blocks.h describes the stored layouts. */
#ifndef SNUG_BACKEND_CPU_KERNELS_DECODERS_H
#define SNUG_BACKEND_CPU_KERNELS_DECODERS_H

#include "backend/cpu/kernels/gemm_int8.h"
#include "quant/grouped.h"

#include <stddef.h>

/* clang-format off */
#define FORM_4_BITS        ((InputForm){.offsets = true})
#define FORM_5_BITS        ((InputForm){.offsets = true, .zero = 16})
#define FORM_CENTRED_4     ((InputForm){.zero = 8})
#define FORM_CENTRED_5     ((InputForm){.zero = 16})
#define FORM_HALVES        ((InputForm){.halves = true, .offsets = true})
#define FORM_CENTRED_HALVES ((InputForm){.halves = true, .zero = 32})
#define FORM_WIDE          ((InputForm){.wide = true, .zero = WIDE_ZERO})
/* clang-format on */

QGEMM_FORM(FORM_4_BITS)
QGEMM_FORM(FORM_5_BITS)
QGEMM_FORM(FORM_CENTRED_4)
QGEMM_FORM(FORM_CENTRED_5)
QGEMM_FORM(FORM_HALVES)
QGEMM_FORM(FORM_CENTRED_HALVES)
QGEMM_FORM(FORM_WIDE)

#define EACH_BYTE(byte) ((uint32_t)(byte)*0x01010101U)

/* The byte offset in a row of `field` of block number `block`. */
#define FIELD_AT(type, block, field) ((block) * sizeof(type) + offsetof(type, field))

/* Loads `count` 32-bit words, a multiple of 4, from byte `at` of each row into that row's lane. */
INLINE void read_words(const RowSet *rows, uint64_t at, uint32_t count, vu *words) {
    UNROLLED for (uint64_t i = 0; i < count; i += 4) {
        vu_gather_4(rows->first + at + 4 * i, rows->stride, words + i);
    }
}

/* Returns the word at byte `at` of each row. The 16 bytes from `at` on must be readable. */
INLINE vu read_word(const RowSet *rows, uint64_t at) {
    vu words[4];
    read_words(rows, at, 4, words);
    return words[0];
}

/* Takes `count` bits of each byte from bit `from` on, and puts them at bit `to`. */
INLINE vu byte_bits(vu words, uint32_t from, uint32_t count, uint32_t to) {
    const vu moved = from >= to ? words >> (from - to) : words << (to - from);
    return moved & EACH_BYTE(((1U << count) - 1) << to);
}

/* Extracts `count` bits of each lane from bit `from` on, and converts them to float. */
INLINE vf word_bits(vu words, uint32_t from, uint32_t count) {
    return vf_from_ints((vi)(words >> from & ((1U << count) - 1)));
}

/* Reads a group from 16 bytes: codes 0 to 15 are the low nibbles, and 16 to 31 the high ones. */
INLINE void read_nibbles(const RowSet *rows, uint64_t at, WeightGroup *group) {
    vu words[4];
    read_words(rows, at, 4, words);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] = byte_bits(words[i % 4], i / 4 * 4, 4, 0);
    }
}

/* Replaces each 4-bit code by levels[code] + zero, for types with a non-linear code book. */
INLINE void map_levels(WeightGroup *group, const int8_t levels[16], uint8_t zero) {
    uint8_t __attribute__((vector_size(16))) table;
    memcpy(&table, levels, sizeof table);
    table += zero;
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] = vu_look_up(&table, group->codes[i]);
    }
}

/* ---- Blocks of 32 values ---- */

/* Adds the high bits of Q5 codes: bit i of a lane of `bits` is the fifth bit of code i. */
INLINE void add_fifth_bits(WeightGroup *group, vu bits) {
    static const uint8_t fifth[16] = {0, 16, 16, 0, 16, 0, 0, 0, 16};
    UNROLLED for (uint32_t half = 0; half < 2; half++) {
        const vu nibbles = byte_bits(bits, 4 * half, 4, 0);
        UNROLLED for (uint32_t byte = 0; byte < 4; byte++) {
            const vu apart = vu_repeat_byte(nibbles, byte) & 0x08040201;
            group->codes[2 * byte + half] |= vu_look_up(fifth, apart);
        }
    }
}

INLINE void decode_q4_0(const RowSet *rows, uint64_t block, GroupSink *sink) {
    WeightGroup group;
    group.scales[0] = vf_from_f16(read_word(rows, FIELD_AT(block_q4_0, block, scale)));
    read_nibbles(rows, FIELD_AT(block_q4_0, block, codes), &group);
    sink_emit(sink, &group);
}

INLINE void decode_q4_1(const RowSet *rows, uint64_t block, GroupSink *sink) {
    const vu factors = read_word(rows, FIELD_AT(block_q4_1, block, scale));
    WeightGroup group;
    group.scales[0] = vf_from_f16(factors);
    group.offsets[0] = vf_from_f16(factors >> 16);
    read_nibbles(rows, FIELD_AT(block_q4_1, block, codes), &group);
    sink_emit(sink, &group);
}

INLINE void decode_q5_0(const RowSet *rows, uint64_t block, GroupSink *sink) {
    vu head[4];
    read_words(rows, FIELD_AT(block_q5_0, block, scale), 4, head);
    WeightGroup group;
    group.scales[0] = vf_from_f16(head[0]);
    read_nibbles(rows, FIELD_AT(block_q5_0, block, codes), &group);
    add_fifth_bits(&group, head[0] >> 16 | head[1] << 16);
    sink_emit(sink, &group);
}

INLINE void decode_q5_1(const RowSet *rows, uint64_t block, GroupSink *sink) {
    vu head[4];
    read_words(rows, FIELD_AT(block_q5_1, block, scale), 4, head);
    WeightGroup group;
    group.scales[0] = vf_from_f16(head[0]);
    group.offsets[0] = vf_fma(group.scales[0], vf_splat(16), vf_from_f16(head[0] >> 16));
    read_nibbles(rows, FIELD_AT(block_q5_1, block, codes), &group);
    add_fifth_bits(&group, head[1]);
    sink_emit(sink, &group);
}

INLINE void decode_q8_0(const RowSet *rows, uint64_t block, GroupSink *sink) {
    WeightGroup group;
    group.scales[0] = vf_from_f16(read_word(rows, FIELD_AT(block_q8_0, block, scale)));
    read_words(rows, FIELD_AT(block_q8_0, block, codes), GROUP_WORDS, group.codes);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group.codes[i] ^= EACH_BYTE(WIDE_ZERO);
    }
    sink_emit(sink, &group);
}

INLINE void decode_iq4_nl(const RowSet *rows, uint64_t block, GroupSink *sink) {
    WeightGroup group;
    group.scales[0] = vf_from_f16(read_word(rows, FIELD_AT(block_iq4_nl, block, scale)));
    read_nibbles(rows, FIELD_AT(block_iq4_nl, block, codes), &group);
    map_levels(&group, iq4_levels, WIDE_ZERO);
    sink_emit(sink, &group);
}

/* Exponents 0 and 1 would give subnormal scales, which are flushed to 0. */
INLINE void decode_mxfp4(const RowSet *rows, uint64_t block, GroupSink *sink) {
    const vu exponent = read_word(rows, FIELD_AT(block_mxfp4, block, exponent)) & 0xFF;
    WeightGroup group;
    group.scales[0] = (vf)((exponent - 1) << 23 & (vu)((vi)exponent > 0));
    read_nibbles(rows, FIELD_AT(block_mxfp4, block, codes), &group);
    map_levels(&group, mxfp4_levels, 16);
    sink_emit(sink, &group);
}

QGEMM_KERNEL(q4_0, FORM_CENTRED_4, BLOCK_VALUES);
QGEMM_KERNEL(q4_1, FORM_4_BITS, BLOCK_VALUES);
QGEMM_KERNEL(q5_0, FORM_CENTRED_5, BLOCK_VALUES);
QGEMM_KERNEL(q5_1, FORM_5_BITS, BLOCK_VALUES);
QGEMM_KERNEL(q8_0, FORM_WIDE, BLOCK_VALUES);
QGEMM_KERNEL(iq4_nl, FORM_WIDE, BLOCK_VALUES);
QGEMM_KERNEL(mxfp4, FORM_CENTRED_5, BLOCK_VALUES);

/* ---- Blocks of 256 values: the K-quants and IQ4_XS ---- */

/* Returns the word that ends at byte `end` of each row, without reading past `end`. */
INLINE vu read_last_word(const RowSet *rows, uint64_t end) {
    vu words[4];
    read_words(rows, end - 16, 4, words);
    return words[3];
}

INLINE void decode_q2_k(const RowSet *rows, uint64_t block, GroupSink *sink) {
    const vu factors = read_last_word(rows, (block + 1) * sizeof(block_q2_k));
    const vf scale = vf_from_f16(factors);
    const vf min_scale = -vf_from_f16(factors >> 16);
    vu groups[4];
    vu words[GROUP_WORDS];
    read_words(rows, FIELD_AT(block_q2_k, block, groups), 4, groups);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 4 == 0) {
            read_words(rows, FIELD_AT(block_q2_k, block, codes) + 8UL * g, GROUP_WORDS, words);
        }
        WeightGroup group;
        UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
            group.codes[i] = byte_bits(words[i], g % 4 * 2, 2, 0);
        }
        UNROLLED for (uint32_t half = 0; half < 2; half++) {
            const uint32_t bit = g % 2 * 16 + half * 8;
            group.scales[half] = scale * word_bits(groups[g / 2], bit, 4);
            group.offsets[half] = min_scale * word_bits(groups[g / 2], bit + 4, 4);
        }
        sink_emit(sink, &group);
    }
}

/* Q3_K's codes are multiplied by 8 and its scale divided by 8, so its zero point is Q6_K's, 32. */
INLINE void decode_q3_k(const RowSet *rows, uint64_t block, GroupSink *sink) {
    const vf scale =
        vf_from_f16(read_last_word(rows, (block + 1) * sizeof(block_q3_k)) >> 16) * 0.125F;
    vu tail[4]; /* the last word of codes, then the groups' scales */
    vu high[GROUP_WORDS];
    vu words[GROUP_WORDS];
    read_words(rows, FIELD_AT(block_q3_k, block, groups) - 4, 4, tail);
    read_words(rows, FIELD_AT(block_q3_k, block, high), GROUP_WORDS, high);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 4 == 0) {
            read_words(rows, FIELD_AT(block_q3_k, block, codes) + 8UL * g, GROUP_WORDS, words);
        }
        WeightGroup group;
        UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
            group.codes[i] = byte_bits(words[i], g % 4 * 2, 2, 3) | byte_bits(high[i], g, 1, 5);
        }
        const vu scales =
            byte_bits(tail[1 + g / 2 % 2], g / 4 * 4, 4, 0) | byte_bits(tail[3], g / 2 * 2, 2, 4);
        UNROLLED for (uint32_t half = 0; half < 2; half++) {
            group.scales[half] = scale * (word_bits(scales, g % 2 * 16 + half * 8, 8) - 32.0F);
        }
        sink_emit(sink, &group);
    }
}

/* Decodes a block of Q4_K, or of Q5_K, which starts with the same fields. */
INLINE void decode_nibbles_k(const RowSet *rows, uint64_t at, bool five_bits, GroupSink *sink) {
    vu head[4];
    vu high[GROUP_WORDS];
    vu words[GROUP_WORDS];
    read_words(rows, at, 4, head);
    const vf scale = vf_from_f16(head[0]);
    const vf min_scale = -vf_from_f16(head[0] >> 16);
    const vu scales[2] = {byte_bits(head[1], 0, 6, 0),
                          byte_bits(head[3], 0, 4, 0) | byte_bits(head[1], 6, 2, 4)};
    const vu mins[2] = {byte_bits(head[2], 0, 6, 0),
                        byte_bits(head[3], 4, 4, 0) | byte_bits(head[2], 6, 2, 4)};
    if (five_bits) {
        read_words(rows, at + offsetof(block_q5_k, high), GROUP_WORDS, high);
    }
    at += five_bits ? offsetof(block_q5_k, codes) : offsetof(block_q4_k, codes);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 2 == 0) {
            read_words(rows, at + 16UL * g, GROUP_WORDS, words);
        }
        WeightGroup group;
        UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
            group.codes[i] = byte_bits(words[i], g % 2 * 4, 4, 0);
            if (five_bits) {
                group.codes[i] |= byte_bits(high[i], g, 1, 4);
            }
        }
        group.scales[0] = scale * word_bits(scales[g / 4], g % 4 * 8, 8);
        group.offsets[0] = min_scale * word_bits(mins[g / 4], g % 4 * 8, 8);
        if (five_bits) {
            group.offsets[0] = vf_fma(group.scales[0], vf_splat(16), group.offsets[0]);
        }
        sink_emit(sink, &group);
    }
}

INLINE void decode_q4_k(const RowSet *rows, uint64_t block, GroupSink *sink) {
    decode_nibbles_k(rows, block * sizeof(block_q4_k), false, sink);
}

INLINE void decode_q5_k(const RowSet *rows, uint64_t block, GroupSink *sink) {
    decode_nibbles_k(rows, block * sizeof(block_q5_k), true, sink);
}

INLINE void decode_q6_k(const RowSet *rows, uint64_t block, GroupSink *sink) {
    const vf scale = vf_from_f16(read_last_word(rows, (block + 1) * sizeof(block_q6_k)) >> 16);
    vu groups[4];
    vu high[GROUP_WORDS];
    vu low[2][GROUP_WORDS];
    read_words(rows, FIELD_AT(block_q6_k, block, groups), 4, groups);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 4 == 0) {
            read_words(rows, FIELD_AT(block_q6_k, block, high) + 8UL * g, GROUP_WORDS, high);
        }
        if (g % 4 < 2) {
            read_words(rows, FIELD_AT(block_q6_k, block, codes) + 64UL * (g / 4) + 32UL * (g % 2),
                       GROUP_WORDS, low[g % 2]);
        }
        WeightGroup group;
        UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
            group.codes[i] =
                byte_bits(low[g % 2][i], g % 4 / 2 * 4, 4, 0) | byte_bits(high[i], g % 4 * 2, 2, 4);
        }
        UNROLLED for (uint32_t half = 0; half < 2; half++) {
            const vi top_byte = (vi)(groups[g / 2] << (24 - g % 2 * 16 - half * 8));
            group.scales[half] = scale * vf_from_ints(top_byte >> 24);
        }
        sink_emit(sink, &group);
    }
}

INLINE void decode_iq4_xs(const RowSet *rows, uint64_t block, GroupSink *sink) {
    vu head[4];
    read_words(rows, FIELD_AT(block_iq4_xs, block, scale), 4, head);
    const vf scale = vf_from_f16(head[0]);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        const vu bits = (head[1] >> 4 * g & 0x0F) | (head[0] >> (12 + 2 * g) & 0x30);
        WeightGroup group;
        group.scales[0] = scale * vf_from_ints((vi)bits - 32);
        read_nibbles(rows, FIELD_AT(block_iq4_xs, block, codes) + 16UL * g, &group);
        map_levels(&group, iq4_levels, WIDE_ZERO);
        sink_emit(sink, &group);
    }
}

QGEMM_KERNEL(q2_k, FORM_HALVES, SUPER_BLOCK_VALUES);
QGEMM_KERNEL(q3_k, FORM_CENTRED_HALVES, SUPER_BLOCK_VALUES);
QGEMM_KERNEL(q4_k, FORM_4_BITS, SUPER_BLOCK_VALUES);
QGEMM_KERNEL(q5_k, FORM_5_BITS, SUPER_BLOCK_VALUES);
QGEMM_KERNEL(q6_k, FORM_CENTRED_HALVES, SUPER_BLOCK_VALUES);
QGEMM_KERNEL(iq4_xs, FORM_WIDE, SUPER_BLOCK_VALUES);

/* ---- GPTQ and AWQ rows (quant/grouped.h), decoded 64 columns at a time ----
 *
 * One mask and shift extracts every second 4-bit code of a word, or every fourth 2-bit code. The
 * codes stay in that order, and the activations are permuted to match. */

/* The decoders of TYPE_INT2, TYPE_INT3 and TYPE_INT4 replace each code by code − the group's zero
 * point + the form's `zero`. The result is never negative and needs no offset. TYPE_INT4_WIDE and
 * TYPE_INT8 do use offsets, which cost one more term per token. */
/* clang-format off */
#define FORM_INT2      ((InputForm){.zero = 3})
#define FORM_INT4      ((InputForm){.zero = 15})
#define FORM_INT4_WIDE ((InputForm){.offsets = true, .zero = 8})
#define FORM_INT8      ((InputForm){.wide = true, .offsets = true, .zero = WIDE_ZERO})
/* clang-format on */

INLINE void prepare_interleaved(InputForm form, uint32_t bits, const float *values,
                                uint32_t columns, InputGroup *slice) {
    const size_t per_byte = 8 / bits;
    float interleaved[PANEL_COLUMNS];
    for (size_t word = 0; word < columns; word += 4 * per_byte) {
        UNROLLED for (size_t i = 0; i < 4 * per_byte; i++) {
            interleaved[word + i] = values[word + i % 4 * per_byte + i / 4];
        }
    }
    quantise_slice(form, interleaved, columns, slice);
}

#define INTERLEAVED_FORM(name, bits)                                                               \
    static void name##_prepare(const float *values, uint32_t columns, void *slice) {               \
        prepare_interleaved(name, bits, values, columns, slice);                                   \
    }

INTERLEAVED_FORM(FORM_INT2, 2)
INTERLEAVED_FORM(FORM_INT4, 4)
INTERLEAVED_FORM(FORM_INT4_WIDE, 4)
QGEMM_FORM(FORM_INT8)

/* Each of these forms reuses another's `multiply`, which depends neither on the column order nor on
 * the exact value of a non-zero zero point. */
#define FORM_INT2_multiply FORM_CENTRED_5_multiply
#define FORM_INT4_multiply FORM_CENTRED_5_multiply
#define FORM_INT4_WIDE_multiply FORM_5_BITS_multiply

/* Spreads the four 3-bit codes at bit `bit` of a 96-bit block into the four bytes of each lane. */
INLINE vu spread_triples(const vu words[3], uint32_t bit) {
    vu triples = words[bit / 32] >> bit % 32;
    if (bit % 32 > 20) {
        triples |= words[bit / 32 + 1] << (32 - bit % 32);
    }
    triples = (triples & 0x3F) | (triples << 10 & 0x003F0000);
    return (triples | triples << 5) & EACH_BYTE(7);
}

/* Reads the codes of block `half` (0 or 1) of the pair of blocks that starts at byte `at`. */
INLINE void read_grouped_codes(const RowSet *rows, uint32_t bits, uint64_t at, uint64_t half,
                               WeightGroup *group) {
    vu words[GROUP_WORDS];
    /* A load takes 16 bytes, so a short second block is loaded from earlier, inside the pair. */
    const uint64_t skipped = bits < 4 ? half * (4 - bits) : 0;
    read_words(rows, at + 4 * (half * bits - skipped), bits < 4 ? 4 : bits, words);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        const uint32_t per_byte = 8 / bits;
        group->codes[i] =
            bits == 3 ? spread_triples(words + skipped, 12 * i)
                      : byte_bits(words[skipped + i / per_byte], i % per_byte * bits, bits, 0);
    }
}

INLINE void apply_record(InputForm form, vu record, WeightGroup *group) {
    group->scales[0] = (vf)(record & ~GROUP_ZERO_MASK);
    if (form.wide) {
        group->offsets[0] = group->scales[0] * (128.0F - word_bits(record, 0, 8));
    }
    const vu change = EACH_BYTE(form.zero) - vu_repeat_byte(record, 0);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] =
            form.wide ? group->codes[i] ^ EACH_BYTE(128 - WIDE_ZERO) : group->codes[i] + change;
    }
}

/* The scale's two lowest bits are cleared, since dot_finish allows only 22 significant bits. */
INLINE void apply_wide_record(InputForm form, vu scale, vu offset, WeightGroup *group) {
    group->scales[0] = (vf)(scale & ~3U);
    group->offsets[0] = vf_fma((vf)scale, vf_splat(form.zero), (vf)offset);
}

INLINE void decode_grouped(const RowSet *rows, uint32_t bits, uint64_t record_bytes, uint64_t pair,
                           GroupSink *sink) {
    const RowFormat *format = rows->format;
    const uint32_t column = (uint32_t)pair * GROUPED_PAIR_VALUES;
    const uint64_t codes = format->bytes - (uint64_t)(format->columns - column) / 8 * bits;
    const bool parts = column % format->group + BLOCK_VALUES == format->group;
    vu records[4];
    read_words(rows, column / format->group * record_bytes, 4, records);
    UNROLLED for (uint64_t half = 0; half < 2; half++) {
        const bool next = half == 1 && parts;
        WeightGroup group;
        read_grouped_codes(rows, bits, codes, half, &group);
        if (record_bytes == WIDE_RECORD_BYTES) {
            apply_wide_record(sink->form, next ? records[2] : records[0],
                              next ? records[3] : records[1], &group);
        } else {
            apply_record(sink->form, next ? records[1] : records[0], &group);
        }
        sink_emit(sink, &group);
    }
}

#define GROUPED_DECODER(name, bits, record_bytes)                                                  \
    INLINE void decode_##name(const RowSet *rows, uint64_t pair, GroupSink *sink) {                \
        decode_grouped(rows, bits, record_bytes, pair, sink);                                      \
    }

GROUPED_DECODER(int2, 2, 4)
GROUPED_DECODER(int3, 3, 4)
GROUPED_DECODER(int4, 4, 4)
GROUPED_DECODER(int8, 8, 4)
GROUPED_DECODER(int4_wide, 4, WIDE_RECORD_BYTES)

QGEMM_KERNEL(int2, FORM_INT2, GROUPED_PAIR_VALUES);
QGEMM_KERNEL(int3, FORM_CENTRED_4, GROUPED_PAIR_VALUES);
QGEMM_KERNEL(int4, FORM_INT4, GROUPED_PAIR_VALUES);
QGEMM_KERNEL(int8, FORM_INT8, GROUPED_PAIR_VALUES);
QGEMM_KERNEL(int4_wide, FORM_INT4_WIDE, GROUPED_PAIR_VALUES);

#endif
