/* The vector types of one set. Its kernels.c defines LANES, includes this, defines the primitives
 * that scalar/kernels.c lists, and then includes table.h. */
#ifndef SNUG_BACKEND_CPU_KERNELS_LANES_H
#define SNUG_BACKEND_CPU_KERNELS_LANES_H

#include "backend/cpu/kernels.h"
#include "quant/blocks.h"

/* For bodies whose loop counts and branches become constants where they are used. Under sanitizers
 * or an emulation of the intrinsics, expanding them would take the compiler many minutes. */
#ifdef UNEXPANDED_KERNELS
#define INLINE static inline
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));

/* 1.5 × 2^23, whose last place is 1: adding it to a float rounds that to an integer, and adding a
 * small integer to its bits converts that to a float. */
#define ROUNDER 12582912.0F
#define ROUNDER_BITS 0x4B400000

INLINE vf vf_splat(float each) {
    return each - (vf){0};
}

INLINE vu vu_splat(uint32_t each) {
    return each + (vu){0};
}

INLINE vf vf_load(const void *from) {
    vf loaded;
    memcpy(&loaded, from, sizeof loaded);
    return loaded;
}

INLINE void vf_store(void *to, vf stored) {
    memcpy(to, &stored, sizeof stored);
}

INLINE vf vf_from_ints(vi ints) {
    return __builtin_convertvector(ints, vf);
}

/* Starts the page walks for rows that come a few sets after the `count` from `row` on. */
INLINE void row_list_announce(const RowList *list, uint32_t row, uint32_t count) {
    UNROLLED for (uint32_t i = 0; i < count; i++) {
        const uint8_t *later = row_list_at(list, row + 3 * count + i);
        __builtin_prefetch(later, 0, 2);
        __builtin_prefetch(later + list->format->bytes - 1, 0, 2);
    }
}

/* `mask` is the result of a comparison. */
INLINE vf vf_select(vi mask, vf if_true, vf if_false) {
    return (vf)((mask & (vi)if_true) | (~mask & (vi)if_false));
}

#endif
