#include "tools/sparsify/algebra.h"

#include "base/size.h"

#define ALIGNMENT 64
#define TILE 16
/* The compiler vectorises loops of this fixed length. */
#define LANES 8

float *bump_floats(Bump *bump, uint64_t count) {
    return bump_alloc(bump, size_mul(count, sizeof(float)));
}

Matrix bump_matrix(Bump *bump, uint32_t rows, uint32_t columns) {
    return (Matrix){bump_floats(bump, (uint64_t)rows * columns), rows, columns};
}

CpuBackend bump_backend(Bump *bump, uint32_t threads, uint32_t columns) {
    static const WeightType types[] = {TYPE_F32, TYPE_F16, TYPE_Q8_0};
    const uint32_t padded_columns = (uint32_t)size_round_up(columns, BLOCK_ROWS);
    CpuBackend cpu = {.kernels = cpu_kernels_find(NULL)};
    uint64_t shared_bytes = 0;
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        const RowFormat format = row_format_of(types[i], padded_columns);
        const CpuScratchSize need = cpu_matmul_scratch(cpu.kernels, &format, BLOCK_ROWS);
        shared_bytes = size_max(shared_bytes, need.shared_bytes);
        cpu.thread_bytes = size_max(cpu.thread_bytes, size_round_up(need.thread_bytes, ALIGNMENT));
    }
    cpu.shared_scratch = bump_alloc(bump, shared_bytes);
    cpu.thread_scratch = bump_alloc(bump, threads * cpu.thread_bytes);
    return cpu;
}

void multiply_stored(const CpuBackend *cpu, Matrix left, const RowFormat *format, const void *rows,
                     uint32_t count, float *out) {
    for (uint32_t first = 0; first < left.rows; first += BLOCK_ROWS) {
        const MatmulInput input = {.values = matrix_row(left, first),
                                   .tokens = (uint32_t)size_min(BLOCK_ROWS, left.rows - first)};
        cpu_matmul_prepare(cpu, format, &input);
        cpu_matmul(cpu, format, &input, rows, count, out + (uint64_t)first * count, count);
    }
}

Matrix multiply(const CpuBackend *cpu, Matrix left, Matrix right, float *out) {
    const RowFormat format = row_format_of(TYPE_F32, right.columns);
    multiply_stored(cpu, left, &format, right.values, right.rows, out);
    return (Matrix){out, left.rows, right.rows};
}

/* `argument` is a pair of matrices. Fills rows [first, end) of the second from the first. */
static void transpose_strip(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    const Matrix from = ((const Matrix *)argument)[0], to = ((const Matrix *)argument)[1];
    for (uint32_t tile = 0; tile < from.rows; tile += TILE) {
        const uint32_t tile_end = (uint32_t)size_min(tile + TILE, from.rows);
        for (uint64_t row = first; row < end; row++) {
            for (uint32_t column = tile; column < tile_end; column++) {
                matrix_row(to, row)[column] = matrix_row(from, column)[row];
            }
        }
    }
}

Matrix transpose(const CpuBackend *cpu, Matrix matrix, float *out) {
    Matrix pair[] = {matrix, {out, matrix.columns, matrix.rows}};
    cpu_run_ranges(cpu->pool, matrix.columns, TILE, transpose_strip, pair);
    return pair[1];
}

void add_gram(const CpuBackend *cpu, Matrix matrix, float *scratch, float *second_scratch,
              Matrix sums) {
    const Matrix transposed = transpose(cpu, matrix, scratch);
    for (uint32_t first = 0; first < transposed.rows; first += BLOCK_ROWS) {
        const uint32_t count = (uint32_t)size_min(BLOCK_ROWS, transposed.rows - first);
        const Matrix part =
            multiply(cpu, matrix_rows(transposed, first, count), transposed, second_scratch);
        add_scaled(matrix_row(sums, first), 1, part.values, matrix_size(part));
    }
}

float dot(const float *a, const float *b, uint32_t count) {
    float sums[LANES] = {0}, total = 0;
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        for (size_t lane = 0; lane < LANES; lane++) {
            sums[lane] += a[i + lane] * b[i + lane];
        }
    }
    for (; i < count; i++) {
        total += a[i] * b[i];
    }
    for (size_t lane = 0; lane < LANES; lane++) {
        total += sums[lane];
    }
    return total;
}

void add_scaled(float *restrict to, float factor, const float *restrict from, uint64_t count) {
    uint64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        for (size_t lane = 0; lane < LANES; lane++) {
            to[i + lane] += factor * from[i + lane];
        }
    }
    for (; i < count; i++) {
        to[i] += factor * from[i];
    }
}

void scale_values(float *values, float factor, uint64_t count) {
    for (uint64_t i = 0; i < count; i++) {
        values[i] *= factor;
    }
}

/* This is Knuth's linear congruential generator, whose high bits are the most random. */
uint32_t next_random(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)(*state >> 32);
}
