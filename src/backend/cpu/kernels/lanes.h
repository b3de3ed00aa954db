/* The vector types of one kernel set. A file in sets/ defines LANES, includes this header, defines
 * the primitives that sets/scalar.c documents, and then includes table.h. */
#ifndef SNUG_BACKEND_CPU_KERNELS_LANES_H
#define SNUG_BACKEND_CPU_KERNELS_LANES_H

#include "backend/cpu/kernels.h"
#include "quant/blocks.h"

/* Kernels are specialised by forced inlining and unrolling with constant arguments. That is turned
 * off under sanitizers or emulated intrinsics, where compiling would take many minutes. */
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

/* ROUNDER is 1.5 × 2^23, whose last place is worth 1. Adding ROUNDER to a float rounds it to an
 * integer, and ROUNDER_BITS plus a small integer n are the bits of the float ROUNDER + n. */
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

/* Prefetches both ends of the rows three tiles after `row`, to start their TLB misses early. */
INLINE void row_list_prefetch(const RowList *list, uint32_t row, uint32_t count) {
    UNROLLED for (uint32_t i = 0; i < count; i++) {
        const uint8_t *later = row_list_at(list, row + 3 * count + i);
        __builtin_prefetch(later, 0, 2);
        __builtin_prefetch(later + list->format->bytes - 1, 0, 2);
    }
}

/* Chooses lane by lane. Each lane of `mask` is all ones or all zeros, as a comparison gives. */
INLINE vf vf_select(vi mask, vf if_true, vf if_false) {
    return (vf)((mask & (vi)if_true) | (~mask & (vi)if_false));
}

#endif
