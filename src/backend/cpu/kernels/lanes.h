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
typedef uint16_t vs __attribute__((vector_size(4 * LANES)));
typedef uint8_t vb __attribute__((vector_size(4 * LANES)));

/* Hides a pointer's value, so that what it points to is loaded here. Loaded any earlier, it would
 * push other values out of the registers. */
#define IN_MEMORY(pointer) __asm__ volatile("" : "+r"(pointer))

#define EACH_BYTE(byte) ((uint32_t)(byte)*0x01010101U)

/* The order in which a decoder gives a group's columns. The activations are permuted to match. */
typedef enum ColumnOrder {
    ORDER_PLAIN,
    ORDER_NIBBLES,    /* of every 8 columns, the even ones and then the odd ones */
    ORDER_BIT_PAIRS,  /* of every 16, each fourth column */
    ORDER_POINTS,     /* of all 32, each eighth column */
    ORDER_HALF_POINTS /* as ORDER_POINTS, with the first 16 columns kept apart from the rest */
} ColumnOrder;

/* The form of a type's decoded weights, which decides how activations are prepared for them. */
typedef struct InputForm {
    bool wide;     /* the weight codes use all 8 bits */
    bool offsets;  /* each part has an additive offset */
    uint8_t zero;  /* the zero point of the weight codes */
    uint8_t mins;  /* if set, every so many columns have an integer offset: see WeightMins */
    uint16_t part; /* columns under one weight scale: 16, 32 or the whole slice */
    uint16_t span; /* columns under one activation scale: 32 or the whole slice */
    ColumnOrder order;
} InputForm;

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

/* Chooses lane by lane. Each lane of `mask` is all ones or all zeros, as a comparison gives. */
INLINE vf vf_select(vi mask, vf if_true, vf if_false) {
    return (vf)((mask & (vi)if_true) | (~mask & (vi)if_false));
}

#endif
