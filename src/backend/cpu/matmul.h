/* Parts of a matmul that other CPU ops build on: experts, sparse FFNs and gated products. */
#ifndef SNUG_BACKEND_CPU_MATMUL_H
#define SNUG_BACKEND_CPU_MATMUL_H

#include "backend/cpu/kernels.h"

typedef struct Matmul {
    const MatmulKernel *kernel;
    bool uses_tiles;
    const RowFormat *format;
    uint32_t tokens;
    uint8_t *slices; /* prepared activations: [slices][tokens][slice_bytes] */
    const uint8_t *rows;
    float *out;
    uint64_t out_stride;
} Matmul;

const MatmulKernel *matmul_kernel_for(const CpuKernels *kernels, const RowFormat *format);

/* Returns a product whose `rows` and `out` are not set yet. */
static inline Matmul matmul_make(const CpuBackend *cpu, const RowFormat *format, uint32_t tokens,
                                 uint8_t *slices) {
    const MatmulKernel *kernel = matmul_kernel_for(cpu->kernels, format);
    return (Matmul){kernel, cpu->kernels->uses_tiles && kernel->multiply_tiles, format, tokens,
                    .slices = slices};
}

/* Returns the bytes of one token's prepared activations. */
uint64_t matmul_token_bytes(const CpuKernels *kernels, const RowFormat *format);

static inline uint8_t *matmul_slice(const Matmul *matmul, uint32_t column, uint32_t token) {
    const uint64_t index = (uint64_t)(column / PANEL_COLUMNS) * matmul->tokens + token;
    return matmul->slices + index * matmul->kernel->slice_bytes;
}

/* Prepares one token's activations. `order` is MatmulInput.column_order, or NULL. */
void matmul_prepare_token(const Matmul *matmul, uint32_t token, const float *values,
                          const uint32_t *order);

/* Computes rows [first, end) for every token, on the calling thread and in its `scratch`. */
void matmul_rows(const Matmul *matmul, uint32_t first, uint32_t end, uint8_t *scratch);

/* Runs `task` over `count` rows, in rounds of up to `round_tasks` ranges that shrink to balance the
 * threads. A range starts at a multiple of `step`. `bytes` measures the work: the size of the
 * weights times the number of tokens. */
void row_schedule_run(Pool *pool, uint64_t count, uint32_t step, uint32_t round_tasks,
                      uint64_t bytes, RangeTask *task, void *context);

/* ---- Products with a subset of the rows, in sparse.c. No other row is read. ---- */

/* The longest list of rows that a thread builds on its stack. */
#define MAX_LIST_ROWS 512

/* Computes one token's dot product with each listed row, equal to cpu_matmul's bit for bit. */
void sparse_matvec(const Matmul *matmul, uint32_t token, const uint8_t *const *rows, uint32_t count,
                   float *sums);

/* Shares `count` rows among the threads, in ranges of at most MAX_LIST_ROWS. */
void sparse_run_rows(const CpuBackend *cpu, uint32_t count, RangeTask *task, void *context);

/* out[token] += the sum over i, rising, of factors[token][i] × row i, skipping factors of 0. */
typedef struct RowSum {
    const RowFormat *format;
    const uint8_t *const *rows; /* NULL if the rows are contiguous from `first_row` */
    const uint8_t *first_row;
    const float *factors; /* [tokens][count] */
    uint32_t count, tokens;
    float *out;
    uint64_t out_stride;
} RowSum;

void sparse_add_rows(const CpuBackend *cpu, const RowSum *sum);

#endif
