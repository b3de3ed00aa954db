/* The scalar set: one lane in portable C. It runs anywhere, and says what each primitive means. */
#define SET_NAME "scalar"
#define SET_TABLE cpu_kernels_scalar
#define LANES 1
/* The width of the f32 micro-kernel's tile, in vectors. */
#define GEMM_VECTORS 2
/* The int8 micro-kernel's tile: vectors of weight rows, by tokens. */
#define QGEMM_VECTORS 2
#define QGEMM_TOKENS 2
/* Up to this many tokens, multiplying int8 weights as they are decoded beats packing a panel. */
#define QGEMM_FUSED_TOKENS 8
/* The tokens of the int16 micro-kernel's tile. A set without it multiplies float weights in f32. */
#define INT16_TOKENS 2
/* dot_step sums in 32 bits, so codes of any size cost the same. */
#define HAS_BYTE_DOT
/* The zero point of 8-bit weight codes: 0 if dot_step takes them signed, or 128 if unsigned. */
#define WIDE_ZERO 0
/* 0, or ROUNDER_BITS where that start saves converting an accumulator: see scaled_origin. */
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

/* ---- Integers ---- */

INLINE vi vi_max(vi a, vi b) {
    return a[0] > b[0] ? a : b;
}

INLINE int32_t vi_reduce_max(vi x) {
    return x[0];
}

/* Adds to each lane the dot product of two pairs of int16. */
INLINE vi dot_pairs(vi dot, vu a, vu b) {
    const uint32_t low = (uint32_t)((int16_t)a[0] * (int16_t)b[0]);
    const uint32_t high = (uint32_t)((int16_t)(a[0] >> 16) * (int16_t)(b[0] >> 16));
    return (vi)((vu)dot + low + high);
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

/* Sign-extends two bytes for each lane. */
INLINE vs vs_load_i8(const void *from) {
    const int8_t *bytes = from;
    return (vs){(uint16_t)bytes[0], (uint16_t)bytes[1]};
}

/* Puts the low 16 bits of `high` above those of `low`. */
INLINE vu vu_join_halves(vu low, vu high) {
    return (low & 0xFFFF) | high << 16;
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

/* ---- Rows as lanes ---- */

/* Loads 16 bytes of each row, from byte `at` on, and transposes them: lane i of words[j] is word j
 * of row i. A set with HAS_READ_8 also has vu_read_8, for 32 bytes. */
INLINE void vu_read_4(const uint8_t *const *rows, uint64_t at, vu words[4]) {
    memcpy(words, rows[0] + at, 4 * sizeof *words);
}

/* ---- Four bytes in each lane ---- */

/* Replaces each byte, which must be below 128, by table[byte % 16]. */
INLINE vu vu_look_up(const void *table, vu indices) {
    uint8_t bytes[4];
    store_u32(bytes, indices[0]);
    for (uint32_t i = 0; i < 4; i++) {
        bytes[i] = ((const uint8_t *)table)[bytes[i] % 16];
    }
    return (vu){load_u32(bytes)};
}

/* Byte i of each lane becomes the byte of that lane which byte i of `places` names. */
INLINE vu vu_pick_bytes(vu words, uint32_t places) {
    vu picked = {0};
    UNROLLED for (uint32_t bit = 0; bit < 32; bit += 8) {
        picked |= (words >> 8 * (places >> bit & 3) & 0xFF) << bit;
    }
    return picked;
}

/* Returns the sum of a multiple of 16 values. */
INLINE int32_t sum_bytes(const int8_t *values, uint32_t count) {
    int32_t sum = 0;
    for (uint32_t i = 0; i < count; i++) {
        sum += values[i];
    }
    return sum;
}

/* Adds to each lane the dot product of its four weight codes and four int8 activations. */
INLINE vi dot_step(InputForm form, vi dot, vu codes, vu values) {
    (void)form;
    UNROLLED for (uint32_t bit = 0; bit < 32; bit += 8) {
        dot[0] += (int8_t)(codes[0] >> bit) * (int8_t)(values[0] >> bit);
    }
    return dot;
}

#include "backend/cpu/kernels/table.h"
