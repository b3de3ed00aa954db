/* The types whose codes come in runs of 32. */
#include "quant/unpack.h"

const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};
const int8_t mxfp4_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

static inline void split_nibbles(const uint8_t *restrict packed, int zero, int8_t *restrict codes) {
    for (int i = 0; i < 16; i++) {
        codes[i] = (int8_t)((packed[i] & 15) - zero);
        codes[i + 16] = (int8_t)((packed[i] >> 4) - zero);
    }
}

static inline void add_fifth_bits(const uint8_t high[4], int8_t *restrict codes) {
    static const uint16_t bit[16] = {0x1,   0x2,   0x4,   0x8,   0x10,   0x20,   0x40,   0x80,
                                     0x100, 0x200, 0x400, 0x800, 0x1000, 0x2000, 0x4000, 0x8000};
    const uint16_t first = load_u16(high);
    const uint16_t second = load_u16(high + 2);
    for (int i = 0; i < 16; i++) {
        codes[i] = (int8_t)(codes[i] + ((first & bit[i]) ? 16 : 0));
        codes[i + 16] = (int8_t)(codes[i + 16] + ((second & bit[i]) ? 16 : 0));
    }
}

static inline void expand_scaled_block(const int8_t *codes, float scale, float *out) {
    expand_scaled(codes, scale, out);
    expand_scaled(codes + 16, scale, out + 16);
}

static inline void expand_offset_block(const int8_t *codes, float scale, float offset, float *out) {
    expand_offset(codes, scale, offset, out);
    expand_offset(codes + 16, scale, offset, out + 16);
}

static inline void expand_levels(const uint8_t packed[16], const int8_t levels[16], float scale,
                                 float *restrict out) {
    float scaled[16];
    expand_scaled(levels, scale, scaled);
    for (int i = 0; i < 16; i++) {
        out[i] = scaled[packed[i] & 15];
        out[i + 16] = scaled[packed[i] >> 4];
    }
}

static inline void decode_q4_0(const block_q4_0 *block, float *out) {
    int8_t codes[BLOCK_VALUES];
    split_nibbles(block->codes, 8, codes);
    expand_scaled_block(codes, load_f16(block->scale), out);
}

static inline void decode_q4_1(const block_q4_1 *block, float *out) {
    int8_t codes[BLOCK_VALUES];
    split_nibbles(block->codes, 0, codes);
    expand_offset_block(codes, load_f16(block->scale), load_f16(block->offset), out);
}

static inline void decode_q5_0(const block_q5_0 *block, float *out) {
    int8_t codes[BLOCK_VALUES];
    split_nibbles(block->codes, 16, codes);
    add_fifth_bits(block->high, codes);
    expand_scaled_block(codes, load_f16(block->scale), out);
}

static inline void decode_q5_1(const block_q5_1 *block, float *out) {
    int8_t codes[BLOCK_VALUES];
    split_nibbles(block->codes, 0, codes);
    add_fifth_bits(block->high, codes);
    expand_offset_block(codes, load_f16(block->scale), load_f16(block->offset), out);
}

static inline void decode_q8_0(const block_q8_0 *block, float *out) {
    expand_scaled_block(block->codes, load_f16(block->scale), out);
}

static inline void decode_iq4_nl(const block_iq4_nl *block, float *out) {
    expand_levels(block->codes, iq4_levels, load_f16(block->scale), out);
}

static inline void decode_mxfp4(const block_mxfp4 *block, float *out) {
    expand_levels(block->codes, mxfp4_levels, mxfp4_scale(block->exponent), out);
}

static inline void decode_iq4_xs(const block_iq4_xs *block, float *out) {
    const float scale = load_f16(block->scale);
    for (size_t group = 0; group < 8; group++) {
        expand_levels(block->codes + 16 * group, iq4_levels,
                      scale * (float)iq4_xs_group_scale(block, (unsigned)group), out + 32 * group);
    }
}

DEFINE_BLOCK_UNPACKER(q4_0, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(q4_1, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(q5_0, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(q5_1, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(q8_0, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(iq4_nl, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(mxfp4, BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(iq4_xs, SUPER_BLOCK_VALUES)
