/* The scalar set: one lane in portable C. It runs anywhere, and says what each primitive means. */
#define SET_NAME "scalar"
#define SET_TABLE cpu_kernels_scalar
#define LANES 1
/* The width of the f32 micro-kernel's tile, in vectors. */
#define GEMM_VECTORS 2
/* The int8 micro-kernel's tile: vectors of weight rows, by tokens. */
#define QGEMM_VECTORS 2
#define QGEMM_TOKENS 2
/* The zero point of 8-bit weight codes: 0 if dot_step takes them signed, or 128 if unsigned. */
#define WIDE_ZERO 0
/* The initial accumulator of a dot product whose weights have a zero point of 0. */
#define DOT_ORIGIN 0
/* An optimisation barrier: without it the compiler reorders a tile's sums and spills registers. */
#define IN_REGISTER(x) (void)(x)

#include "backend/cpu/kernels/lanes.h"

/* ---- Floats ---- */

/* Returns a × b + c, which a set may round once or twice. */
INLINE vf vf_fma(vf a, vf b, vf c) {
    return (vf){a[0] * b[0] + c[0]};
}

/* vf_min and vf_max return `b` in lanes where `a` is NaN. */
INLINE vf vf_min(vf a, vf b) {
    return (vf){a[0] < b[0] ? a[0] : b[0]};
}

INLINE vf vf_max(vf a, vf b) {
    return (vf){a[0] > b[0] ? a[0] : b[0]};
}

/* The vf_reduce functions combine all the lanes into one float. */
INLINE float vf_reduce_add(vf x) {
    return x[0];
}

INLINE float vf_reduce_max(vf x) {
    return x[0];
}

/* ---- Narrow values, one for each lane, at any alignment ---- */

INLINE vf vf_load_f16(const void *from) {
    return (vf){load_f16(from)};
}

INLINE void vf_store_f16(void *to, vf values) {
    store_f16(to, values[0]);
}

/* Converts the f16 in the low 16 bits of each lane. */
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

/* Loads 16 bytes of each row and transposes them: words[j] has word j of every row. */
INLINE void vu_gather_4(const uint8_t *first, uint64_t stride, vu words[4]) {
    (void)stride;
    memcpy(words, first, 4 * sizeof *words);
}

/* ---- Four bytes in each lane ---- */

/* Replaces each byte, which must be below 16, by table[byte]. */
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

/* Returns −zero × the sum of 16 or 32 activations: the initial accumulator that cancels the
 * weights' zero point. Each set chooses how it represents an accumulator until dot_finish. */
INLINE int32_t dot_start(InputForm form, const int8_t *values, uint32_t count) {
    int32_t sum = 0;
    for (uint32_t i = 0; i < count; i++) {
        sum += values[i];
    }
    return -form.zero * sum;
}

/* Adds to each lane the dot product of its four weight codes and four int8 activations. */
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
