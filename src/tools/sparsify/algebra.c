#include "tools/sparsify/algebra.h"

#include "base/size.h"

#define ALIGNMENT 64
#define TILE 16
/* Loops of this fixed length become vector instructions. */
#define LANES 8

void *carve(carving *block, uint64_t bytes) {
    void *part = block->base ? block->base + block->bytes : NULL;
    block->bytes = size_add(block->bytes, size_round_up(bytes, ALIGNMENT));
    return part;
}

matrix carve_matrix(carving *block, uint32_t rows, uint32_t columns) {
    return (matrix){carve(block, size_mul((uint64_t)rows * columns, sizeof(float))), rows, columns};
}

cpu carve_backend(carving *block, const cpu_kernels *kernels, uint32_t threads, uint32_t columns) {
    static const weight_type types[] = {TYPE_F32, TYPE_F16, TYPE_Q8_0};
    cpu_scratch_size most = {0};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        row_format format;
        row_format_make(types[i], (uint32_t)size_round_up(columns, BLOCK_ROWS), 0, &format);
        const cpu_scratch_size need = cpu_matmul_scratch(kernels, &format, BLOCK_ROWS);
        most.shared_bytes = size_max(most.shared_bytes, need.shared_bytes);
        most.thread_bytes = size_max(most.thread_bytes, need.thread_bytes);
    }
    cpu backend = {.kernels = kernels, .thread_bytes = size_round_up(most.thread_bytes, ALIGNMENT)};
    backend.shared_scratch = carve(block, most.shared_bytes);
    backend.thread_scratch = carve(block, threads * backend.thread_bytes);
    return backend;
}

void product_stored(const cpu *backend, matrix left, const row_format *format, const void *rows,
                    uint32_t count, float *out) {
    for (uint32_t first = 0; first < left.rows; first += BLOCK_ROWS) {
        const matmul_input input = {.values = matrix_row(left, first),
                                    .tokens = (uint32_t)size_min(BLOCK_ROWS, left.rows - first),
                                    .path = left.rows == 1 ? MATMUL_FUSED : MATMUL_PANEL};
        cpu_matmul_prepare(backend, format, &input);
        cpu_matmul(backend, format, &input, rows, count, out + (uint64_t)first * count, count);
    }
}

matrix product(const cpu *backend, matrix left, matrix right, float *out) {
    row_format format;
    row_format_make(TYPE_F32, right.columns, 0, &format);
    product_stored(backend, left, &format, right.values, right.rows, out);
    return (matrix){out, left.rows, right.rows};
}

typedef struct transposition {
    matrix from, to;
} transposition;

static void transpose_strip(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const transposition *job = argument;
    const matrix from = job->from, to = job->to;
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

matrix transpose(const cpu *backend, matrix of, float *out) {
    transposition job = {of, {NULL, of.columns, of.rows}};
    job.to.values = out;
    pool_run(backend->workers, (uint32_t)size_div_up(of.columns, TILE), transpose_strip, &job);
    return job.to;
}

void add_gram(const cpu *backend, matrix of, float *space, float *second_space, matrix sums) {
    const matrix turned = transpose(backend, of, space);
    for (uint32_t first = 0; first < turned.rows; first += BLOCK_ROWS) {
        const uint32_t count = (uint32_t)size_min(BLOCK_ROWS, turned.rows - first);
        const matrix part =
            product(backend, matrix_rows(turned, first, count), turned, second_space);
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
