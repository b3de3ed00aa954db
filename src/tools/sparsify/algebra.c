#include "tools/sparsify/algebra.h"

#include "base/size.h"
#include "tools/convert/row_converter.h"

#define ALIGNMENT 64
#define TILE 16
/* The compiler vectorises loops of this fixed length. */
#define LANES 8

void *bump_alloc(Bump *bump, uint64_t bytes) {
    void *part = bump->base ? bump->base + bump->bytes : NULL;
    bump->bytes = size_add(bump->bytes, size_round_up(bytes, ALIGNMENT));
    return part;
}

float *bump_floats(Bump *bump, uint64_t count) {
    return bump_alloc(bump, size_mul(count, sizeof(float)));
}

Matrix bump_matrix(Bump *bump, uint32_t rows, uint32_t columns) {
    return (Matrix){bump_floats(bump, (uint64_t)rows * columns), rows, columns};
}

CpuBackend bump_backend(Bump *bump, const CpuKernels *kernels, uint32_t threads, uint32_t columns) {
    static const WeightType types[] = {TYPE_F32, TYPE_F16, TYPE_Q8_0};
    CpuScratchSize largest = {0};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        RowFormat format;
        row_format_make(types[i], (uint32_t)size_round_up(columns, BLOCK_ROWS), 0, &format);
        const CpuScratchSize need = cpu_matmul_scratch(kernels, &format, BLOCK_ROWS);
        largest.shared_bytes = size_max(largest.shared_bytes, need.shared_bytes);
        largest.thread_bytes = size_max(largest.thread_bytes, need.thread_bytes);
    }
    CpuBackend cpu = {.kernels = kernels,
                      .thread_bytes = size_round_up(largest.thread_bytes, ALIGNMENT)};
    cpu.shared_scratch = bump_alloc(bump, largest.shared_bytes);
    cpu.thread_scratch = bump_alloc(bump, threads * cpu.thread_bytes);
    return cpu;
}

void multiply_stored(const CpuBackend *cpu, Matrix left, const RowFormat *format, const void *rows,
                     uint32_t count, float *out) {
    for (uint32_t first = 0; first < left.rows; first += BLOCK_ROWS) {
        const MatmulInput input = {.values = matrix_row(left, first),
                                   .tokens = (uint32_t)size_min(BLOCK_ROWS, left.rows - first),
                                   .path = left.rows == 1 ? MATMUL_FUSED : MATMUL_PANEL};
        cpu_matmul_prepare(cpu, format, &input);
        cpu_matmul(cpu, format, &input, rows, count, out + (uint64_t)first * count, count);
    }
}

Matrix multiply(const CpuBackend *cpu, Matrix left, Matrix right, float *out) {
    const RowFormat format = f32_row_format(right.columns);
    multiply_stored(cpu, left, &format, right.values, right.rows, out);
    return (Matrix){out, left.rows, right.rows};
}

typedef struct Transposition {
    Matrix from, to;
} Transposition;

static void transpose_strip(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const Transposition *transposition = argument;
    const Matrix from = transposition->from, to = transposition->to;
    const uint32_t first = task * TILE, end = (uint32_t)size_min(first + TILE, to.rows);
    for (uint32_t tile = 0; tile < from.rows; tile += TILE) {
        const uint32_t tile_end = (uint32_t)size_min(tile + TILE, from.rows);
        for (uint32_t row = first; row < end; row++) {
            for (uint32_t column = tile; column < tile_end; column++) {
                matrix_row(to, row)[column] = matrix_row(from, column)[row];
            }
        }
    }
}

Matrix transpose(const CpuBackend *cpu, Matrix matrix, float *out) {
    Transposition transposition = {matrix, {NULL, matrix.columns, matrix.rows}};
    transposition.to.values = out;
    pool_run(cpu->pool, (uint32_t)size_div_up(matrix.columns, TILE), transpose_strip,
             &transposition);
    return transposition.to;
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
