/* The scalar set: one lane in portable C. It runs anywhere, and says what each primitive means. */
#define SET_NAME "scalar"
#define SET_TABLE cpu_kernels_scalar
#define LANES 1
/* The width in vectors of a tile of floats. */
#define PRODUCT_VECTORS 2

#include "cpu/kernels/lanes.h"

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

#include "cpu/kernels/table.h"
