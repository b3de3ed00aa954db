/* Rounds activations to int8, with the sums that a form of weights needs beside the codes. */
#ifndef SNUG_BACKEND_CPU_KERNELS_INT8_INPUT_H
#define SNUG_BACKEND_CPU_KERNELS_INT8_INPUT_H

#include "backend/cpu/kernels/vector_math.h"

#define GROUP_WORDS (BLOCK_VALUES / 4)
#define SLICE_WORDS (PANEL_COLUMNS / 4)
#define SLICE_GROUPS (PANEL_COLUMNS / BLOCK_VALUES)

/* A prepared slice is words of four codes, and then those of these words that its form needs:
 *
 *     scales   for each span: activation = scale × code
 *     starts   for each part: an initial sum that cancels the weights' zero point
 *     sums     for each part, the sum of its activations; or as int16, the codes under each min */
#define FORM_PARTS(form) (PANEL_COLUMNS / (form).part)
#define INPUT_SCALES SLICE_WORDS
#define INPUT_STARTS(form) (INPUT_SCALES + PANEL_COLUMNS / (form).span)
#define INPUT_SUMS(form) (INPUT_STARTS(form) + ((form).zero ? FORM_PARTS(form) : 0))

/* A slice's size in bytes. This is a constant expression, which the members of a form are not. */
#define INPUT_BYTES(part, span, zero, offsets, mins)                                               \
    ((PANEL_COLUMNS + 4 * PANEL_COLUMNS / (span) +                                                 \
      4 * PANEL_COLUMNS / (part) * (((zero) != 0) + (offsets)) +                                   \
      ((mins) != 0) * 2 * PANEL_COLUMNS / ((mins) + !(mins)) + 15) /                               \
     16 * 16)

INLINE uint32_t min_words(InputForm form) {
    return form.mins ? PANEL_COLUMNS / 2 / form.mins : 0;
}

INLINE uint64_t input_bytes(InputForm form) {
    return (uint64_t)INPUT_BYTES(form.part, form.span, form.zero, form.offsets, form.mins);
}

/* Broadcasts one word of a prepared slice to every lane. */
INLINE vu input_word(const uint8_t *slice, uint64_t word) {
    return vu_splat(load_u32(slice + 4 * word));
}

#ifdef HAS_BYTE_DOT
/* Returns the initial accumulator that cancels the weights' zero point. A set without a byte dot
 * product has its own form of accumulator, and so its own dot_start and dot_total. */
INLINE int32_t dot_start(InputForm form, const int8_t *values, uint32_t count) {
    return -form.zero * sum_bytes(values, count);
}

INLINE vi dot_total(InputForm form, vi dot) {
    (void)form;
    return dot;
}
#endif

/* The initial accumulator of a dot product whose weights have a zero point of 0. */
INLINE uint32_t dot_origin(InputForm form) {
    return (form.span == BLOCK_VALUES) * (uint32_t)DOT_ORIGIN;
}

/* Returns the column of a group that comes at `place` in the order. */
INLINE uint32_t ordered_column(ColumnOrder order, uint32_t place) {
    switch (order) {
    case ORDER_NIBBLES:
        return place / 8 * 8 + place % 4 * 2 + place % 8 / 4;
    case ORDER_BIT_PAIRS:
        return place / 16 * 16 + place % 4 * 4 + place % 16 / 4;
    case ORDER_POINTS:
        return place % 4 * 8 + place / 4;
    case ORDER_HALF_POINTS:
        return place / 16 * 16 + place % 2 * 8 + (place & 4) + (place & 8) / 4 + (place & 2) / 2;
    case ORDER_PLAIN:
        break;
    }
    return place;
}

INLINE void order_group(ColumnOrder order, int8_t *codes) {
    int8_t plain[BLOCK_VALUES];
    memcpy(plain, codes, sizeof plain);
    _Pragma("GCC unroll 32") for (uint32_t place = 0; place < BLOCK_VALUES; place++) {
        codes[place] = plain[ordered_column(order, place)];
    }
}

/* Rounds a multiple of 32 values, and returns their scale. */
INLINE float quantise_span(const float *values, uint32_t count, int8_t *codes) {
    /* As integers the bits order as the magnitudes do, and a NaN is the largest, so none is lost.
     */
    vi largest = {0};
    UNROLLED for (uint32_t i = 0; i < count; i += LANES) {
        largest = vi_max((vi)vf_abs(vf_load(values + i)), largest);
    }
    const float magnitude = float_from_bits((uint32_t)vi_reduce_max(largest));
    const float inverse = magnitude > 1e-30F ? 127 / magnitude : 0;
    UNROLLED for (uint32_t i = 0; i < count; i += LANES) {
        vi_store_i8(codes + i, vf_round(vf_load(values + i) * inverse));
    }
    return magnitude * (1.0F / 127) + (magnitude - magnitude);
}

INLINE void quantise_slice(InputForm form, const float *values, uint32_t columns, uint8_t *slice) {
    int8_t *codes = (int8_t *)slice;
    float *words = (float *)slice;
    for (uint32_t first = 0; first < columns; first += form.span) {
        words[INPUT_SCALES + first / form.span] =
            quantise_span(values + first, form.span, codes + first);
    }
    for (uint32_t first = 0; form.order != ORDER_PLAIN && first < columns; first += BLOCK_VALUES) {
        order_group(form.order, codes + first);
    }
    for (uint64_t part = 0; part < columns / form.part; part++) {
        const int8_t *own = codes + part * form.part;
        if (form.zero) {
            store_u32(words + INPUT_STARTS(form) + part,
                      dot_origin(form) + (uint32_t)dot_start(form, own, form.part));
        }
        if (form.offsets) {
            words[INPUT_SUMS(form) + part] = words[INPUT_SCALES + part * form.part / form.span] *
                                             (float)sum_bytes(own, form.part);
        }
    }
    UNROLLED for (uint64_t i = 0; i < 2UL * min_words(form); i++) {
        store_u16((uint8_t *)(words + INPUT_SUMS(form)) + 2 * i,
                  (uint16_t)sum_bytes(codes + i * form.mins, form.mins));
    }
}

#endif
