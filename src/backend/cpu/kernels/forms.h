/* The forms of decoded weights. Types of one form share their prepared input and panel product.
 *
 * Types with blocks of 256 values take one activation scale for each block, and the others one for
 * every 32 values. That is what their quantisers were tuned with. */
#ifndef SNUG_BACKEND_CPU_KERNELS_FORMS_H
#define SNUG_BACKEND_CPU_KERNELS_FORMS_H

#include "backend/cpu/kernels/gemm_int8.h"

/* clang-format off */
/*         name                   part span zero       wide   offsets mins order */
QGEMM_FORM(FORM_CENTRED,          32,  32,  16,        false, false,  0,   ORDER_PLAIN)
QGEMM_FORM(FORM_Q4_0,             32,  32,  8,         false, false,  0,   ORDER_PLAIN)
QGEMM_FORM(FORM_OFFSETS,          32,  32,  16,        false, true,   0,   ORDER_PLAIN)
QGEMM_FORM(FORM_WIDE,             32,  32,  WIDE_ZERO, true,  false,  0,   ORDER_PLAIN)
QGEMM_FORM(FORM_HALVES,           16,  32,  16,        false, false,  0,   ORDER_PLAIN)
QGEMM_FORM(FORM_BITS,             32,  32,  1,         false, false,  0,   ORDER_POINTS)

QGEMM_FORM(FORM_INT2,             32,  32,  3,         false, false,  0,   ORDER_BIT_PAIRS)
QGEMM_FORM(FORM_INT4,             32,  32,  15,        false, false,  0,   ORDER_NIBBLES)
QGEMM_FORM(FORM_INT4_WIDE,        32,  32,  8,         false, true,   0,   ORDER_NIBBLES)
QGEMM_FORM(FORM_INT8,             32,  32,  WIDE_ZERO, true,  true,   0,   ORDER_PLAIN)

QGEMM_FORM(FORM_K_MINS,           32,  256, 0,         false, false,  32,  ORDER_PLAIN)
QGEMM_FORM(FORM_K_HALVES,         16,  256, 32,        false, false,  0,   ORDER_PLAIN)
QGEMM_FORM(FORM_K_WIDE,           32,  256, WIDE_ZERO, true,  false,  0,   ORDER_PLAIN)
QGEMM_FORM(FORM_TERNARY,          256, 256, 1,         false, false,  0,   ORDER_PLAIN)
QGEMM_FORM(FORM_POINTS,           32,  256, 16,        false, false,  0,   ORDER_POINTS)
QGEMM_FORM(FORM_HALF_POINTS,      16,  256, 16,        false, false,  0,   ORDER_HALF_POINTS)
QGEMM_FORM(FORM_WIDE_POINTS,      32,  256, WIDE_ZERO, true,  false,  0,   ORDER_POINTS)
QGEMM_FORM(FORM_WIDE_HALF_POINTS, 16,  256, WIDE_ZERO, true,  false,  0,   ORDER_HALF_POINTS)

/* With a byte dot product, Q2_K's and Q3_K's scales go into their codes. Without one, the parts stay
 * short, and Q5_K's become so, to keep their sums within int16. */
#ifdef HAS_BYTE_DOT
QGEMM_FORM(FORM_Q2_K,             256, 256, 0,         false, false,  16,  ORDER_PLAIN)
QGEMM_FORM(FORM_K_BYTES,          256, 256, WIDE_ZERO, true,  false,  0,   ORDER_PLAIN)
#else
QGEMM_FORM(FORM_Q2_K,             16,  256, 0,         false, false,  16,  ORDER_PLAIN)
QGEMM_FORM(FORM_K_HALF_MINS,      16,  256, 0,         false, false,  32,  ORDER_PLAIN)
#endif
/* clang-format on */

/* Replaces each 4-bit code by levels[code] + zero, for types with a non-linear code book. */
INLINE vu map_levels(vu codes, const int8_t levels[16], uint8_t zero) {
    uint8_t __attribute__((vector_size(16))) table;
    memcpy(&table, levels, sizeof table);
    table += zero;
    return vu_look_up(&table, codes);
}

#endif
