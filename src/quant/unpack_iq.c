/* Unpackers of the IQ1, IQ2 and IQ3 types, which store indices of the points in quant/grids.h. */
#include "quant/grids.h"
#include "quant/unpack.h"

/* Eight coordinates at a time are built as the bytes of one 64-bit word. */
#define EACH_BYTE UINT64_C(0x0101010101010101)

/* Eight nibbles become eight bytes. */
static inline uint64_t spread_nibbles(uint64_t levels) {
    levels = (levels | levels << 16) & UINT64_C(0x0000FFFF0000FFFF);
    levels = (levels | levels << 8) & UINT64_C(0x00FF00FF00FF00FF);
    return (levels | levels << 4) & 15 * EACH_BYTE;
}

/* Eight bit pairs become eight bytes. */
static inline uint64_t spread_pairs(uint64_t levels) {
    levels = (levels | levels << 24) & UINT64_C(0x000000FF000000FF);
    levels = (levels | levels << 12) & UINT64_C(0x000F000F000F000F);
    return (levels | levels << 6) & 3 * EACH_BYTE;
}

/* Negates byte i where bit i of `signs` is set. No byte of `magnitudes` may be zero. */
static inline uint64_t apply_signs(uint64_t magnitudes, unsigned signs) {
    const uint64_t own_bit = signs * EACH_BYTE & UINT64_C(0x8040201008040201);
    const uint64_t negative = (own_bit + 0x7F * EACH_BYTE) >> 7 & EACH_BYTE;
    return (magnitudes ^ negative * 0xFF) + negative;
}

/* Seven signs are stored; the eighth makes the number of negative ones even. */
static inline unsigned complete_signs(uint32_t stored) {
    const unsigned signs = stored & 127;
    return signs | (unsigned)__builtin_parity(signs) << 7;
}

/* Returns a point's coordinates as eight int8 values of 8 × (coordinate ± 1/8). */
static inline uint64_t iq1_point(unsigned index, bool shifted_down) {
    const uint64_t biased =
        spread_pairs(iq1_grid[index]) * 8 + (shifted_down ? 119 : 121) * EACH_BYTE;
    return biased ^ 0x80 * EACH_BYTE;
}

static inline uint64_t iq2_point(uint16_t point, unsigned signs) {
    const uint64_t levels = spread_pairs(point);
    return apply_signs(levels * 17 + (levels >> 1 & EACH_BYTE) + 8 * EACH_BYTE, signs);
}

static inline uint64_t iq3_xxs_points(const uint8_t index[2], unsigned signs) {
    const uint64_t levels =
        spread_nibbles(iq3_xxs_grid[index[0]] | (uint32_t)iq3_xxs_grid[index[1]] << 16);
    const uint64_t is_top = (levels + EACH_BYTE) >> 3 & EACH_BYTE;
    return apply_signs(levels * 8 + is_top * 2 + 4 * EACH_BYTE, signs);
}

static inline uint64_t iq3_s_points(const uint8_t index[2], unsigned ninth_bits, unsigned signs) {
    const uint32_t first = iq3_s_grid[index[0] | (ninth_bits & 1) << 8];
    const uint32_t second = iq3_s_grid[index[1] | (ninth_bits & 2) << 7];
    return apply_signs(spread_nibbles(first | second << 16) * 2 + EACH_BYTE, signs);
}

/* A block after the grid look-up: 256 int8 coordinates, and a scale step for every 16. */
typedef struct GridBlock {
    uint64_t codes[32];
    uint8_t steps[16]; /* scale = unit × (2 × step + 1) */
} GridBlock;

static void expand_grid_block(const GridBlock *block, float unit, float *out) {
    for (size_t group = 0; group < 16; group++) {
        expand_scaled((const int8_t *)&block->codes[2 * group],
                      unit * (float)(2 * block->steps[group] + 1), out + 16 * group);
    }
}

static inline uint8_t nibble_at(const uint8_t *bytes, size_t index) {
    return bytes[index / 2] >> (index % 2 * 4) & 15;
}

static void decode_iq1_s(const block_iq1_s *block, float *out) {
    GridBlock grid;
    for (size_t i = 0; i < 32; i++) {
        const unsigned group = load_u16(block->groups[i / 4]);
        grid.codes[i] = iq1_point(block->points[i] | (group >> (i % 4 * 3) & 7) << 8, group >> 15);
        grid.steps[i / 2] = group >> 12 & 7;
    }
    expand_grid_block(&grid, load_f16(block->scale) / 8, out);
}

static void decode_iq1_m(const block_iq1_m *block, float *out) {
    GridBlock grid;
    for (size_t i = 0; i < 32; i++) {
        const unsigned high = nibble_at(block->high, i);
        grid.codes[i] = iq1_point(block->points[i] | (high & 7) << 8, high >> 3);
        grid.steps[i / 2] = load_u16(block->groups[i / 8]) >> (i / 2 % 4 * 3) & 7;
    }
    /* The block's f16 scale is spread over the top nibbles of the four 16-bit `block->groups`. */
    unsigned scale = 0;
    for (unsigned i = 0; i < 4; i++) {
        scale |= (unsigned)(block->groups[i][1] >> 4) << (4 * i);
    }
    expand_grid_block(&grid, f16_to_float((uint16_t)scale) / 8, out);
}

static void decode_iq2_xxs(const block_iq2_xxs *block, float *out) {
    GridBlock grid;
    for (size_t i = 0; i < 32; i++) {
        const uint32_t group = load_u32(block->groups[i / 4].signs_and_scale);
        grid.codes[i] = iq2_point(iq2_xxs_grid[block->groups[i / 4].points[i % 4]],
                                  complete_signs(group >> (i % 4 * 7)));
        grid.steps[i / 2] = (uint8_t)(group >> 28);
    }
    expand_grid_block(&grid, load_f16(block->scale) / 8, out);
}

static void decode_iq2_xs(const block_iq2_xs *block, float *out) {
    GridBlock grid;
    for (size_t i = 0; i < 32; i++) {
        const unsigned field = load_u16(block->points_and_signs[i]);
        grid.codes[i] = iq2_point(iq2_xs_grid[field & 511], complete_signs(field >> 9));
        grid.steps[i / 2] = nibble_at(block->groups, i / 2);
    }
    expand_grid_block(&grid, load_f16(block->scale) / 8, out);
}

static void decode_iq2_s(const block_iq2_s *block, float *out) {
    GridBlock grid;
    for (size_t i = 0; i < 32; i++) {
        const unsigned high = block->high[i / 4] >> (i % 4 * 2) & 3;
        grid.codes[i] = iq2_point(iq2_s_grid[block->points[i] | high << 8], block->signs[i]);
        grid.steps[i / 2] = nibble_at(block->groups, i / 2);
    }
    expand_grid_block(&grid, load_f16(block->scale) / 8, out);
}

static void decode_iq3_xxs(const block_iq3_xxs *block, float *out) {
    GridBlock grid;
    for (size_t i = 0; i < 32; i++) {
        const uint32_t group = load_u32(block->signs_and_scale[i / 4]);
        grid.codes[i] = iq3_xxs_points(block->points + 2 * i, complete_signs(group >> (i % 4 * 7)));
        grid.steps[i / 2] = (uint8_t)(group >> 28);
    }
    expand_grid_block(&grid, load_f16(block->scale) / 4, out);
}

static void decode_iq3_s(const block_iq3_s *block, float *out) {
    GridBlock grid;
    for (size_t i = 0; i < 32; i++) {
        grid.codes[i] =
            iq3_s_points(block->points + 2 * i, block->high[i / 4] >> (i % 4 * 2), block->signs[i]);
        grid.steps[i / 2] = nibble_at(block->groups, i / 4);
    }
    expand_grid_block(&grid, load_f16(block->scale), out);
}

DEFINE_BLOCK_UNPACKER(extern, iq1_s, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(extern, iq1_m, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(extern, iq2_xxs, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(extern, iq2_xs, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(extern, iq2_s, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(extern, iq3_xxs, SUPER_BLOCK_VALUES)
DEFINE_BLOCK_UNPACKER(extern, iq3_s, SUPER_BLOCK_VALUES)
