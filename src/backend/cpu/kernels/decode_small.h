/* Decoders of the types with blocks of 32 values. quant/blocks.h describes their layouts. */
#ifndef SNUG_BACKEND_CPU_KERNELS_DECODE_SMALL_H
#define SNUG_BACKEND_CPU_KERNELS_DECODE_SMALL_H

#include "backend/cpu/kernels/forms.h"

/* Bit i of each word is the fifth bit of code i. */
INLINE void add_fifth_bits(CodedGroup *group, vu bits) {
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
    CodedGroup group;
    group.scales[0] = vf_from_f16(read_word(rows, FIELD_AT(block_q4_0, block, scale)));
    read_nibbles(rows, FIELD_AT(block_q4_0, block, codes), &group);
    sink_emit(sink, &group);
}

INLINE void decode_q4_1(const RowSet *rows, uint64_t block, GroupSink *sink) {
    const vu factors = read_word(rows, FIELD_AT(block_q4_1, block, scale));
    CodedGroup group;
    group.scales[0] = vf_from_f16(factors);
    group.offsets[0] = vf_from_f16(factors >> 16);
    read_nibbles(rows, FIELD_AT(block_q4_1, block, codes), &group);
    sink_emit(sink, &group);
}

INLINE void decode_q5_0(const RowSet *rows, uint64_t block, GroupSink *sink) {
    vu head[4];
    read_words(rows, FIELD_AT(block_q5_0, block, scale), 4, head);
    CodedGroup group;
    group.scales[0] = vf_from_f16(head[0]);
    read_nibbles(rows, FIELD_AT(block_q5_0, block, codes), &group);
    add_fifth_bits(&group, head[0] >> 16 | head[1] << 16);
    sink_emit(sink, &group);
}

INLINE void decode_q5_1(const RowSet *rows, uint64_t block, GroupSink *sink) {
    vu head[4];
    read_words(rows, FIELD_AT(block_q5_1, block, scale), 4, head);
    CodedGroup group;
    group.scales[0] = vf_from_f16(head[0]);
    group.offsets[0] = vf_fma(group.scales[0], vf_splat(16), vf_from_f16(head[0] >> 16));
    read_nibbles(rows, FIELD_AT(block_q5_1, block, codes), &group);
    add_fifth_bits(&group, head[1]);
    sink_emit(sink, &group);
}

INLINE void decode_q8_0(const RowSet *rows, uint64_t block, GroupSink *sink) {
    CodedGroup group;
    group.scales[0] = vf_from_f16(read_word(rows, FIELD_AT(block_q8_0, block, scale)));
    read_words(rows, FIELD_AT(block_q8_0, block, codes), GROUP_WORDS, group.codes);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group.codes[i] ^= EACH_BYTE(WIDE_ZERO);
    }
    sink_emit(sink, &group);
}

INLINE void decode_iq4_nl(const RowSet *rows, uint64_t block, GroupSink *sink) {
    CodedGroup group;
    group.scales[0] = vf_from_f16(read_word(rows, FIELD_AT(block_iq4_nl, block, scale)));
    read_nibbles(rows, FIELD_AT(block_iq4_nl, block, codes), &group);
    map_levels(&group, iq4_levels, WIDE_ZERO);
    sink_emit(sink, &group);
}

/* The two scales that would be subnormal become 0. */
INLINE void decode_mxfp4(const RowSet *rows, uint64_t block, GroupSink *sink) {
    const vu exponent = read_word(rows, FIELD_AT(block_mxfp4, block, exponent)) & 0xFF;
    CodedGroup group;
    group.scales[0] = (vf)((exponent - 1) << 23 & (vu)((vi)exponent > 0));
    read_nibbles(rows, FIELD_AT(block_mxfp4, block, codes), &group);
    map_levels(&group, mxfp4_levels, 16);
    sink_emit(sink, &group);
}

CODED_KERNEL(q4_0, FORM_CENTRED_4, BLOCK_VALUES);
CODED_KERNEL(q4_1, FORM_4_BITS, BLOCK_VALUES);
CODED_KERNEL(q5_0, FORM_CENTRED_5, BLOCK_VALUES);
CODED_KERNEL(q5_1, FORM_5_BITS, BLOCK_VALUES);
CODED_KERNEL(q8_0, FORM_WIDE, BLOCK_VALUES);
CODED_KERNEL(iq4_nl, FORM_WIDE, BLOCK_VALUES);
CODED_KERNEL(mxfp4, FORM_CENTRED_5, BLOCK_VALUES);

#endif
