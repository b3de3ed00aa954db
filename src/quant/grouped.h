/* The row types that GPTQ, AWQ and scaled FP8 checkpoints are repacked into. A row is one scale
 * record for each `group` columns, then its codes. The last group may be short.
 *
 * INTn       value = scale × (code − zero). A record is an f32 scale whose lowest byte is replaced
 *            by the zero point, which loses nothing of a scale that was f16 or bf16.
 * INTn_WIDE  value = scale × code + offset. A record is the scale and the offset, as f32.
 * F8_SCALED  value = scale × code. A record is an f32, and a code is an E4M3 number.
 *
 * Integer codes are unsigned, n bits each, lowest bit first, and padded with zeros to a multiple of
 * 32 codes. That is the quantisers' own order, so repacking mostly moves whole words. */
#ifndef SNUG_QUANT_GROUPED_H
#define SNUG_QUANT_GROUPED_H

#include "quant/half.h"
#include "quant/types.h"

#define GROUP_ZERO_MASK 0xFFU
#define WIDE_RECORD_BYTES 8
/* The SIMD kernels decode two blocks at once, so they need rows of whole pairs of blocks. */
#define GROUPED_PAIR_VALUES 64

typedef struct GroupedLayout {
    uint32_t bits; /* the width of one code */
    uint32_t groups;
    uint32_t record_bytes;
    uint64_t codes_offset;
} GroupedLayout;

static inline GroupedLayout grouped_layout_of(const RowFormat *format) {
    const TypeTraits *traits = type_find(format->type);
    const uint32_t groups = (format->columns - 1) / format->group + 1;
    return (GroupedLayout){.bits = 8 * traits->block_bytes / traits->block_values,
                           .groups = groups,
                           .record_bytes = traits->group_bytes,
                           .codes_offset = (uint64_t)groups * traits->group_bytes};
}

/* value = scale × code + offset */
typedef struct GroupScale {
    float scale, offset;
} GroupScale;

/* Reads the scale record of an INTn or INTn_WIDE group. */
static inline GroupScale group_read(const uint8_t *record, uint32_t record_bytes) {
    if (record_bytes == WIDE_RECORD_BYTES) {
        return (GroupScale){load_f32(record), load_f32(record + 4)};
    }
    const uint32_t both = load_u32(record);
    const float scale = float_from_bits(both & ~GROUP_ZERO_MASK);
    return (GroupScale){scale, -scale * (float)(both & GROUP_ZERO_MASK)};
}

/* Field `index` of a stream of `bits`-wide fields, lowest bit first. `bits` is at most 8. */
static inline uint32_t bit_field_at(const uint8_t *stream, uint64_t index, uint32_t bits) {
    const uint8_t *first = stream + index * bits / 8;
    const uint32_t shift = (uint32_t)(index * bits % 8);
    const uint32_t both = shift + bits > 8 ? load_u16(first) : *first;
    return both >> shift & ((1U << bits) - 1);
}

#endif
