#include "backend/device/weight_check.h"

#include "quant/blocks.h"

#include <math.h>
#include <stddef.h>

#define F16_EXPONENT 0x7C00
#define BF16_EXPONENT 0x7F80
#define MXFP4_EXPONENT 0x00FF
/* A product's deviation is the row's length, and a pass has products of four deviations. */
#define LONGEST_ROW (F16_LARGEST / 4)

/* A number is not finite if every bit of its exponent is set. */
static inline bool exponents_are_finite(const uint8_t *blocks, uint64_t bytes, uint64_t first,
                                        uint64_t stride, uint16_t exponent) {
    int is_broken = 0;
    for (uint64_t offset = first; offset < bytes; offset += stride) {
        is_broken |= (load_u16(blocks + offset) & exponent) == exponent;
    }
    return !is_broken;
}

static bool scales_are_finite(WeightType type, const uint8_t *blocks, uint64_t bytes,
                              uint64_t first, uint32_t count) {
    bool is_finite = true;
    for (uint64_t i = 0; i < count; i++) {
        is_finite &= exponents_are_finite(blocks, bytes, first + 2 * i,
                                          type_find(type)->block_bytes, F16_EXPONENT);
    }
    return is_finite;
}

/* Its scale is spread over four fields, and reaches every value. */
static bool iq1_m_is_finite(const uint8_t *blocks, uint64_t bytes) {
    const RowFormat format = {.type = TYPE_IQ1_M, .columns = SUPER_BLOCK_VALUES};
    float values[SUPER_BLOCK_VALUES] = {0};
    for (uint64_t offset = 0; offset < bytes && isfinite(*values); offset += sizeof(block_iq1_m)) {
        row_unpack(&format, blocks + offset, values);
    }
    return isfinite(*values);
}

bool weight_check_finite(WeightType type, const uint8_t *blocks, uint64_t bytes) {
    switch (type) {
    case TYPE_F32:
        return exponents_are_finite(blocks, bytes, 2, 4, BF16_EXPONENT);
    case TYPE_BF16:
        return exponents_are_finite(blocks, bytes, 0, 2, BF16_EXPONENT);
    case TYPE_F16:
        return exponents_are_finite(blocks, bytes, 0, 2, F16_EXPONENT);
    case TYPE_MXFP4:
        return exponents_are_finite(blocks, bytes, 0, sizeof(block_mxfp4), MXFP4_EXPONENT);
    case TYPE_IQ1_M:
        return iq1_m_is_finite(blocks, bytes);
    case TYPE_Q2_K:
        return scales_are_finite(type, blocks, bytes, offsetof(block_q2_k, scale), 2);
    case TYPE_Q3_K:
        return scales_are_finite(type, blocks, bytes, offsetof(block_q3_k, scale), 1);
    case TYPE_Q6_K:
        return scales_are_finite(type, blocks, bytes, offsetof(block_q6_k, scale), 1);
    case TYPE_Q4_1:
    case TYPE_Q5_1:
    case TYPE_Q4_K:
    case TYPE_Q5_K:
        return scales_are_finite(type, blocks, bytes, 0, 2);
    default: /* the other blocks start with their one scale */
        return type_find(type)->block_values == 1 || scales_are_finite(type, blocks, bytes, 0, 1);
    }
}

bool weight_check_gain(const RowFormat *format, const void *row) {
    return !(row_length(format, row) > LONGEST_ROW);
}
