/* Narrow floating-point formats, and little-endian fields at any alignment. The conversions have no
 * branches, so loops over them vectorise. Narrowing rounds to nearest, ties to even. */
#ifndef SNUG_QUANT_HALF_H
#define SNUG_QUANT_HALF_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define F16_LARGEST 65504.0F
#define F16_SMALLEST_NORMAL 0x1p-14F
#define F16_SMALLEST 0x1p-24F

static inline uint16_t load_u16(const void *bytes) {
    uint16_t field;
    memcpy(&field, bytes, sizeof field);
    return field;
}

static inline uint32_t load_u32(const void *bytes) {
    uint32_t field;
    memcpy(&field, bytes, sizeof field);
    return field;
}

static inline float load_f32(const void *bytes) {
    float field;
    memcpy(&field, bytes, sizeof field);
    return field;
}

static inline void store_u16(void *bytes, uint16_t field) {
    memcpy(bytes, &field, sizeof field);
}

static inline void store_u32(void *bytes, uint32_t field) {
    memcpy(bytes, &field, sizeof field);
}

static inline float float_from_bits(uint32_t bits) {
    return load_f32(&bits);
}

static inline uint32_t float_to_bits(float number) {
    return load_u32(&number);
}

static inline uint32_t bits_select(bool condition, uint32_t if_true, uint32_t if_false) {
    const uint32_t mask = 0U - (uint32_t)condition;
    return (if_true & mask) | (if_false & ~mask);
}

static inline float f16_to_float(uint16_t half) {
    const int32_t magnitude = half & 0x7FFF;
    const uint32_t rebias = bits_select(magnitude >= 0x7C00, 224U << 23, 112U << 23);
    const uint32_t normal = ((uint32_t)magnitude << 13) + rebias;
    const uint32_t subnormal = float_to_bits((float)magnitude * 0x1p-24F);
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    return float_from_bits(sign | bits_select(magnitude < 0x400, subnormal, normal));
}

static inline uint16_t f16_from_float(float number) {
    const uint32_t bits = float_to_bits(number);
    const uint32_t magnitude = bits & 0x7FFFFFFF;
    const uint32_t normal = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    /* One ulp of 0.5F equals the smallest subnormal f16, so the addition does the rounding. */
    const uint32_t subnormal = float_to_bits(float_from_bits(magnitude) + 0.5F) - 0x3F000000;
    uint32_t half = bits_select((int32_t)magnitude < 113 << 23, subnormal, normal);
    half = bits_select((int32_t)magnitude >= 143 << 23, 0x7C00, half);
    half = bits_select((int32_t)magnitude > 0x7F800000, 0x7E00, half);
    return (uint16_t)((bits >> 16 & 0x8000) | half);
}

static inline float bf16_to_float(uint16_t half) {
    return float_from_bits((uint32_t)half << 16);
}

static inline uint16_t bf16_from_float(float number) {
    const uint32_t bits = float_to_bits(number);
    const bool is_nan = (int32_t)(bits & 0x7FFFFFFF) > 0x7F800000;
    return (uint16_t)(bits_select(is_nan, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* Converts E4M3 in its "fn" variant, which has no infinities and one NaN of each sign. */
static inline float f8_e4m3_to_float(uint8_t code) {
    const uint32_t magnitude = code & 0x7FU;
    const uint32_t half = bits_select(magnitude == 0x7F, 0x7E00, magnitude << 7);
    return f16_to_float((uint16_t)((code & 0x80U) << 8 | half)) * 256.0F;
}

static inline float f8_e5m2_to_float(uint8_t code) {
    return f16_to_float((uint16_t)(code << 8));
}

static inline float load_f16(const void *bytes) {
    return f16_to_float(load_u16(bytes));
}

static inline void store_f16(void *bytes, float number) {
    store_u16(bytes, f16_from_float(number));
}

#endif
