/* Dense f32 algebra on the CPU back end's kernels. No result depends on the number of threads. */
#ifndef SNUG_TOOLS_SPARSIFY_ALGEBRA_H
#define SNUG_TOOLS_SPARSIFY_ALGEBRA_H

#include "backend/cpu/cpu.h"

/* Products work through this many rows of their left side at a time. */
#define BLOCK_ROWS 256

typedef struct Matrix {
    float *values;
    uint32_t rows, columns;
} Matrix;

static inline float *matrix_row(Matrix of, uint64_t row) {
    return of.values + row * of.columns;
}

static inline uint64_t matrix_size(Matrix of) {
    return (uint64_t)of.rows * of.columns;
}

static inline Matrix matrix_rows(Matrix of, uint32_t first, uint32_t count) {
    return (Matrix){matrix_row(of, first), count, of.columns};
}

/* Cuts one allocation into parts. With a NULL `base` it only adds up their sizes, so the code that
 * lays a block out also plans it. */
typedef struct Carving {
    uint8_t *base;
    uint64_t bytes;
} Carving;

void *carve(Carving *block, uint64_t bytes);
Matrix carve_matrix(Carving *block, uint32_t rows, uint32_t columns);
/* A back end whose scratch serves products over up to `columns` values, in any stored type. */
CpuBackend carve_backend(Carving *block, const CpuKernels *kernels, uint32_t threads,
                         uint32_t columns);

/* out = left × rowsᵀ, for `count` stored rows. */
void product_stored(const CpuBackend *cpu, Matrix left, const RowFormat *format, const void *rows,
                    uint32_t count, float *out);
/* left × rightᵀ, in `out`. */
Matrix product(const CpuBackend *cpu, Matrix left, Matrix right, float *out);
Matrix transpose(const CpuBackend *cpu, Matrix of, float *out);
/* sums += ofᵀ × of, for at most BLOCK_ROWS rows. Both spaces hold BLOCK_ROWS such rows. */
void add_gram(const CpuBackend *cpu, Matrix of, float *space, float *second_space, Matrix sums);

float dot(const float *a, const float *b, uint32_t count);
/* to += factor × from */
void add_scaled(float *restrict to, float factor, const float *restrict from, uint64_t count);
void scale_values(float *values, float factor, uint64_t count);

/* The next number of a fixed sequence, so that the same command writes the same file. */
uint32_t next_random(uint64_t *state);

#endif
