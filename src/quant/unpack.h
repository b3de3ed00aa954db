/* What the unpackers in this folder share. Their inner loops have fixed lengths and
 * unaliased outputs, which is what compilers need to vectorise at -O2. */
#ifndef SNUG_QUANT_UNPACK_H
#define SNUG_QUANT_UNPACK_H

#include "quant/blocks.h"
#include "quant/types.h"

RowUnpacker unpack_iq1_s, unpack_iq1_m, unpack_iq2_xxs, unpack_iq2_xs, unpack_iq2_s;
RowUnpacker unpack_iq3_xxs, unpack_iq3_s;
RowUnpacker unpack_q1_0, unpack_tq1_0, unpack_tq2_0;

/* Defines unpack_<type> from decode_<type>, which turns one block_<type> into `values` floats. */
#define DEFINE_BLOCK_UNPACKER(linkage, type, values)                                               \
    linkage void unpack_##type(const RowFormat *format, const void *row, uint32_t first,           \
                               uint32_t count, float *out) {                                       \
        (void)format;                                                                              \
        const block_##type *blocks = (const block_##type *)row + first / (values);                 \
        for (size_t i = 0; i < count / (values); i++) {                                            \
            decode_##type(&blocks[i], out + i * (values));                                         \
        }                                                                                          \
    }

/* Writes 16 values of scale × code. */
static inline void expand_scaled(const int8_t *restrict codes, float scale, float *restrict out) {
    for (int i = 0; i < 16; i++) {
        out[i] = scale * (float)codes[i];
    }
}

#endif
