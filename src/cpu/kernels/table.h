/* The table of a set, once its primitives are defined. */
#ifndef SNUG_CPU_KERNELS_TABLE_H
#define SNUG_CPU_KERNELS_TABLE_H

#include "cpu/kernels/attend.h"
#include "cpu/kernels/floats.h"
#include "cpu/kernels/rowwise.h"

const cpu_kernels SET_TABLE = {
    .name = SET_NAME,
    .matmul =
        {
            [TYPE_F32] = &f32_kernel,
            [TYPE_F16] = &f16_kernel,
            [TYPE_BF16] = &bf16_kernel,
        },
    .store_key = cache_store_key,
    .store_value = cache_store_value,
    .attend = attend_page,
    .merge = attend_merge,
    .norm = row_norm,
    .rotate = row_rotate,
    .activate = row_activate,
    .affine = row_affine,
};

#endif
