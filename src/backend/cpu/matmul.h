/* The pieces of a matrix product that run on one thread, for ops that share out several at once. */
#ifndef SNUG_BACKEND_CPU_MATMUL_H
#define SNUG_BACKEND_CPU_MATMUL_H

#include "backend/cpu/kernels.h"

typedef struct MatmulJob {
    const MatmulKernel *kernel;
    const RowFormat *format;
    MatmulPath path;
    uint32_t tokens;
    uint8_t *slices; /* the prepared input */
    const uint8_t *rows;
    float *out;
    uint64_t out_stride;
} MatmulJob;

const MatmulKernel *matmul_kernel_for(const CpuKernels *kernels, const RowFormat *format,
                                      MatmulPath path);

/* One token's prepared input, on either path. */
uint64_t matmul_token_bytes(const CpuKernels *kernels, const RowFormat *format);

static inline uint8_t *matmul_slice(const MatmulJob *job, uint32_t column, uint32_t token) {
    const uint64_t index = (uint64_t)(column / PANEL_COLUMNS) * job->tokens + token;
    return job->slices + index * job->kernel->slice_bytes;
}

/* `order` is as in matmul_input. */
void matmul_prepare_token(const MatmulJob *job, uint32_t token, const float *values,
                          const uint32_t *order);

/* Rows `first` to `end` - 1 for every token, with a thread's scratch. */
void matmul_rows(const MatmulJob *job, uint32_t first, uint32_t end, uint8_t *scratch);

/* Rows as tasks that halve in size, so that few are needed for the threads to end together. */
typedef struct RowShares {
    uint64_t count;
    uint32_t step; /* a task starts at a multiple of this */
    uint32_t rounds, round_tasks;
} RowShares;

/* `bytes` counts the weights once for each token that meets them. */
RowShares row_shares_make(uint64_t count, uint32_t step, uint32_t round_tasks, uint64_t bytes);
uint64_t row_shares_start(const RowShares *shares, uint32_t task);

#endif
