#include "quant/unpack.h"

static inline float read_bf16(const uint8_t *bytes) {
    return bf16_to_float(load_u16(bytes));
}

static inline float read_f64(const uint8_t *bytes) {
    double number;
    memcpy(&number, bytes, sizeof number);
    return (float)number;
}

static inline float read_f8_e4m3(const uint8_t *bytes) {
    return f8_e4m3_to_float(*bytes);
}

static inline float read_f8_e5m2(const uint8_t *bytes) {
    return f8_e5m2_to_float(*bytes);
}

#define DEFINE_FLOAT_UNPACKER(type, width, read)                                                   \
    static inline void widen_##type(const uint8_t *restrict in, float *restrict out) {             \
        for (size_t i = 0; i < 16; i++) {                                                          \
            out[i] = read(in + i * (width));                                                       \
        }                                                                                          \
    }                                                                                              \
    void unpack_##type(const RowFormat *format, const void *row, uint32_t first, uint32_t count,   \
                       float *out) {                                                               \
        (void)format;                                                                              \
        const uint8_t *in = (const uint8_t *)row + (size_t)first * (width);                        \
        size_t i = 0;                                                                              \
        for (; i + 16 <= count; i += 16) {                                                         \
            widen_##type(in + i * (width), out + i);                                               \
        }                                                                                          \
        for (; i < count; i++) {                                                                   \
            out[i] = read(in + i * (width));                                                       \
        }                                                                                          \
    }

DEFINE_FLOAT_UNPACKER(f32, 4, load_f32)
DEFINE_FLOAT_UNPACKER(f16, 2, load_f16)
DEFINE_FLOAT_UNPACKER(bf16, 2, read_bf16)
DEFINE_FLOAT_UNPACKER(f64, 8, read_f64)
DEFINE_FLOAT_UNPACKER(f8_e4m3, 1, read_f8_e4m3)
DEFINE_FLOAT_UNPACKER(f8_e5m2, 1, read_f8_e5m2)
