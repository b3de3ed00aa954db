/* The scalar set: one lane in portable C. It runs anywhere, and says what each primitive means. */
#define SET_NAME "scalar"
#define SET_TABLE cpu_kernels_scalar
#define LANES 1
/* The width in vectors of a tile of floats. */
#define PRODUCT_VECTORS 2
/* The vectors of rows and the tokens of a tile of codes. */
#define CODED_VECTORS 2
#define CODED_TOKENS 2
/* The zero of codes of 8 bits: 0 if they are signed, or 128. */
#define WIDE_ZERO 0
/* Where a dot product starts when the codes' zero is 0. */
#define DOT_ORIGIN 0
/* Keeps the compiler from regrouping a tile's sums, which takes more registers than there are. */
#define IN_REGISTER(x) (void)(x)

#include "backend/cpu/kernels/lanes.h"

/* ---- Floats ---- */

/* a × b + c, which a set may round once or twice. */
INLINE vf vf_fma(vf a, vf b, vf c) {
    return (vf){a[0] * b[0] + c[0]};
}

/* Both give `b` where `a` is NaN. */
INLINE vf vf_min(vf a, vf b) {
    return (vf){a[0] < b[0] ? a[0] : b[0]};
}

INLINE vf vf_max(vf a, vf b) {
    return (vf){a[0] > b[0] ? a[0] : b[0]};
}

/* Both are over the lanes. */
INLINE float vf_sum(vf x) {
    return x[0];
}

INLINE float vf_highest(vf x) {
    return x[0];
}

/* ---- Narrow values, one for each lane, at any alignment ---- */

INLINE vf vf_load_f16(const void *from) {
    return (vf){load_f16(from)};
}

INLINE void vf_store_f16(void *to, vf values) {
    store_f16(to, values[0]);
}

/* From the low half of each lane. */
INLINE vf vf_from_f16(vu words) {
    return (vf){f16_to_float((uint16_t)words[0])};
}

INLINE vu vu_load_u16(const void *from) {
    return (vu){load_u16(from)};
}

INLINE vi vi_load_i8(const void *from) {
    return (vi){*(const int8_t *)from};
}

INLINE void vi_store_i8(int8_t *to, vi values) {
    *to = (int8_t)values[0];
}

/* ---- Rows as lanes: lane i reads at first + i × stride ---- */

/* Four words of each row, one after another. */
INLINE void vu_gather_4(const uint8_t *first, uint64_t stride, vu words[4]) {
    (void)stride;
    memcpy(words, first, 4 * sizeof *words);
}

/* ---- Four bytes in each lane ---- */

/* Each byte is an index into a table of 16. */
INLINE vu vu_look_up(const void *table, vu indices) {
    uint8_t bytes[4];
    store_u32(bytes, indices[0]);
    for (uint32_t i = 0; i < 4; i++) {
        bytes[i] = ((const uint8_t *)table)[bytes[i]];
    }
    return (vu){load_u32(bytes)};
}

INLINE vu vu_repeat_byte(vu words, uint32_t byte) {
    return (words >> 8 * byte & 0xFF) * 0x01010101;
}

/* The start of a dot product with these 16 or 32 activations that cancels the codes' zero. How a
 * lane holds a product under way is the set's own business. */
INLINE int32_t dot_start(InputForm form, const int8_t *values, uint32_t count) {
    int32_t sum = 0;
    for (uint32_t i = 0; i < count; i++) {
        sum += values[i];
    }
    return -form.zero * sum;
}

/* Adds the products of four codes and four activations. */
INLINE vi dot_step(InputForm form, vi dot, vu codes, vu values) {
    (void)form;
    UNROLLED for (uint32_t bit = 0; bit < 32; bit += 8) {
        dot[0] += (int8_t)(codes[0] >> bit) * (int8_t)(values[0] >> bit);
    }
    return dot;
}

INLINE vf dot_finish(InputForm form, vi dot, vf scale) {
    (void)form;
    return vf_from_ints(dot) * scale;
}

#include "backend/cpu/kernels/table.h"
