/* Instantiates every kernel over the including set's primitives, and defines its CpuKernels. */
#ifndef SNUG_BACKEND_CPU_KERNELS_TABLE_H
#define SNUG_BACKEND_CPU_KERNELS_TABLE_H

#include "backend/cpu/kernels/add_rows.h"
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/convolve.h"
#include "backend/cpu/kernels/decode_blocks.h"
#include "backend/cpu/kernels/decode_grids.h"
#include "backend/cpu/kernels/decode_grouped.h"
#include "backend/cpu/kernels/decode_k.h"
#include "backend/cpu/kernels/delta.h"
#include "backend/cpu/kernels/gemm_int16.h"
#include "backend/cpu/kernels/requantize.h"

#ifdef INT16_TOKENS
#define INT16_KERNELS                                                                              \
    [TYPE_F16] = &f16_kernel, [TYPE_BF16] = &bf16_kernel, [TYPE_F8_E4M3] = &f8_e4m3_kernel,        \
    [TYPE_F8_E5M2] = &f8_e5m2_kernel, [TYPE_F8_SCALED] = &f8_scaled_kernel
#else
#define INT16_KERNELS
#endif

#define SET_KERNELS                                                                                \
    .matmul = {[TYPE_F32] = &f32_kernel,                                                           \
               [TYPE_Q4_0] = &q4_0_kernel,                                                         \
               [TYPE_Q4_1] = &q4_1_kernel,                                                         \
               [TYPE_Q5_0] = &q5_0_kernel,                                                         \
               [TYPE_Q5_1] = &q5_1_kernel,                                                         \
               [TYPE_Q8_0] = &q8_0_kernel,                                                         \
               [TYPE_IQ4_NL] = &iq4_nl_kernel,                                                     \
               [TYPE_MXFP4] = &mxfp4_kernel,                                                       \
               [TYPE_Q2_K] = &q2_k_kernel,                                                         \
               [TYPE_Q3_K] = &q3_k_kernel,                                                         \
               [TYPE_Q4_K] = &q4_k_kernel,                                                         \
               [TYPE_Q5_K] = &q5_k_kernel,                                                         \
               [TYPE_Q6_K] = &q6_k_kernel,                                                         \
               [TYPE_IQ4_XS] = &iq4_xs_kernel,                                                     \
               [TYPE_NVFP4] = &nvfp4_kernel,                                                       \
               [TYPE_Q1_0] = &q1_0_kernel,                                                         \
               [TYPE_TQ1_0] = &tq1_0_kernel,                                                       \
               [TYPE_TQ2_0] = &tq2_0_kernel,                                                       \
               [TYPE_IQ1_S] = &iq1_s_kernel,                                                       \
               [TYPE_IQ1_M] = &iq1_m_kernel,                                                       \
               [TYPE_IQ2_XXS] = &iq2_xxs_kernel,                                                   \
               [TYPE_IQ2_XS] = &iq2_xs_kernel,                                                     \
               [TYPE_IQ2_S] = &iq2_s_kernel,                                                       \
               [TYPE_IQ3_XXS] = &iq3_xxs_kernel,                                                   \
               [TYPE_IQ3_S] = &iq3_s_kernel,                                                       \
               [TYPE_INT2] = &int2_kernel,                                                         \
               [TYPE_INT3] = &int3_kernel,                                                         \
               [TYPE_INT4] = &int4_kernel,                                                         \
               [TYPE_INT8] = &int8_kernel,                                                         \
               [TYPE_INT4_WIDE] = &int4_wide_kernel,                                               \
               INT16_KERNELS},                                                                     \
    .add_rows = add_rows, .attention = attention_kernel, .convolve = convolve_range,               \
    .delta_rule = delta_rule, .largest = row_max_abs, .norm = row_norm, .rotate = row_rotate,      \
    .activate = row_activate, .affine = row_affine, .scale = row_scale,                            \
    .accumulate = row_accumulate, .requantize = requantize_row

const CpuKernels SET_TABLE = {.name = SET_NAME, SET_KERNELS};

#endif
