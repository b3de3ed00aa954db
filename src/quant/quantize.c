#include "quant/quantize.h"

#include "quant/quantize_k.h"

#include <math.h>

/* Larger values round to infinity. */
#define F16_LIMIT 65520.0F

typedef bool block_quantizer(const float *values, void *block);

/* Stores the scale and gives what to multiply values by. False if it does not fit. */
static bool store_scale(float scale, uint8_t field[2], float *inverse) {
    store_f16(field, scale);
    *inverse = isfinite(1 / scale) ? 1 / scale : 0;
    return isfinite(load_f16(field));
}

static bool quantize_q8_0(const float *restrict values, void *restrict block) {
    block_q8_0 *out = block;
    float inverse;
    if (!store_scale(largest_magnitude(values, BLOCK_VALUES) / 127, out->scale, &inverse)) {
        return false;
    }
    for (size_t i = 0; i < BLOCK_VALUES; i++) {
        /* Adding the float just below a half rounds halves, and only them, away from zero. */
        const float scaled = values[i] * inverse;
        out->codes[i] = (int8_t)(int32_t)(scaled + copysignf(0x1.fffffep-2F, scaled));
    }
    return true;
}

/* The first value of the largest magnitude gets code 0, and zero gets code `middle`. */
static bool encode_around(const float *restrict values, int32_t middle, uint8_t scale[2],
                          uint8_t *restrict codes) {
    const uint32_t largest = float_to_bits(largest_magnitude(values, BLOCK_VALUES));
    size_t extreme = 0;
    while ((float_to_bits(values[extreme]) & 0x7FFFFFFF) != largest) {
        extreme++;
    }
    float inverse;
    if (!store_scale(values[extreme] / (float)-middle, scale, &inverse)) {
        return false;
    }
    for (size_t i = 0; i < BLOCK_VALUES; i++) {
        const int32_t code = (int32_t)(values[i] * inverse + ((float)middle + 0.5F));
        codes[i] = (uint8_t)(code < 2 * middle ? code : 2 * middle - 1);
    }
    return true;
}

static void join_nibbles(const uint8_t *restrict codes, uint8_t *restrict packed) {
    for (size_t i = 0; i < 16; i++) {
        packed[i] = (uint8_t)((codes[i] & 15) | codes[i + 16] << 4);
    }
}

static bool quantize_q4_0(const float *values, void *block) {
    block_q4_0 *out = block;
    uint8_t codes[BLOCK_VALUES];
    if (!encode_around(values, 8, out->scale, codes)) {
        return false;
    }
    join_nibbles(codes, out->codes);
    return true;
}

static bool quantize_q5_0(const float *values, void *block) {
    block_q5_0 *out = block;
    uint8_t codes[BLOCK_VALUES];
    if (!encode_around(values, 16, out->scale, codes)) {
        return false;
    }
    join_nibbles(codes, out->codes);
    uint32_t high = 0;
    for (size_t i = 0; i < BLOCK_VALUES; i++) {
        high |= (uint32_t)(codes[i] >> 4) << i;
    }
    store_u32(out->high, high);
    return true;
}

static block_quantizer *const block_quantizers[TYPE_COUNT] = {
    [TYPE_Q8_0] = quantize_q8_0, [TYPE_Q4_0] = quantize_q4_0, [TYPE_Q5_0] = quantize_q5_0,
    [TYPE_Q4_K] = quantize_q4_k, [TYPE_Q5_K] = quantize_q5_k, [TYPE_Q6_K] = quantize_q6_k,
};

static inline void narrow_row(uint16_t (*narrow)(float), const float *restrict values, size_t count,
                              uint8_t *restrict out) {
    size_t done = 0;
    for (; done + 16 <= count; done += 16) {
        for (size_t i = 0; i < 16; i++) {
            store_u16(out + 2 * (done + i), narrow(values[done + i]));
        }
    }
    for (; done < count; done++) {
        store_u16(out + 2 * done, narrow(values[done]));
    }
}

static bool quantize_blocks(const RowFormat *format, const float *values, uint8_t *out) {
    const TypeTraits *traits = type_find(format->type);
    for (size_t at = 0; at < format->columns; at += traits->block_values) {
        if (!block_quantizers[format->type](values + at, out)) {
            return false;
        }
        out += traits->block_bytes;
    }
    return true;
}

bool row_quantize(const RowFormat *format, const float *values, void *row) {
    switch (format->type) {
    case TYPE_F32:
        memcpy(row, values, format->bytes);
        return true;
    case TYPE_F16:
        narrow_row(f16_from_float, values, format->columns, row);
        return true;
    case TYPE_BF16:
        narrow_row(bf16_from_float, values, format->columns, row);
        return true;
    default:
        return quantize_blocks(format, values, row);
    }
}

bool fits_f16(const float *values, uint32_t count) {
    unsigned outside = 0;
    for (uint32_t i = 0; i < count; i++) {
        outside |= !(fabsf(values[i]) < F16_LIMIT);
    }
    return !outside;
}
