/* The blocks of GGUF's quantised types, each under the formula of its values. Fields are made of
 * bytes, so a block may lie at any address. `scale`, `min_scale` and `offset` are f16. */
#ifndef SNUG_QUANT_BLOCKS_H
#define SNUG_QUANT_BLOCKS_H

#include "quant/half.h"

#define BLOCK_VALUES 32
#define SUPER_BLOCK_VALUES 256
#define NVFP4_BLOCK_VALUES 64
#define Q1_0_BLOCK_VALUES 128

/* ---- 32 values. Byte i of 16 holds code i in its low nibble and code i + 16 in its high one; bit
 * i of `high` is the fifth bit of code i. ---- */

/* scale × (code − 8) */
typedef struct block_q4_0 {
    uint8_t scale[2], codes[16];
} block_q4_0;

/* scale × code + offset */
typedef struct block_q4_1 {
    uint8_t scale[2], offset[2], codes[16];
} block_q4_1;

/* scale × (code − 16) */
typedef struct block_q5_0 {
    uint8_t scale[2], high[4], codes[16];
} block_q5_0;

/* scale × code + offset */
typedef struct block_q5_1 {
    uint8_t scale[2], offset[2], high[4], codes[16];
} block_q5_1;

/* scale × code */
typedef struct block_q8_0 {
    uint8_t scale[2];
    int8_t codes[32];
} block_q8_0;

/* scale × iq4_levels[code] */
typedef block_q4_0 block_iq4_nl;

/* 2^(exponent − 128) × mxfp4_levels[code] */
typedef struct block_mxfp4 {
    uint8_t exponent, codes[16];
} block_mxfp4;

/* ---- 64 and 128 values. ---- */

/* nvfp4_scale(scales[g]) × mxfp4_levels[code], in 4 groups of 16. Code 16g + 8s + i is nibble s of
 * codes[8g + i]. */
typedef struct block_nvfp4 {
    uint8_t scales[4], codes[32];
} block_nvfp4;

/* scale × (2 × code − 1). Code 8j + i, of 128, is bit i of codes[j]. */
typedef struct block_q1_0 {
    uint8_t scale[2], codes[16];
} block_q1_0;

/* ---- 256 ternary values: scale × (code − 1). ---- */

/* Code 32s + i is ternary_digit s of codes[i], code 160 + 16s + i is digit s of codes[32 + i], and
 * code 240 + 4s + i is digit s of high[i]. */
typedef struct block_tq1_0 {
    uint8_t codes[48], high[4], scale[2];
} block_tq1_0;

/* Code 128h + 32s + i is bit pair s of codes[32h + i]. */
typedef struct block_tq2_0 {
    uint8_t codes[64], scale[2];
} block_tq2_0;

/* ---- 256 values, in groups of 16 or 32 whose scales are small multiples of the block's. ---- */

/* scale × (groups[g] & 15) × code − min_scale × (groups[g] >> 4), in groups of 16. Code
 * 128h + 32s + i is bit pair s of codes[32h + i]. */
typedef struct block_q2_k {
    uint8_t groups[16], codes[64], scale[2], min_scale[2];
} block_q2_k;

/* scale × q3_k_group_scale × (code − 4), in groups of 16. The low bits are as in Q2_K; the third
 * bit of code 32s + i is bit s of high[i]. */
typedef struct block_q3_k {
    uint8_t high[32], codes[64], groups[12], scale[2];
} block_q3_k;

/* scale × scales[g] × code − min_scale × mins[g], in groups of 32: see q4_k_groups. Code
 * 64h + 32s + i is nibble s of codes[32h + i]. */
typedef struct block_q4_k {
    uint8_t scale[2], min_scale[2], groups[12], codes[128];
} block_q4_k;

/* As Q4_K; the fifth bit of code 32s + i is bit s of high[i]. */
typedef struct block_q5_k {
    uint8_t scale[2], min_scale[2], groups[12], high[32], codes[128];
} block_q5_k;

/* scale × groups[g] × (code − 32), in groups of 16. Code 128h + 32s + i has nibble s / 2 of
 * codes[64h + 32(s % 2) + i] below bit pair s of high[32h + i]. */
typedef struct block_q6_k {
    uint8_t codes[128], high[64];
    int8_t groups[16];
    uint8_t scale[2];
} block_q6_k;

/* scale × iq4_xs_group_scale × iq4_levels[code], in groups of 32 ordered as Q4_0's. */
typedef struct block_iq4_xs {
    uint8_t scale[2], groups_high[2], groups_low[4], codes[128];
} block_iq4_xs;

/* ---- 256 values, as indices of points in the grids of quant/grids.h. ---- */

typedef struct block_iq1_s {
    uint8_t scale[2], points[32], groups[8][2];
} block_iq1_s;

typedef struct block_iq1_m {
    uint8_t points[32], high[16], groups[4][2];
} block_iq1_m;

typedef struct block_iq2_xxs {
    uint8_t scale[2];
    struct {
        uint8_t points[4], signs_and_scale[4];
    } groups[8];
} block_iq2_xxs;

typedef struct block_iq2_xs {
    uint8_t scale[2], points_and_signs[32][2], groups[8];
} block_iq2_xs;

typedef struct block_iq2_s {
    uint8_t scale[2], points[32], signs[32], high[8], groups[8];
} block_iq2_s;

typedef struct block_iq3_xxs {
    uint8_t scale[2], points[64], signs_and_scale[8][4];
} block_iq3_xxs;

typedef struct block_iq3_s {
    uint8_t scale[2], points[64], high[8], signs[32], groups[4];
} block_iq3_s;

extern const int8_t iq4_levels[16];
extern const int8_t mxfp4_levels[16];

static inline float mxfp4_scale(uint8_t exponent) {
    return float_from_bits(exponent < 2 ? 0x200000U << exponent : (exponent - 1U) << 23);
}

/* Half of an E4M3 magnitude, since mxfp4_levels are doubled. As in ggml, the sign bit is ignored,
 * 0x7F is zero and 0xFF is a number, so that every scale is finite. */
static inline float nvfp4_scale(uint8_t code) {
    return code == 0x7F ? 0.0F : f16_to_float((uint16_t)((code & 0x7FU) << 7)) * 128.0F;
}

/* A byte of TQ1_0 is a fraction of 256, and its codes are that fraction's first digits in base 3.
 */
static inline int ternary_digit(uint8_t byte, size_t place) {
    static const uint8_t powers[5] = {1, 3, 9, 27, 81};
    return (uint8_t)(byte * powers[place]) * 3 >> 8;
}

static inline int q3_k_group_scale(const block_q3_k *block, unsigned group) {
    const int low = block->groups[group % 8] >> (group / 8 * 4) & 15;
    const int high = block->groups[8 + group % 4] >> (group / 4 * 2) & 3;
    return (low | high << 4) - 32;
}

static inline int iq4_xs_group_scale(const block_iq4_xs *block, unsigned group) {
    const int low = block->groups_low[group / 2] >> (group % 2 * 4) & 15;
    const int high = load_u16(block->groups_high) >> (2 * group) & 3;
    return (low | high << 4) - 32;
}

/* The inverse of q4_k_groups. */
static inline void q4_k_pack_groups(const int8_t scales[8], const int8_t mins[8],
                                    uint8_t groups[12]) {
    const uint32_t last_scales = load_u32(scales + 4), last_mins = load_u32(mins + 4);
    store_u32(groups, load_u32(scales) | (last_scales & 0x30303030) << 2);
    store_u32(groups + 4, load_u32(mins) | (last_mins & 0x30303030) << 2);
    store_u32(groups + 8, (last_scales & 0x0F0F0F0F) | (last_mins & 0x0F0F0F0F) << 4);
}

/* Unpacks the 6-bit scales and minimums of the eight groups of a Q4_K or Q5_K block. */
static inline void q4_k_groups(const uint8_t groups[12], uint8_t scales[8], uint8_t mins[8]) {
    const uint32_t first_scales = load_u32(groups);
    const uint32_t first_mins = load_u32(groups + 4);
    const uint32_t last_nibbles = load_u32(groups + 8);
    store_u32(scales, first_scales & 0x3F3F3F3F);
    store_u32(scales + 4, (last_nibbles & 0x0F0F0F0F) | (first_scales >> 2 & 0x30303030));
    store_u32(mins, first_mins & 0x3F3F3F3F);
    store_u32(mins + 4, (last_nibbles >> 4 & 0x0F0F0F0F) | (first_mins >> 2 & 0x30303030));
}

#endif
