#include "backend/device/weights.h"

#include "backend/device/facts.h"
#include "base/size.h"
#include "format/packed/packed.h"
#include "quant/blocks.h"
#include "quant/grouped.h"

#include <math.h>
#include <stddef.h>

bool recode_is_symmetric(const Checkpoint *checkpoint) {
    const Value *overrides = value_get(checkpoint->packing, "dynamic");
    return value_is_true(value_get(checkpoint->packing, "sym")) &&
           (overrides == NULL || overrides->count == 0);
}

static uint64_t bit(WeightType type) {
    return UINT64_C(1) << type;
}

static uint64_t types_for_codes(const Weight *weight, bool symmetric) {
    const GroupedLayout layout = grouped_layout_of(&weight->format);
    /* Only 8-bit codes may be widened to F16. Narrower ones would grow too much. */
    const uint64_t widened = layout.bits == 8 ? bit(TYPE_F16) : 0;
    if (weight->format.group % BLOCK_VALUES != 0 || weight->format.columns % BLOCK_VALUES != 0) {
        return widened;
    }
    if (layout.record_bytes == WIDE_RECORD_BYTES) {
        return layout.bits <= 4 ? bit(TYPE_Q4_1) : widened;
    }
    const bool centered = symmetric || weight->parts[PART_ZEROS] == NULL;
    const uint32_t needed = layout.bits + (centered ? 0 : 1);
    return (needed <= 4 ? bit(TYPE_Q4_0) : 0) | (needed <= 5 ? bit(TYPE_Q5_0) : 0) |
           (needed <= 8 ? bit(TYPE_Q8_0) : 0) | widened;
}

WeightType recode_choose(const Weight *weight, bool symmetric, uint64_t types) {
    static const WeightType narrowest_first[] = {TYPE_Q4_0, TYPE_Q4_1, TYPE_Q5_0,
                                                 TYPE_Q8_0, TYPE_F16,  TYPE_F32};
    const WeightType own = weight->format.type;
    if (own < TYPE_GGUF_LIMIT && own != TYPE_F64) {
        return bit_is_set(types, own) ? own : RECODE_NO_TYPE;
    }
    const bool has_integer_codes = own >= TYPE_INT2 && own <= TYPE_INT8_WIDE;
    types &= has_integer_codes ? types_for_codes(weight, symmetric)
                               : bit(own == TYPE_F64 ? TYPE_F32 : TYPE_F16);
    for (size_t i = 0; i < COUNT_OF(narrowest_first); i++) {
        if (bit_is_set(types, narrowest_first[i])) {
            return narrowest_first[i];
        }
    }
    return RECODE_NO_TYPE;
}

static bool to_floats(const RowFormat *from, const uint8_t *row, WeightType to, uint8_t *out) {
    bool in_range = true;
    for (uint32_t first = 0; first < from->columns; first += SUPER_BLOCK_VALUES) {
        float values[SUPER_BLOCK_VALUES];
        const uint32_t count = (uint32_t)size_min(SUPER_BLOCK_VALUES, from->columns - first);
        type_find(from->type)->unpack(from, row, first, count, values);
        for (size_t i = 0; to == TYPE_F16 && i < count; i++) {
            store_f16(out + 2 * (first + i), values[i]);
            in_range &= !(fabsf(values[i]) > F16_LARGEST);
        }
        if (to == TYPE_F32) {
            memcpy(out + (size_t)first * sizeof *values, values, count * sizeof *values);
        }
    }
    return in_range;
}

/* Unpacks a block of codes, and adds `shift` to each. Returns the bitwise OR of the results. */
static uint32_t read_codes(const uint8_t *packed, uint32_t bits, int32_t shift,
                           uint32_t codes[BLOCK_VALUES]) {
    for (size_t i = 0; bits == 4 && i < BLOCK_VALUES / 2; i++) {
        codes[2 * i] = packed[i] & 15;
        codes[2 * i + 1] = packed[i] >> 4;
    }
    for (size_t i = 0; bits != 4 && i < BLOCK_VALUES; i++) {
        codes[i] = bit_field_at(packed, i, bits);
    }
    uint32_t seen = 0;
    for (size_t i = 0; i < BLOCK_VALUES; i++) {
        codes[i] += (uint32_t)shift;
        seen |= codes[i];
    }
    return seen;
}

/* Writes a block's codes, which follow its scale and any offset. `codes` are unsigned. */
static void write_codes(const uint32_t codes[BLOCK_VALUES], WeightType to, uint8_t *out) {
    if (to == TYPE_Q8_0) {
        for (size_t i = 0; i < BLOCK_VALUES; i++) {
            out[i] = (uint8_t)(codes[i] ^ 128);
        }
        return;
    }
    if (to == TYPE_Q5_0) {
        uint32_t high = 0;
        for (uint32_t i = 0; i < BLOCK_VALUES; i++) {
            high |= (codes[i] >> 4 & 1) << i;
        }
        store_u32(out, high);
        out += sizeof high;
    }
    for (size_t i = 0; i < BLOCK_VALUES / 2; i++) {
        out[i] = (uint8_t)((codes[i] & 15) | codes[i + BLOCK_VALUES / 2] << 4);
    }
}

static bool to_blocks(const RowFormat *from, const uint8_t *row, WeightType to, uint8_t *out) {
    const GroupedLayout layout = grouped_layout_of(from);
    const uint32_t block_bytes = type_find(to)->block_bytes;
    const int32_t levels = to == TYPE_Q8_0 ? 256 : to == TYPE_Q5_0 ? 32 : 16;
    bool in_range = true;
    for (size_t column = 0; column < from->columns; column += BLOCK_VALUES, out += block_bytes) {
        const uint8_t *record = row + column / from->group * layout.record_bytes;
        const GroupScale line = group_read(record, layout.record_bytes);
        const bool keeps_offset = to == TYPE_Q4_1;
        const int32_t shift = keeps_offset ? 0 : levels / 2 - record[0];
        uint32_t codes[BLOCK_VALUES];
        const uint32_t seen = read_codes(row + layout.codes_offset + column / 8 * layout.bits,
                                         layout.bits, shift, codes);
        in_range &= seen < (uint32_t)levels && !(fabsf(line.scale) > F16_LARGEST);
        store_f16(out, line.scale);
        if (keeps_offset) {
            store_f16(out + 2, line.offset);
            in_range &= !(fabsf(line.offset) > F16_LARGEST);
        }
        write_codes(codes, to, out + (keeps_offset ? 4 : 2));
    }
    return in_range;
}

bool recode_row(const RowFormat *from, const uint8_t *row, WeightType to, uint8_t *out) {
    return to == TYPE_F16 || to == TYPE_F32 ? to_floats(from, row, to, out)
                                            : to_blocks(from, row, to, out);
}

/* ---- Range checks ---- */

#define F16_EXPONENT 0x7C00
#define BF16_EXPONENT 0x7F80
#define MXFP4_EXPONENT 0x00FF
/* The limit on a weight row's L2 norm, which is the standard deviation of the row's product with a
 * normalised input. Products of four deviations do occur, and must stay within f16. */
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

/* An IQ1_M block's scale is spread over four fields, so the block is unpacked to test it. */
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
    case TYPE_TQ1_0:
        return scales_are_finite(type, blocks, bytes, offsetof(block_tq1_0, scale), 1);
    case TYPE_TQ2_0:
        return scales_are_finite(type, blocks, bytes, offsetof(block_tq2_0, scale), 1);
    case TYPE_NVFP4: /* every byte is a finite scale */
        return true;
    case TYPE_Q4_1:
    case TYPE_Q5_1:
    case TYPE_Q4_K:
    case TYPE_Q5_K:
        return scales_are_finite(type, blocks, bytes, 0, 2);
    default: /* the other types of block start with their only scale */
        return type_find(type)->block_values == 1 || scales_are_finite(type, blocks, bytes, 0, 1);
    }
}

bool weight_check_gain(const RowFormat *format, const void *row) {
    return !(row_l2_norm(format, row) > LONGEST_ROW);
}
