/* The portable unpackers of the types whose values are −1, 0 or 1 times one scale. */
#include "quant/unpack.h"

static inline void expand_all(const int8_t *codes, size_t count, float scale, float *out) {
    for (size_t i = 0; i < count; i += 16) {
        expand_scaled(codes + i, scale, out + i);
    }
}

static inline void decode_q1_0(const block_q1_0 *block, float *out) {
    int8_t codes[Q1_0_BLOCK_VALUES];
    for (size_t byte = 0; byte < sizeof block->codes; byte++) {
        for (size_t bit = 0; bit < 8; bit++) {
            codes[8 * byte + bit] = (int8_t)((block->codes[byte] >> bit & 1) * 2 - 1);
        }
    }
    expand_all(codes, sizeof codes, load_f16(block->scale), out);
}

/* Writes the first digit of each of `count` bytes, then the second of each, and so on. */
static inline void split_digits(const uint8_t *restrict bytes, size_t count, size_t places,
                                int8_t *restrict codes) {
    for (size_t place = 0; place < places; place++) {
        for (size_t i = 0; i < count; i++) {
            codes[place * count + i] = (int8_t)(ternary_digit(bytes[i], place) - 1);
        }
    }
}

static inline void decode_tq1_0(const block_tq1_0 *block, float *out) {
    int8_t codes[SUPER_BLOCK_VALUES];
    split_digits(block->codes, 32, 5, codes);
    split_digits(block->codes + 32, 16, 5, codes + 160);
    split_digits(block->high, 4, 4, codes + 240);
    expand_all(codes, sizeof codes, load_f16(block->scale), out);
}

static inline void decode_tq2_0(const block_tq2_0 *block, float *out) {
    int8_t codes[SUPER_BLOCK_VALUES];
    for (size_t run = 0; run < 8; run++) {
        for (size_t i = 0; i < 32; i++) {
            codes[32 * run + i] = (int8_t)((block->codes[run / 4 * 32 + i] >> run % 4 * 2 & 3) - 1);
        }
    }
    expand_all(codes, sizeof codes, load_f16(block->scale), out);
}

DEFINE_BLOCK_UNPACKER(extern, q1_0, Q1_0_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(extern, tq1_0, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(extern, tq2_0, SUPER_BLOCK_VALUES)
