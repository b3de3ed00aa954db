#include "tools/sparsify/algebra.h"

#include "base/size.h"

#define ALIGNMENT 64
#define TILE 16
/* Loops of this fixed length become vector instructions. */
#define LANES 8

void *carve(Carving *block, uint64_t bytes) {
    void *part = block->base ? block->base + block->bytes : NULL;
    block->bytes = size_add(block->bytes, size_round_up(bytes, ALIGNMENT));
    return part;
}

Matrix carve_matrix(Carving *block, uint32_t rows, uint32_t columns) {
    return (Matrix){carve(block, size_mul((uint64_t)rows * columns, sizeof(float))), rows, columns};
}

CpuBackend carve_backend(Carving *block, const CpuKernels *kernels, uint32_t threads,
                         uint32_t columns) {
    static const WeightType types[] = {TYPE_F32, TYPE_F16, TYPE_Q8_0};
    CpuScratchSize most = {0};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        RowFormat format;
        row_format_make(types[i], (uint32_t)size_round_up(columns, BLOCK_ROWS), 0, &format);
        const CpuScratchSize need = cpu_matmul_scratch(kernels, &format, BLOCK_ROWS);
        most.shared_bytes = size_max(most.shared_bytes, need.shared_bytes);
        most.thread_bytes = size_max(most.thread_bytes, need.thread_bytes);
    }
    CpuBackend cpu = {.kernels = kernels,
                      .thread_bytes = size_round_up(most.thread_bytes, ALIGNMENT)};
    cpu.shared_scratch = carve(block, most.shared_bytes);
    cpu.thread_scratch = carve(block, threads * cpu.thread_bytes);
    return cpu;
}

void product_stored(const CpuBackend *cpu, Matrix left, const RowFormat *format, const void *rows,
                    uint32_t count, float *out) {
    for (uint32_t first = 0; first < left.rows; first += BLOCK_ROWS) {
        const MatmulInput input = {.values = matrix_row(left, first),
                                   .tokens = (uint32_t)size_min(BLOCK_ROWS, left.rows - first),
                                   .path = left.rows == 1 ? MATMUL_FUSED : MATMUL_PANEL};
        cpu_matmul_prepare(cpu, format, &input);
        cpu_matmul(cpu, format, &input, rows, count, out + (uint64_t)first * count, count);
    }
}

Matrix product(const CpuBackend *cpu, Matrix left, Matrix right, float *out) {
    RowFormat format;
    row_format_make(TYPE_F32, right.columns, 0, &format);
    product_stored(cpu, left, &format, right.values, right.rows, out);
    return (Matrix){out, left.rows, right.rows};
}

typedef struct Transposition {
    Matrix from, to;
} Transposition;

static void transpose_strip(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const Transposition *job = argument;
    const Matrix from = job->from, to = job->to;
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

Matrix transpose(const CpuBackend *cpu, Matrix of, float *out) {
    Transposition job = {of, {NULL, of.columns, of.rows}};
    job.to.values = out;
    pool_run(cpu->pool, (uint32_t)size_div_up(of.columns, TILE), transpose_strip, &job);
    return job.to;
}

void add_gram(const CpuBackend *cpu, Matrix of, float *space, float *second_space, Matrix sums) {
    const Matrix turned = transpose(cpu, of, space);
    for (uint32_t first = 0; first < turned.rows; first += BLOCK_ROWS) {
        const uint32_t count = (uint32_t)size_min(BLOCK_ROWS, turned.rows - first);
        const Matrix part = product(cpu, matrix_rows(turned, first, count), turned, second_space);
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

/* Knuth's linear congruential generator, whose high bits are the good ones. */
uint32_t next_random(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)(*state >> 32);
}
