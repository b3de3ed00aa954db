/* Decoders of the IQ1, IQ2 and IQ3 types, whose blocks index the points of quant/grids.h.
 *
 * A word holds four indices of one row, and looking them up gives two words with a byte of each
 * point. One shift then takes the same coordinate of all four points, which makes ORDER_POINTS. A
 * coordinate's level and sign together index a table of 16 codes. */
#ifndef SNUG_BACKEND_CPU_KERNELS_DECODE_GRIDS_H
#define SNUG_BACKEND_CPU_KERNELS_DECODE_GRIDS_H

#include "backend/cpu/kernels/forms.h"
#include "quant/grids.h"

#include <stddef.h>

/* Eight words of indices, as their low and high bytes. A look-up replaces them by their points. */
typedef struct GridWords {
    vu low[GROUP_WORDS], high[GROUP_WORDS];
} GridWords;

#ifndef HAS_BYTE_MATRICES
/* Scalar loads, because gather instructions are as slow on some CPUs and far slower on others. */
INLINE void grid_look_up(const uint16_t *grid, uint32_t points, vu low[GROUP_WORDS],
                         vu high[GROUP_WORDS]) {
    (void)points;
    union {
        vu words[GROUP_WORDS][2];
        uint16_t each[GROUP_WORDS * 4 * LANES];
    } entries;
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        entries.words[i][0] = merge_bits(0x00FF00FF, low[i], high[i] << 8);
        entries.words[i][1] = merge_bits(0x00FF00FF, low[i] >> 8, high[i]);
    }
    const uint16_t *indices = entries.each;
    __asm__("" : "+r"(indices) : : "memory"); /* loading them back beats extracting them */
    _Pragma("GCC unroll 2") for (uint32_t first = 0; first < COUNT_OF(entries.each); first += 8) {
        uint16_t __attribute__((vector_size(16))) eight = {0};
        UNROLLED for (uint32_t i = 0; i < 8; i++) {
            eight[i] = grid[indices[first + i]];
            IN_REGISTER(eight);
        }
        memcpy(entries.each + first, &eight, sizeof eight);
    }
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        low[i] = merge_bits(0x00FF00FF, entries.words[i][0], entries.words[i][1] << 8);
        high[i] = merge_bits(0x00FF00FF, entries.words[i][0] >> 8, entries.words[i][1]);
    }
}
#endif

#define LOOK_UP(grid, words) grid_look_up(grid, COUNT_OF(grid), (words).low, (words).high)

/* Each byte has seven signs. The eighth makes the number of negative ones even. */
INLINE vu complete_signs(vu signs) {
#ifdef HAS_BYTE_MATRICES
    return vu_transform_bytes(signs, UINT64_C(0x010204081020407F));
#else
    static const uint8_t odd[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return signs | vu_look_up(odd, (signs ^ signs >> 4) & EACH_BYTE(15));
#endif
}

/* Splits eight bytes into the even ones and the odd ones. */
INLINE void split_bytes(const vu words[2], vu *even, vu *odd) {
    *even = vu_pick_bytes(merge_bits(0x00FF00FF, words[0], words[1] << 8), 0x03010200);
    *odd = vu_pick_bytes(merge_bits(0x00FF00FF, words[0] >> 8, words[1]), 0x03010200);
}

/* Returns unit × (2 × step + 1), where the step is `count` bits from bit `from` on. */
INLINE vf step_scale(vf unit, vu words, uint32_t from, uint32_t count) {
    return unit * vf_from_ints((vi)((move_bits(words, from, 1) & ((2U << count) - 2)) | 1));
}

/* ---- IQ1 and IQ2: points of eight coordinates with two bits each ---- */

static const int8_t iq1_codes[16] = {-7, 1, 9, 0, -9, -1, 7, 0};
static const int8_t iq2_codes[16] = {8, 25, 43, 0, -8, -25, -43, 0};

/* Sets group `g`'s codes. Bit i of a byte of `signs` selects the second half of `codes` for
 * coordinate i of that byte's point. */
INLINE void take_points(InputForm form, const GridWords *points, uint32_t g, vu signs,
                        const int8_t codes[16], WeightGroup *group) {
    /* The two nibbles of a byte of pairs[i] are coordinates i and i + 4, each with its sign. */
    const vu levels[2] = {merge_bits(EACH_BYTE(15), points->low[g], points->high[g] << 4),
                          merge_bits(EACH_BYTE(15), points->low[g] >> 4, points->high[g])};
    vu pairs[4];
    UNROLLED for (uint32_t i = 0; i < 4; i++) {
        pairs[i] = (levels[i / 2] >> i % 2 * 2 & EACH_BYTE(0x33)) |
                   (move_bits(signs, i, 2) & EACH_BYTE(0x44));
    }
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        const vu *two = pairs + (i & 2);
        const vu half = i < 4 ? merge_bits(0xFFFF, two[0], two[1] << 16)
                              : merge_bits(0xFFFF, two[0] >> 16, two[1]);
        const vu indices =
            form.order == ORDER_POINTS ? pairs[i % 4] >> i / 4 * 4 : half >> i % 2 * 4;
        group->codes[i] = map_levels(indices, codes, form.zero);
    }
}

INLINE void decode_iq1_s(RowCursor from, const GroupSink *sink) {
    const vf unit = vf_from_f16(read_word(from, 0)) * 0.125F;
    GridWords points;
    vu groups[4];
    read_words(from, offsetof(block_iq1_s, points), GROUP_WORDS, points.low);
    read_words(from, offsetof(block_iq1_s, groups), 4, groups);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        points.high[g] = spread_fields(groups[g / 2], g % 2 * 16, 3);
    }
    LOOK_UP(iq1_grid, points);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        const vi shifted_down = (vi)(groups[g / 2] << (16 - g % 2 * 16)) >> 31;
        WeightGroup group;
        take_points(sink->form, &points, g, (vu)shifted_down, iq1_codes, &group);
        group.scales[0] = step_scale(unit, groups[g / 2], g % 2 * 16 + 12, 3);
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

INLINE void decode_iq1_m(RowCursor from, const GroupSink *sink) {
    static const uint8_t shifted_down[16] = {[8] = 255, 255, 255, 255, 255, 255, 255, 255};
    GridWords points;
    vu high[4];
    vu tail[4];
    read_words(from, offsetof(block_iq1_m, points), GROUP_WORDS, points.low);
    read_words(from, offsetof(block_iq1_m, high), 4, high);
    read_words(from, sizeof(block_iq1_m) - 16, 4, tail);
    const vu *groups = tail + 2;
    const vu nibbles = (groups[0] >> 12 & 0x000F000F) | (groups[1] >> 4 & 0x0F000F00);
    const vf unit = vf_from_f16(nibbles | nibbles >> 12) * 0.125F;
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        points.high[g] = spread_fields(high[g / 2], g % 2 * 16, 4) & EACH_BYTE(7);
    }
    LOOK_UP(iq1_grid, points);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        const vu signs = vu_look_up(shifted_down, spread_fields(high[g / 2], g % 2 * 16, 4));
        WeightGroup group;
        take_points(sink->form, &points, g, signs, iq1_codes, &group);
        UNROLLED for (uint32_t half = 0; half < 2; half++) {
            const uint32_t bit = g / 2 % 2 * 16 + g % 2 * 6 + half * 3;
            group.scales[half] = step_scale(unit, groups[g / 4], bit, 3);
        }
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

INLINE void decode_iq2_xxs(RowCursor from, const GroupSink *sink) {
    const vf unit = vf_from_f16(read_word(from, 0)) * 0.125F;
    GridWords points;
    vu words[2 * GROUP_WORDS];
    read_words(from, offsetof(block_iq2_xxs, groups), 2 * GROUP_WORDS, words);
    UNROLLED for (uint64_t g = 0; g < SLICE_GROUPS; g++) {
        points.low[g] = words[2 * g];
        points.high[g] = (vu){0};
    }
    LOOK_UP(iq2_xxs_grid, points);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        const vu rest = words[2 * g + 1];
        WeightGroup group;
        take_points(sink->form, &points, g, complete_signs(spread_fields(rest, 0, 7)), iq2_codes,
                    &group);
        group.scales[0] = step_scale(unit, rest, 28, 4);
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

/* Emits the groups of IQ2_XS or IQ2_S. The two words of `steps` have a nibble for each 16 columns.
 */
INLINE void emit_iq2_halves(RowCursor from, const GridWords *points, const vu *signs,
                            const vu *steps, const GroupSink *sink) {
    const vf unit = vf_from_f16(read_word(from, 0)) * 0.125F;
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        WeightGroup group;
        take_points(sink->form, points, g, signs[g], iq2_codes, &group);
        UNROLLED for (uint32_t half = 0; half < 2; half++) {
            group.scales[half] = step_scale(unit, steps[g / 4], g % 4 * 8 + half * 4, 4);
        }
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

INLINE void decode_iq2_xs(RowCursor from, const GroupSink *sink) {
    GridWords points;
    vu words[2 * GROUP_WORDS];
    vu signs[SLICE_GROUPS];
    vu tail[4];
    read_words(from, offsetof(block_iq2_xs, points_and_signs), 2 * GROUP_WORDS, words);
    UNROLLED for (uint64_t g = 0; g < SLICE_GROUPS; g++) {
        split_bytes(words + 2 * g, &points.low[g], &signs[g]);
        points.high[g] = signs[g] & EACH_BYTE(1);
        signs[g] = complete_signs(byte_bits(signs[g], 1, 7, 0));
    }
    LOOK_UP(iq2_xs_grid, points);
    read_words(from, sizeof(block_iq2_xs) - 16, 4, tail);
    emit_iq2_halves(from, &points, signs, tail + 2, sink);
}

INLINE void decode_iq2_s(RowCursor from, const GroupSink *sink) {
    GridWords points;
    vu signs[SLICE_GROUPS];
    vu tail[4];
    read_words(from, offsetof(block_iq2_s, points), GROUP_WORDS, points.low);
    read_words(from, offsetof(block_iq2_s, high), 4, tail);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        points.high[g] = spread_fields(tail[g / 4], g % 4 * 8, 2);
    }
    LOOK_UP(iq2_s_grid, points);
    read_words(from, offsetof(block_iq2_s, signs), GROUP_WORDS, signs);
    emit_iq2_halves(from, &points, signs, tail + 2, sink);
}

/* ---- IQ3: points of four coordinates with a nibble each, looked up four groups at a time ---- */

static const int8_t iq3_xxs_codes[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                         -4, -12, -20, -28, -36, -44, -52, -62};
static const int8_t iq3_s_codes[16] = {1,  3,  5,  7,  9,  11,  13,  15,
                                       -1, -3, -5, -7, -9, -11, -13, -15};

/* Reads the low bytes of 32 indices. Each group has a word of even points and one of odd points. */
INLINE void read_short_points(RowCursor from, uint64_t at, GridWords *points) {
    vu words[GROUP_WORDS];
    read_words(from, at, GROUP_WORDS, words);
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i += 2) {
        split_bytes(words + i, &points->low[i], &points->low[i + 1]);
        points->high[i] = points->high[i + 1] = (vu){0};
    }
}

INLINE void take_short_points(InputForm form, const GridWords *points, uint32_t g, vu signs,
                              const int8_t codes[16], WeightGroup *group) {
    UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
        const vu levels = (i & 2 ? points->high : points->low)[g % 4 * 2 + i / 4] >> i % 2 * 4;
        /* A level's fourth bit is clear, and the look-up ignores the rest of the high nibble. */
        group->codes[i] = map_levels(levels | byte_bits(signs, i, 1, 3), codes, form.zero);
    }
}

INLINE void decode_iq3_xxs(RowCursor from, const GroupSink *sink) {
    const vf unit = vf_from_f16(read_word(from, 0)) * 0.25F;
    GridWords points;
    vu rest[SLICE_GROUPS];
    read_words(from, offsetof(block_iq3_xxs, signs_and_scale), GROUP_WORDS, rest);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 4 == 0) {
            read_short_points(from, offsetof(block_iq3_xxs, points) + 8UL * g, &points);
            LOOK_UP(iq3_xxs_grid, points);
        }
        WeightGroup group;
        take_short_points(sink->form, &points, g, complete_signs(spread_fields(rest[g], 0, 7)),
                          iq3_xxs_codes, &group);
        group.scales[0] = step_scale(unit, rest[g], 28, 4);
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

INLINE void decode_iq3_s(RowCursor from, const GroupSink *sink) {
    const vf unit = vf_from_f16(read_word(from, 0));
    GridWords points;
    vu rest[11]; /* two words of ninth bits, eight of signs and one of steps */
    read_words(from, offsetof(block_iq3_s, high), GROUP_WORDS, rest);
    read_words(from, sizeof(block_iq3_s) - 16, 4, rest + 7);
    UNROLLED for (uint32_t g = 0; g < SLICE_GROUPS; g++) {
        if (g % 4 == 0) {
            read_short_points(from, offsetof(block_iq3_s, points) + 8UL * g, &points);
            UNROLLED for (uint32_t i = 0; i < GROUP_WORDS; i++) {
                points.high[i] = byte_bits(spread_fields(rest[g / 4], i / 2 * 8, 2), i % 2, 1, 0);
            }
            LOOK_UP(iq3_s_grid, points);
        }
        WeightGroup group;
        take_short_points(sink->form, &points, g, rest[2 + g], iq3_s_codes, &group);
        group.scales[0] = step_scale(unit, rest[10], 4 * g, 4);
        sink_emit(sink, g, &group);
    }
    sink_finish(sink, NULL);
}

BLOCK_KERNEL(iq1_s, FORM_POINTS, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(iq1_m, FORM_HALF_POINTS, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(iq2_xxs, FORM_WIDE_POINTS, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(iq2_xs, FORM_WIDE_HALF_POINTS, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(iq2_s, FORM_WIDE_HALF_POINTS, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(iq3_xxs, FORM_WIDE_POINTS, SUPER_BLOCK_VALUES);
BLOCK_KERNEL(iq3_s, FORM_POINTS, SUPER_BLOCK_VALUES);

#endif
