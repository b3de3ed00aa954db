/* A plane of the KV cache as integer codes, laid out for products of pairs.
 *
 * A plane is read as a matrix of pairs. Keys are [head_size / 2][slots], and values are
 * [slots / 2][head_size]. Each run of 32 channels of a key, or of 32 slots of values, makes 16
 * rows: its item i shares a pair with item i + 16, so no lane ever moves. Each slot has one "step",
 * which is what a code of 1 is worth. The matrix is stored in "strips" of up to 64 columns, in the
 * order in which it is read.
 *
 * Q8_0 and Q4_0 pack 2 or 4 rows into one, after their f16 scales as [blocks][slots]. F16 has no
 * room for scales, so a slot's step is an 8-bit float in the lowest bits of its first 8 codes. */
#ifndef SNUG_BACKEND_CPU_KERNELS_CACHE_CODES_H
#define SNUG_BACKEND_CPU_KERNELS_CACHE_CODES_H

#include "backend/cpu/kernels/pairs.h"

#define RUN_VALUES 32
#define RUN_ROWS 16
#define RUN_VECTORS (RUN_VALUES / LANES)
#define PAGE_ROWS (CACHE_PAGE_TOKENS / 2)
#define STRIP_COLUMNS 64

/* Limits that keep a dot product within int32, by Cauchy-Schwarz and with room for rounding. The
 * codes of a query or key are at most KEY_LENGTH long. A page's 64 weights are WEIGHT_LENGTH long,
 * so they add up to at most 8 times that, and they multiply codes up to LARGEST_VALUE. */
#define KEY_LENGTH 46000.0F
#define WEIGHT_LENGTH 23000.0F
#define LARGEST_VALUE 11600.0F
#define LARGEST_CODE 32760.0F

/* A step is a float with 6 bits of exponent and 2 of fraction. The last of them stands for NaN. */
#define STEP_BITS 8
#define STEP_SHIFT 21
#define STEP_NAN 255U
#define SMALLEST_STEP 0x1p-36F

INLINE uint32_t code_bits(WeightType type) {
    return type == TYPE_F16 ? 16 : type == TYPE_Q8_0 ? 8 : 4;
}

INLINE uint64_t scales_bytes(WeightType type, uint64_t size) {
    return type == TYPE_F16 ? 0 : size / RUN_VALUES * CACHE_PAGE_TOKENS * 2;
}

INLINE uint64_t coded_plane_bytes(WeightType type, uint64_t size) {
    return scales_bytes(type, size) + size * CACHE_PAGE_TOKENS * code_bits(type) / 8;
}

/* Where the strip of values that starts at `column` lies in its matrix, and how wide it is. */
INLINE uint64_t strip_offset(uint32_t bits, uint64_t column) {
    return column * CACHE_PAGE_TOKENS * bits / 8;
}

INLINE uint64_t strip_width(uint64_t size, uint64_t column) {
    return size_min(size - column, STRIP_COLUMNS);
}

/* ---- Writing ---- */

/* The step at which no code exceeds `largest`, nor their length KEY_LENGTH if `is_key`. */
INLINE float fitting_step(const float *values, uint32_t size, float largest, bool is_key) {
    vf maximum = vf_splat(0);
    vf squares = vf_splat(0);
    for (uint32_t i = 0; i < size; i += LANES) {
        const vf some = vf_load(values + i);
        maximum = vf_max(vf_abs(some), maximum);
        squares = vf_fma(some, some, squares);
    }
    const float by_largest = vf_reduce_max(maximum) * (1 / largest) + SMALLEST_STEP;
    const float by_length = is_key ? sqrtf(vf_reduce_add(squares)) * (1 / KEY_LENGTH) : 0;
    return by_largest > by_length ? by_largest : by_length; /* NaN if a key has one */
}

/* Rounds a step up to one of 8 bits. */
INLINE uint32_t step_encode(float step) {
    const uint32_t above = float_to_bits(step) - float_to_bits(SMALLEST_STEP);
    return (uint32_t)size_min(size_div_up(above, 1U << STEP_SHIFT), STEP_NAN);
}

INLINE vf step_decode(vu steps) {
    const vf decoded = (vf)((steps << STEP_SHIFT) + float_to_bits(SMALLEST_STEP));
    return vf_select(steps == STEP_NAN, vf_splat(NAN), decoded);
}

/* Rounds a run to 16 bits. Each code of the first run that carries a bit of the step goes to the
 * nearest integer of that parity. */
INLINE void run_round(const float *values, uint32_t step, bool is_first, vu codes[RUN_VECTORS]) {
    const vf inverse = 1.0F / step_decode(vu_splat(step));
    UNROLLED for (uint64_t v = 0; v < RUN_VECTORS; v++) {
        const vf some = vf_load(values + v * LANES);
        codes[v] = pairs_round(some, inverse);
        if (is_first && v * LANES < STEP_BITS) {
            const vi channels = vf_round(vf_lane_numbers()) + (int32_t)(v * LANES);
            const vi parity = (vi)(vu_splat(step) >> (vu)channels & 1);
            const vi half = vf_round(vf_fma(some, inverse, -vf_from_ints(parity)) * 0.5F);
            codes[v] =
                (vu)vf_select(channels < STEP_BITS, (vf)(2 * (vu)half + (vu)parity), (vf)codes[v]);
        }
    }
}

/* Quantises a run as a block of Q8_0 or Q4_0: the value of largest magnitude gets 127 or −8. */
INLINE void run_quantise(WeightType type, const float *values, uint8_t *scale,
                         vu codes[RUN_VECTORS]) {
    vf maximum = vf_splat(0);
    vf lowest = vf_splat(0);
    for (uint32_t i = 0; i < RUN_VALUES; i += LANES) {
        const vf some = vf_load(values + i);
        maximum = vf_max(some, maximum);
        lowest = vf_min(some, lowest);
    }
    const float above = vf_reduce_max(maximum);
    const float below = vf_reduce_max(-lowest);
    float step = (above >= below ? above : -below) / (type == TYPE_Q8_0 ? 127 : -8);
    /* A subnormal f16 scale is coarse, so it is rounded up before the codes are computed. */
    if (fabsf(step) < F16_SMALLEST_NORMAL) {
        step = copysignf(ceilf(fabsf(step) / F16_SMALLEST) * F16_SMALLEST, step);
    }
    const float inverse = step != 0 ? 1 / step : 0;
    store_f16(scale, isnan(values[0]) ? NAN : step);
    UNROLLED for (uint64_t v = 0; v < RUN_VECTORS; v++) {
        const vf scaled = vf_load(values + v * LANES) * inverse;
        codes[v] = (vu)vf_round(vf_min(scaled, vf_splat(type == TYPE_Q8_0 ? 127 : 7)));
    }
}

/* Writes a run of a key down its slot's column. Row r goes to field r / rows of row r % rows. */
INLINE void run_put_key(uint32_t bits, const vu codes[RUN_VECTORS], uint8_t *column) {
    const uint32_t rows = bits;
    uint32_t pairs[RUN_ROWS];
    UNROLLED for (uint64_t v = 0; v < RUN_VECTORS / 2; v++) {
        const vu joined = vu_join_halves(codes[v], codes[v + RUN_VECTORS / 2]);
        vf_store(pairs + v * LANES, (vf)(joined & ((1U << bits) - 1) * 0x10001));
    }
    UNROLLED for (uint64_t row = 0; row < rows; row++) {
        uint32_t packed = 0;
        UNROLLED for (uint32_t field = 0; field < 16 / bits; field++) {
            packed |= pairs[field * rows + row] << field * bits;
        }
        store_u32(column + row * CACHE_PAGE_TOKENS * 4, packed);
    }
}

/* Writes a run of a value into its slot's bits of a row, which other slots share. */
INLINE void run_put_value(uint32_t bits, const vu codes[RUN_VECTORS], uint32_t shift,
                          uint8_t *row) {
    const uint32_t mask = ((1U << bits) - 1) << shift;
    UNROLLED for (uint64_t v = 0; v < RUN_VECTORS; v++) {
        const vu others = (vu)vf_load(row + v * sizeof(vu)) & ~mask;
        vf_store(row + v * sizeof(vu), (vf)(others | (codes[v] << shift & mask)));
    }
}

INLINE void coded_store_as(WeightType type, bool is_key, uint8_t *plane, uint64_t slot,
                           const float *values, uint32_t size) {
    const uint32_t bits = code_bits(type);
    const uint64_t rows = bits; /* what the 16 rows of a run are packed into */
    uint8_t *matrix = plane + scales_bytes(type, size);
    const uint32_t step =
        type == TYPE_F16
            ? step_encode(fitting_step(values, size, is_key ? LARGEST_CODE : LARGEST_VALUE, is_key))
            : 0;
    for (uint64_t run = 0; run < size / RUN_VALUES; run++, values += RUN_VALUES) {
        vu codes[RUN_VECTORS];
        if (type == TYPE_F16) {
            run_round(values, step, run == 0, codes);
        } else {
            run_quantise(type, values, plane + (run * CACHE_PAGE_TOKENS + slot) * 2, codes);
        }
        if (is_key) {
            run_put_key(bits, codes, matrix + (run * rows * CACHE_PAGE_TOKENS + slot) * 4);
        } else {
            const uint64_t row = slot / RUN_VALUES * rows + slot % rows;
            const uint64_t column = run * RUN_VALUES;
            const uint64_t first = column - column % STRIP_COLUMNS;
            run_put_value(bits, codes, slot % RUN_VALUES / rows * bits,
                          matrix + strip_offset(bits, first) +
                              (row * strip_width(size, first) + column - first) * 4);
        }
    }
}

INLINE void coded_store(const CachePlane *plane, bool is_key, uint32_t slot, const float *values,
                        uint32_t size) {
    if (plane->type == TYPE_F16) {
        coded_store_as(TYPE_F16, is_key, plane->bytes, slot, values, size);
    } else if (plane->type == TYPE_Q8_0) {
        coded_store_as(TYPE_Q8_0, is_key, plane->bytes, slot, values, size);
    } else {
        coded_store_as(TYPE_Q4_0, is_key, plane->bytes, slot, values, size);
    }
}

static void coded_store_key(const CachePlane *plane, uint32_t slot, const float *key,
                            uint32_t size) {
    coded_store(plane, true, slot, key, size);
}

static void coded_store_value(const CachePlane *plane, uint32_t slot, const float *values,
                              uint32_t size) {
    coded_store(plane, false, slot, values, size);
}

/* ---- Reading ---- */

INLINE void key_steps(const uint8_t *matrix, float *steps) {
    for (uint64_t slot = 0; slot < CACHE_PAGE_TOKENS; slot += LANES) {
        vu step = vu_splat(0);
        UNROLLED for (uint64_t bit = 0; bit < STEP_BITS; bit++) {
            step |= ((vu)vf_load(matrix + (bit * CACHE_PAGE_TOKENS + slot) * 4) & 1) << bit;
        }
        vf_store(steps + slot, step_decode(step));
    }
}

/* The slot in the low half of a row of values. */
INLINE uint64_t row_slot(uint64_t row) {
    return row / RUN_ROWS * RUN_VALUES + row % RUN_ROWS;
}

INLINE void value_steps(const uint8_t *matrix, uint64_t width, uint32_t slots, float *steps) {
    uint32_t codes[PAGE_ROWS];
    for (uint64_t row = 0; row < slots / 2; row++) {
        codes[row] = pairs_lowest_bits(matrix + row * width * 4);
    }
    for (uint64_t row = 0; row < slots / 2; row += LANES) {
        const vu both = (vu)vf_load(codes + row);
        vf_store(steps + row_slot(row), step_decode(both & 0xFFFF));
        vf_store(steps + row_slot(row) + RUN_ROWS, step_decode(both >> 16));
    }
}

/* Gives each slot of a quantised plane one step, and each of its blocks the fraction that brings
 * the block's codes, moved to the top of an int16, to that step. `fractions` is [blocks][slots]. */
INLINE void block_steps(const CachePlane *plane, bool is_key, uint64_t size, float *steps,
                        uint32_t *fractions) {
    const uint64_t end = size / RUN_VALUES * CACHE_PAGE_TOKENS;
    const float unit = plane->type == TYPE_Q8_0 ? 0x1p-8F : 0x1p-12F;
    for (uint64_t slot = 0; slot < CACHE_PAGE_TOKENS; slot += LANES) {
        vf bound = vf_splat(0);
        for (uint64_t at = slot; at < end; at += CACHE_PAGE_TOKENS) {
            const vf scale = vf_load_f16(plane->bytes + at * 2);
            bound = is_key ? vf_fma(scale, scale, bound) : vf_max(vf_abs(scale), bound);
        }
        bound = is_key ? vf_sqrt(bound * RUN_VALUES) * (32768 / KEY_LENGTH)
                       : bound * (32768 / LARGEST_VALUE);
        bound += SMALLEST_STEP / unit;
        vf_store(steps + slot, bound * unit);
        const vf inverse = 32768.0F / bound;
        for (uint64_t at = slot; at < end; at += CACHE_PAGE_TOKENS) {
            vf_store(fractions + at, (vf)pairs_round(vf_load_f16(plane->bytes + at * 2), inverse));
        }
    }
}

/* Turns block_steps' fractions into pairs, in place. A row of values finds its at row_slot. */
INLINE void fractions_pair(bool is_key, uint64_t size, uint32_t *fractions) {
    for (uint64_t i = 0; i < size / RUN_VALUES * (is_key ? CACHE_PAGE_TOKENS : PAGE_ROWS);
         i += LANES) {
        uint32_t *at = fractions + (is_key ? i : row_slot(i));
        vf_store(at,
                 (vf)vu_join_halves((vu)vf_load(at), (vu)vf_load(at + (is_key ? 0 : RUN_ROWS))));
    }
}

typedef struct Strip {
    uint32_t bits;
    bool is_key;
    uint32_t runs, columns; /* how much of it is read; `columns` is 32 or 64 */
    uint64_t stride;
    const uint8_t *matrix;
    const uint32_t *fractions; /* of its first block */
} Strip;

INLINE uint64_t fraction_index(bool is_key, uint64_t row, uint64_t column) {
    return is_key ? row / RUN_ROWS * CACHE_PAGE_TOKENS + column
                  : column / RUN_VALUES * CACHE_PAGE_TOKENS + row_slot(row);
}

/* Returns the pairs of one of the rows that are packed into `stored`, `column` further on. */
INLINE vu strip_pairs(uint32_t bits, bool is_key, const uint8_t *stored, const uint32_t *fractions,
                      uint64_t field, uint64_t column) {
    const vu packed = (vu)vf_load(stored + column * 4);
    if (bits == 16) {
        return packed;
    }
    const uint32_t top = (0xFFFFU << (16 - bits) & 0xFFFF) * 0x10001;
    fractions += fraction_index(is_key, field * bits, column);
    return pairs_scale(packed << (uint32_t)(16 - bits - field * bits) & top,
                       is_key ? (vu)vf_load(fractions) : vu_splat(*fractions));
}

INLINE void strip_unpack(const Strip *given, uint32_t bits, bool is_key, uint32_t *restrict out) {
    const Strip strip = *given;
    for (uint64_t stored = 0; stored < (uint64_t)strip.runs * bits; stored++) {
        const uint64_t row = stored / bits * RUN_ROWS + stored % bits;
        for (uint64_t column = 0; column < strip.columns; column += RUN_VALUES) {
            const uint8_t *from = strip.matrix + (stored * strip.stride + column) * 4;
            const uint32_t *fractions = strip.fractions + fraction_index(is_key, row, column);
            UNROLLED for (uint64_t field = 0; field < 16 / bits; field++) {
                UNROLLED for (uint64_t i = 0; i < RUN_VALUES; i += LANES) {
                    vf_store(out + (row + field * bits) * strip.stride + column + i,
                             (vf)strip_pairs(bits, is_key, from, fractions, field, i));
                }
            }
        }
    }
}

#endif
