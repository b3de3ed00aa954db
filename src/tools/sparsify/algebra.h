/* Dense f32 linear algebra on the CPU back end's kernels. No result depends on the thread count. */
#ifndef SNUG_TOOLS_SPARSIFY_ALGEBRA_H
#define SNUG_TOOLS_SPARSIFY_ALGEBRA_H

#include "backend/cpu/cpu.h"

/* Matrix products process this many rows of their left operand at a time. */
#define BLOCK_ROWS 256

typedef struct Matrix {
    float *values;
    uint32_t rows, columns;
} Matrix;

static inline float *matrix_row(Matrix matrix, uint64_t row) {
    return matrix.values + row * matrix.columns;
}

static inline uint64_t matrix_size(Matrix matrix) {
    return (uint64_t)matrix.rows * matrix.columns;
}

static inline Matrix matrix_rows(Matrix matrix, uint32_t first, uint32_t count) {
    return (Matrix){matrix_row(matrix, first), count, matrix.columns};
}

float *bump_floats(Bump *bump, uint64_t count);
Matrix bump_matrix(Bump *bump, uint32_t rows, uint32_t columns);
/* Returns a back end with scratch for products over up to `columns` values, in F32, F16 or Q8_0. */
CpuBackend bump_backend(Bump *bump, uint32_t threads, uint32_t columns);

/* Computes out = left × rowsᵀ, where `rows` is `count` rows in `format`. */
void multiply_stored(const CpuBackend *cpu, Matrix left, const RowFormat *format, const void *rows,
                     uint32_t count, float *out);
/* Computes left × rightᵀ into `out`, and returns it as a matrix. */
Matrix multiply(const CpuBackend *cpu, Matrix left, Matrix right, float *out);
Matrix transpose(const CpuBackend *cpu, Matrix matrix, float *out);
/* Adds matrixᵀ × matrix to `sums`. `matrix` has at most BLOCK_ROWS rows, and each scratch buffer
 * must hold BLOCK_ROWS rows of the same width. */
void add_gram(const CpuBackend *cpu, Matrix matrix, float *scratch, float *second_scratch,
              Matrix sums);

float dot(const float *a, const float *b, uint32_t count);
/* Computes to += factor × from. */
void add_scaled(float *restrict to, float factor, const float *restrict from, uint64_t count);
void scale_values(float *values, float factor, uint64_t count);

/* Returns the next pseudo-random number. Seeds are fixed, so a command always writes one result. */
uint32_t next_random(uint64_t *state);

#endif
