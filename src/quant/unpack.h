/* The unpackers behind the table of types, and what they share. Their inner loops have fixed
 * lengths and unaliased outputs, which is what compilers need to vectorise at -O2. */
#ifndef SNUG_QUANT_UNPACK_H
#define SNUG_QUANT_UNPACK_H

#include "quant/blocks.h"
#include "quant/types.h"

RowUnpacker unpack_f32, unpack_f16, unpack_bf16, unpack_f64, unpack_f8_e4m3, unpack_f8_e5m2;
RowUnpacker unpack_q4_0, unpack_q4_1, unpack_q5_0, unpack_q5_1, unpack_q8_0;
RowUnpacker unpack_iq4_nl, unpack_iq4_xs, unpack_mxfp4;
RowUnpacker unpack_q2_k, unpack_q3_k, unpack_q4_k, unpack_q5_k, unpack_q6_k;
RowUnpacker unpack_iq1_s, unpack_iq1_m, unpack_iq2_xxs, unpack_iq2_xs, unpack_iq2_s;
RowUnpacker unpack_iq3_xxs, unpack_iq3_s;
RowUnpacker unpack_grouped, unpack_f8_scaled;

/* Defines unpack_<type> from decode_<type>, which turns one block_<type> into `values` floats. */
#define DEFINE_BLOCK_UNPACKER(type, values)                                                        \
    void unpack_##type(const RowFormat *format, const void *row, uint32_t first, uint32_t count,   \
                       float *out) {                                                               \
        (void)format;                                                                              \
        const block_##type *blocks = (const block_##type *)row + first / (values);                 \
        for (size_t i = 0; i < count / (values); i++) {                                            \
            decode_##type(&blocks[i], out + i * (values));                                         \
        }                                                                                          \
    }

/* 16 values of scale × code. */
static inline void expand_scaled(const int8_t *restrict codes, float scale, float *restrict out) {
    for (int i = 0; i < 16; i++) {
        out[i] = scale * (float)codes[i];
    }
}

/* 16 values of scale × code + offset. */
static inline void expand_offset(const int8_t *restrict codes, float scale, float offset,
                                 float *restrict out) {
    for (int i = 0; i < 16; i++) {
        out[i] = scale * (float)codes[i] + offset;
    }
}

#endif
