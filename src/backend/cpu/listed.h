/* Products with only some rows of a matrix. They never read any other row. */
#ifndef SNUG_BACKEND_CPU_LISTED_H
#define SNUG_BACKEND_CPU_LISTED_H

#include "backend/cpu/matmul.h"

/* The most rows that a thread lists at once. */
#define LISTED_ROWS 512

/* The scratch of a thread that calls listed_multiply. */
uint64_t listed_thread_bytes(const CpuKernels *kernels, const RowFormat *format);

/* One of the job's tokens times each row, with the bits of MATMUL_FUSED. */
void listed_multiply(const CpuBackend *cpu, uint32_t thread, const MatmulJob *job, uint32_t token,
                     const uint8_t *const *rows, uint32_t count, float *sums);

/* How many of `count` rows each task takes: at most LISTED_ROWS. */
uint32_t listed_task_rows(const CpuBackend *cpu, uint32_t count);

/* out[token] += the sum over i, rising, of factors[token][i] × row i, skipping factors of 0. */
typedef struct RowSum {
    const RowFormat *format;
    const uint8_t *const *rows; /* or NULL, and then they follow each other from `first_row` */
    const uint8_t *first_row;
    const float *factors; /* `count` for each token */
    uint32_t count, tokens;
    float *out;
    uint64_t out_stride;
} RowSum;

void listed_add(const CpuBackend *cpu, const RowSum *sum);

#endif
