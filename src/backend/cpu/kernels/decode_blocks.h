/* Decoders of the types with blocks of 32 to 128 values. quant/blocks.h has their layouts. */
#ifndef SNUG_BACKEND_CPU_KERNELS_DECODE_BLOCKS_H
#define SNUG_BACKEND_CPU_KERNELS_DECODE_BLOCKS_H

#include "backend/cpu/kernels/forms.h"

#include <stddef.h>

/* Decodes group `part` of the block that starts at byte `at` of `words`. */
typedef void GroupDecoder(const vu *words, uint32_t at, uint32_t part, WeightGroup *group);

INLINE void decode_blocks(RowCursor from, const GroupSink *sink, uint32_t values, uint32_t bytes,
                          GroupDecoder *decode) {
    const uint32_t groups = values / BLOCK_VALUES;
    vu words[MAX_STORED_SLICE / 4];
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % groups == 0) {
            if (g >= sink->groups) {
                break;
            }
            read_next_block(from, bytes, g / groups, SLICE_GROUPS / groups, words);
        }
        WeightGroup group;
        decode(words, g / groups * bytes, g % groups, &group);
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

#define GROUP_DECODER(name, values)                                                                \
    INLINE void group_of_##name(const vu *words, uint32_t at, uint32_t part, WeightGroup *group);  \
    INLINE void decode_##name(RowCursor from, const GroupSink *sink) {                             \
        decode_blocks(from, sink, values, sizeof(block_##name), group_of_##name);                  \
    }                                                                                              \
    INLINE void group_of_##name(const vu *words, uint32_t at,                                      \
                                __attribute__((unused)) uint32_t part, WeightGroup *group)

INLINE vf f16_at(const vu *words, uint32_t at) {
    return vf_from_f16(bytes_at(words, at, 2));
}

/* Takes a group from 16 bytes: codes 0 to 15 are the low nibbles, and 16 to 31 the high ones. */
INLINE void take_nibbles(const vu *words, uint32_t at, WeightGroup *group) {
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] = byte_bits(bytes_at(words, at + i % 4 * 4, 4), i / 4 * 4, 4, 0);
    }
}

INLINE void map_group(WeightGroup *group, const int8_t levels[16], uint8_t zero) {
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] = map_levels(group->codes[i], levels, zero);
    }
}

/* Adds the high bits of Q5 codes: bit i of a lane of `bits` is the fifth bit of code i. */
INLINE void add_fifth_bits(WeightGroup *group, vu bits) {
    static const uint8_t fifth[16] = {0, 16, 16, 0, 16, 0, 0, 0, 16};
    UNROLLED for (uint32_t half = 0; half < 2; half++) {
        const vu nibbles = byte_bits(bits, 4 * half, 4, 0);
        UNROLLED for (uint32_t byte = 0; byte < 4; byte++) {
            const vu apart = vu_pick_bytes(nibbles, EACH_BYTE(byte)) & 0x08040201;
            group->codes[2 * byte + half] |= vu_look_up(fifth, apart);
        }
    }
}

GROUP_DECODER(q4_0, BLOCK_VALUES) {
    group->scales[0] = f16_at(words, at);
    take_nibbles(words, at + offsetof(block_q4_0, codes), group);
}

/* Q4_1 has Q5_1's form, so its codes are raised by 8 and its offset covers the other 8. */
GROUP_DECODER(q4_1, BLOCK_VALUES) {
    group->scales[0] = f16_at(words, at);
    group->offset = vf_fma(group->scales[0], vf_splat(8), f16_at(words, at + 2));
    take_nibbles(words, at + offsetof(block_q4_1, codes), group);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] += EACH_BYTE(8);
    }
}

GROUP_DECODER(q5_0, BLOCK_VALUES) {
    group->scales[0] = f16_at(words, at);
    take_nibbles(words, at + offsetof(block_q5_0, codes), group);
    add_fifth_bits(group, bytes_at(words, at + offsetof(block_q5_0, high), 4));
}

GROUP_DECODER(q5_1, BLOCK_VALUES) {
    group->scales[0] = f16_at(words, at);
    group->offset = vf_fma(group->scales[0], vf_splat(16), f16_at(words, at + 2));
    take_nibbles(words, at + offsetof(block_q5_1, codes), group);
    add_fifth_bits(group, bytes_at(words, at + offsetof(block_q5_1, high), 4));
}

GROUP_DECODER(q8_0, BLOCK_VALUES) {
    group->scales[0] = f16_at(words, at);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] =
            bytes_at(words, at + offsetof(block_q8_0, codes) + 4 * i, 4) ^ EACH_BYTE(WIDE_ZERO);
    }
}

GROUP_DECODER(iq4_nl, BLOCK_VALUES) {
    group_of_q4_0(words, at, 0, group);
    map_group(group, iq4_levels, WIDE_ZERO);
}

/* Exponents 0 and 1 would give subnormal scales, which are flushed to 0. */
GROUP_DECODER(mxfp4, BLOCK_VALUES) {
    const vu exponent = bytes_at(words, at, 1) & 0xFF;
    group->scales[0] = (vf)((exponent - 1) << 23 & (vu)((vi)exponent > 0));
    take_nibbles(words, at + offsetof(block_mxfp4, codes), group);
    map_group(group, mxfp4_levels, FORM_CENTRED.zero);
}

/* An unsigned E4M3 scale is an f16 that is shifted right by 7 bits, and 256 times too small. */
GROUP_DECODER(nvfp4, 64) {
    UNROLLED for (uint32_t half = 0; half < 2; half++) {
        const vu scale = bytes_at(words, at + 2 * part + half, 1) & 0xFF;
        group->scales[half] = vf_from_f16((scale & 0x7F & (vu)(scale != 0x7F)) << 7) * 128.0F;
    }
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        const uint32_t word = 4 * part + i / 4 * 2 + i % 2;
        group->codes[i] = byte_bits(
            bytes_at(words, at + offsetof(block_nvfp4, codes) + 4 * word, 4), i % 4 / 2 * 4, 4, 0);
    }
    map_group(group, mxfp4_levels, FORM_HALVES.zero);
}

GROUP_DECODER(q1_0, 128) {
    group->scales[0] = f16_at(words, at);
    const vu bits = bytes_at(words, at + offsetof(block_q1_0, codes) + 4 * part, 4);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        group->codes[i] = byte_bits(bits, i, 1, 1);
    }
}

BLOCK_KERNEL(q4_0, FORM_Q4_0, BLOCK_VALUES);
BLOCK_KERNEL(q4_1, FORM_OFFSETS, BLOCK_VALUES);
BLOCK_KERNEL(q5_0, FORM_CENTRED, BLOCK_VALUES);
BLOCK_KERNEL(q5_1, FORM_OFFSETS, BLOCK_VALUES);
BLOCK_KERNEL(q8_0, FORM_WIDE, BLOCK_VALUES);
BLOCK_KERNEL(iq4_nl, FORM_WIDE, BLOCK_VALUES);
BLOCK_KERNEL(mxfp4, FORM_CENTRED, BLOCK_VALUES);
BLOCK_KERNEL(nvfp4, FORM_HALVES, 64);
BLOCK_KERNEL(q1_0, FORM_BITS, 128);

#endif
