/* Decoders of the K-quants, IQ4_XS and the ternary types. quant/blocks.h has their layouts. */
#ifndef SNUG_BACKEND_CPU_KERNELS_DECODE_K_H
#define SNUG_BACKEND_CPU_KERNELS_DECODE_K_H

#include "backend/cpu/kernels/forms.h"

#include <stddef.h>

/* Widens bytes 2 × `pair` and the next of each lane to two int16. */
INLINE vu byte_pair(vu words, uint32_t pair) {
    return vu_pick_bytes(words, 0x01010000 + EACH_BYTE(2 * pair)) & 0x00FF00FF;
}

/* Where the form allows, a code is multiplied by its 4-bit scale, which still fits in a byte. */
INLINE void decode_q2_k(RowCursor from, const GroupSink *sink) {
    const bool folds = sink->form.part == PANEL_COLUMNS;
    const vu factors = read_last_word(from, sizeof(block_q2_k));
    const vf scale = vf_from_f16(factors);
    vu groups[4];
    vu words[GROUP_WORDS];
    read_words(from, offsetof(block_q2_k, groups), 4, groups);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 4 == 0) {
            read_words(from, offsetof(block_q2_k, codes) + 8UL * g, GROUP_WORDS, words);
        }
        WeightGroup group;
        UNROLLED for (uint32_t half = 0; half < 2; half++) {
            const uint32_t byte = g % 2 * 2 + half;
            const vs factor = (vs)(vu_pick_bytes(groups[g / 2], EACH_BYTE(byte)) & 0x000F000F);
            group.scales[half] = folds ? scale : scale * word_bits(groups[g / 2], 8 * byte, 4);
            UNROLLED for (uint32_t i = 4 * half; i < 4 * half + 4; i++) {
                const vu codes = byte_bits(words[i], g % 4 * 2, 2, 0);
                group.codes[i] = folds ? (vu)((vs)codes * factor) : codes;
            }
        }
        sink_emit(sink, g, &group);
    }
    WeightMins mins = {.scale = -vf_from_f16(factors >> 16)};
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        mins.words[g] = byte_pair(byte_bits(groups[g / 2], 4, 4, 0), g % 2);
    }
    sink_finish(sink, &mins);
}

/* Turns four words of Q3_K's codes into −(code − 4) × (scale − 32), which just fits in a byte. Byte
 * `byte` of `scales` is theirs. The product is taken of magnitudes, so that no carry leaves a byte.
 */
INLINE void fold_q3_k(vu scales, uint32_t byte, vu codes[4]) {
    const vb positive = (vb)((vb)scales > 32);
    const vb magnitudes = ((32 - (vb)scales) ^ positive) - positive;
    const vb biases = 128 - (vb)((vu)magnitudes << 2) + (magnitudes & positive);
    const vs factor = (vs)(vu_pick_bytes((vu)magnitudes, EACH_BYTE(byte)) & 0x00FF00FF);
    const vu flip = vu_pick_bytes((vu)positive & EACH_BYTE(7), EACH_BYTE(byte));
    const vu bias = vu_pick_bytes((vu)biases, EACH_BYTE(byte));
    UNROLLED for (uint32_t i = 0; i < 4; i++) {
        codes[i] = ((vu)((vs)(codes[i] ^ flip) * factor) + bias) ^ EACH_BYTE(128 - WIDE_ZERO);
    }
}

/* Unless they are folded, Q3_K's codes are multiplied by 8, so that its zero point is Q6_K's, 32.
 */
INLINE void decode_q3_k(RowCursor from, const GroupSink *sink) {
    vu tail[4]; /* two bytes of codes, the groups' scales, and the block's */
    vu high[GROUP_WORDS];
    vu words[GROUP_WORDS];
    read_words(from, sizeof(block_q3_k) - 16, 4, tail);
    read_words(from, offsetof(block_q3_k, high), GROUP_WORDS, high);
    const bool folds = sink->form.part == PANEL_COLUMNS;
    const uint32_t shift = folds ? 0 : 3;
    const vf scale = vf_from_f16(tail[3] >> 16) * (folds ? -1 : 0.125F);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 4 == 0) {
            read_words(from, offsetof(block_q3_k, codes) + 8UL * g, GROUP_WORDS, words);
        }
        WeightGroup group;
        UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
            group.codes[i] =
                byte_bits(words[i], g % 4 * 2, 2, shift) | byte_bits(high[i], g, 1, shift + 2);
        }
        const vu scales = byte_bits(bytes_at(tail, 2 + g / 2 % 2 * 4, 4), g / 4 * 4, 4, 0) |
                          byte_bits(bytes_at(tail, 10, 4), g / 2 * 2, 2, 4);
        UNROLLED for (uint32_t half = 0; half < 2; half++) {
            const uint32_t byte = g % 2 * 2 + half;
            group.scales[half] = folds ? scale : scale * (word_bits(scales, 8 * byte, 8) - 32.0F);
            if (folds) {
                fold_q3_k(scales, byte, group.codes + 4UL * half);
            }
        }
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

/* Decodes a block of Q4_K, or of Q5_K, which starts with the same fields. */
INLINE void decode_nibbles_k(RowCursor from, bool five_bits, const GroupSink *sink) {
    vu head[4];
    vu high[GROUP_WORDS];
    vu words[GROUP_WORDS];
    read_words(from, 0, 4, head);
    const vf scale = vf_from_f16(head[0]);
    const vu scales[2] = {byte_bits(head[1], 0, 6, 0),
                          byte_bits(head[3], 0, 4, 0) | byte_bits(head[1], 6, 2, 4)};
    const vu bytes[2] = {byte_bits(head[2], 0, 6, 0),
                         byte_bits(head[3], 4, 4, 0) | byte_bits(head[2], 6, 2, 4)};
    if (five_bits) {
        read_words(from, offsetof(block_q5_k, high), GROUP_WORDS, high);
    }
    const uint64_t at = five_bits ? offsetof(block_q5_k, codes) : offsetof(block_q4_k, codes);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 2 == 0) {
            read_words(from, at + 16UL * g, GROUP_WORDS, words);
        }
        WeightGroup group;
        UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
            group.codes[i] = byte_bits(words[i], g % 2 * 4, 4, 0);
            if (five_bits) {
                group.codes[i] |= byte_bits(high[i], g, 1, 4);
            }
        }
        group.scales[0] = group.scales[1] = scale * word_bits(scales[g / 4], g % 4 * 8, 8);
        sink_emit(sink, g, &group);
    }
    WeightMins mins = {.scale = -vf_from_f16(head[0] >> 16)};
    UNROLLED for (uint32_t i = 0; i < SLICE_GROUPS / 2; i++) {
        mins.words[i] = byte_pair(bytes[i / 2], i % 2);
    }
    sink_finish(sink, &mins);
}

INLINE void decode_q4_k(RowCursor from, const GroupSink *sink) {
    decode_nibbles_k(from, false, sink);
}

INLINE void decode_q5_k(RowCursor from, const GroupSink *sink) {
    decode_nibbles_k(from, true, sink);
}

INLINE void decode_q6_k(RowCursor from, const GroupSink *given) {
    /* This long block is read from its end first, so it is prefetched one block earlier. */
    GroupSink earlier = *given;
    earlier.at += sizeof(block_q6_k);
    const GroupSink *sink = &earlier;
    const vf scale = vf_from_f16(read_last_word(from, sizeof(block_q6_k)) >> 16);
    vu groups[4];
    vu high[GROUP_WORDS];
    vu low[2][GROUP_WORDS];
    read_words(from, offsetof(block_q6_k, groups), 4, groups);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 4 == 0) {
            read_words(from, offsetof(block_q6_k, high) + 8UL * g, GROUP_WORDS, high);
        }
        if (g % 4 < 2) {
            read_words(from, 64UL * (g / 4) + 32UL * (g % 2), GROUP_WORDS, low[g % 2]);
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
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

INLINE void decode_iq4_xs(RowCursor from, const GroupSink *sink) {
    vu head[4];
    vu words[GROUP_WORDS];
    read_words(from, 0, 4, head);
    const vf scale = vf_from_f16(head[0]);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 2 == 0) {
            read_words(from, offsetof(block_iq4_xs, codes) + 16UL * g, GROUP_WORDS, words);
        }
        const vu bits = (head[1] >> 4 * g & 0x0F) | (head[0] >> (12 + 2 * g) & 0x30);
        WeightGroup group;
        group.scales[0] = scale * vf_from_ints((vi)bits - 32);
        UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
            const vu codes = byte_bits(words[g % 2 * 4 + i % 4], i / 4 * 4, 4, 0);
            group.codes[i] = map_levels(codes, iq4_levels, WIDE_ZERO);
        }
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

INLINE void decode_tq2_0(RowCursor from, const GroupSink *sink) {
    WeightGroup group;
    group.scales[0] = vf_from_f16(read_last_word(from, sizeof(block_tq2_0)) >> 16);
    vu words[GROUP_WORDS];
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 4 == 0) {
            read_words(from, 8UL * g, GROUP_WORDS, words);
        }
        UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
            group.codes[i] = byte_bits(words[i], g % 4 * 2, 2, 0);
        }
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

/* Each byte is a fraction in base 3. Tripling it carries out its next digit, and leaves the rest.
 */
INLINE vu next_trits(vu *fractions) {
    const vu even = (vu)((vs)(*fractions & 0x00FF00FF) * 3);
    const vu odd = (vu)(((vs)*fractions >> 8) * 3);
    *fractions = (vu)((vb)*fractions + (vb)*fractions + (vb)*fractions);
    return (vu)((vs)even >> 8) | (odd & 0xFF00FF00);
}

/* The codes are five digits of 32 bytes, five of 16 bytes, and four of the 4 high bytes. */
INLINE void decode_tq1_0(RowCursor from, const GroupSink *sink) {
    vu words[13];
    vu tail[4];
    read_words(from, 0, 12, words);
    read_words(from, sizeof(block_tq1_0) - 16, 4, tail);
    words[12] = bytes_at(tail, 10, 4);
    WeightGroup group;
    group.scales[0] = vf_from_f16(tail[3] >> 16);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
            group.codes[i] = next_trits(&words[g < 5 ? i : g < 7 || i < 4 ? 8 + i % 4 : 12]);
        }
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

BLOCK_KERNEL(q2_k, FORM_Q2_K, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(q4_k, FORM_K_MINS, SUPER_BLOCK_VALUES);
#ifdef HAS_BYTE_DOT
BLOCK_KERNEL(q3_k, FORM_K_BYTES, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(q5_k, FORM_K_MINS, SUPER_BLOCK_VALUES);
#else
BLOCK_KERNEL(q3_k, FORM_K_HALVES, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(q5_k, FORM_K_HALF_MINS, SUPER_BLOCK_VALUES);
#endif
BLOCK_KERNEL(q6_k, FORM_K_HALVES, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(iq4_xs, FORM_K_WIDE, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(tq1_0, FORM_TERNARY, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(tq2_0, FORM_TERNARY, SUPER_BLOCK_VALUES);

#endif
