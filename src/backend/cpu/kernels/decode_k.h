/* Decoders of the types with blocks of 256 values. quant/blocks.h describes their layouts. */
#ifndef SNUG_BACKEND_CPU_KERNELS_DECODE_K_H
#define SNUG_BACKEND_CPU_KERNELS_DECODE_K_H

#include "backend/cpu/kernels/forms.h"

/* The word that ends at byte `end`, read without passing it. */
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
        CodedGroup group;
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

/* Its codes are moved up by 3 bits, to share the form of Q6_K. */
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
        CodedGroup group;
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

/* Q4_K, or Q5_K, which starts with the same fields. */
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
        CodedGroup group;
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
        CodedGroup group;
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
        CodedGroup group;
        group.scales[0] = scale * vf_from_ints((vi)bits - 32);
        read_nibbles(rows, FIELD_AT(block_iq4_xs, block, codes) + 16UL * g, &group);
        map_levels(&group, iq4_levels, WIDE_ZERO);
        sink_emit(sink, &group);
    }
}

CODED_KERNEL(q2_k, FORM_HALVES, SUPER_BLOCK_VALUES);
CODED_KERNEL(q3_k, FORM_CENTRED_HALVES, SUPER_BLOCK_VALUES);
CODED_KERNEL(q4_k, FORM_4_BITS, SUPER_BLOCK_VALUES);
CODED_KERNEL(q5_k, FORM_5_BITS, SUPER_BLOCK_VALUES);
CODED_KERNEL(q6_k, FORM_CENTRED_HALVES, SUPER_BLOCK_VALUES);
CODED_KERNEL(iq4_xs, FORM_WIDE, SUPER_BLOCK_VALUES);

#endif
