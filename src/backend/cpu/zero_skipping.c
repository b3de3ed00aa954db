/* The ordinary matrix products of a ReLU FFN, without the work on neurons that are exactly zero. */
#include "backend/cpu/listed.h"

#include <string.h>

/* A square of this side is turned within L1. */
#define TURNED_SIDE 32
#define TURNED_TASK_COLUMNS 256

typedef struct turning {
    const row_format *format;
    const uint8_t *rows;
    uint8_t *held; /* the place of the first row's first value */
    uint32_t count, all_rows;
} turning;

static inline __attribute__((always_inline)) void turn_columns(const turning job, uint64_t first,
                                                               uint64_t end, uint64_t size) {
    for (uint64_t top = 0; top < job.count; top += TURNED_SIDE) {
        const uint64_t bottom = size_min(top + TURNED_SIDE, job.count);
        for (uint64_t column = first; column < end; column++) {
            for (uint64_t row = top; row < bottom; row++) {
                memcpy(job.held + (column * job.all_rows + row) * size,
                       job.rows + (row * job.format->columns + column) * size, size);
            }
        }
    }
}

static void turn_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const turning *job = argument;
    const uint64_t first = (uint64_t)task * TURNED_TASK_COLUMNS;
    const uint64_t end = size_min(first + TURNED_TASK_COLUMNS, job->format->columns);
    if (job->format->type == TYPE_F32) {
        turn_columns(*job, first, end, sizeof(float));
    } else {
        turn_columns(*job, first, end, sizeof(uint16_t));
    }
}

void cpu_hold_by_columns(pool *workers, const row_format *format, const void *rows, uint32_t first,
                         uint32_t count, uint32_t all_rows, void *held) {
    turning job = {format, rows, (uint8_t *)held + first * (format->bytes / format->columns), count,
                   all_rows};
    pool_run(workers, (uint32_t)size_div_up(format->columns, TURNED_TASK_COLUMNS), turn_task, &job);
}

void cpu_matmul_by_columns(const cpu *backend, const row_format *format, const matmul_input *input,
                           const void *held, uint32_t count, float *out, uint64_t out_stride) {
    row_format column;
    (void)row_format_make(format->type, count, 0, &column);
    for (uint64_t token = 0; token < input->tokens; token++) {
        memset(out + token * out_stride, 0, count * sizeof *out);
    }
    listed_add(backend, &(row_sum){.format = &column,
                                   .first_row = held,
                                   .factors = input->values,
                                   .count = format->columns,
                                   .tokens = input->tokens,
                                   .out = out,
                                   .out_stride = out_stride});
}

cpu_scratch_size cpu_matmul_gated_scratch(const cpu_kernels *kernels, const row_format *format,
                                          uint32_t tokens) {
    cpu_scratch_size size = cpu_matmul_scratch(kernels, format, tokens);
    size.thread_bytes = size_max(size.thread_bytes, listed_thread_bytes(kernels, format));
    return size;
}

typedef struct gated_product {
    const cpu *backend;
    matmul_job job;
    const float *gates;
    uint32_t count, task_rows;
} gated_product;

static void gated_task(void *argument, uint32_t task, uint32_t thread) {
    const gated_product *product = argument;
    const matmul_job *job = &product->job;
    const uint32_t first = task * product->task_rows;
    const uint32_t end = (uint32_t)size_min(first + product->task_rows, product->count);
    for (uint32_t token = 0; token < job->tokens; token++) {
        const float *gates = product->gates + token * job->out_stride;
        float *out = job->out + token * job->out_stride;
        const uint8_t *rows[LISTED_ROWS];
        uint32_t places[LISTED_ROWS];
        float sums[LISTED_ROWS];
        uint32_t count = 0;
        for (uint32_t row = first; row < end; row++) {
            out[row] = 0;
            places[count] = row;
            rows[count] = job->rows + row * job->format->bytes;
            count += !(gates[row] <= 0);
        }
        listed_multiply(product->backend, thread, job, token, rows, count, sums);
        for (uint32_t i = 0; i < count; i++) {
            out[places[i]] = sums[i]; // NOLINT(*.ArraySubscript): each counted place was set
        }
    }
}

void cpu_matmul_gated(const cpu *backend, const row_format *format, const matmul_input *input,
                      const void *rows, uint32_t count, const float *gates, float *out,
                      uint64_t out_stride) {
    gated_product product = {
        .backend = backend,
        .job = {.kernel = matmul_kernel_for(backend->kernels, format, MATMUL_FUSED),
                .format = format,
                .tokens = input->tokens,
                .slices = backend->shared_scratch,
                .rows = rows,
                .out_stride = out_stride},
        .gates = gates,
        .count = count,
        .task_rows = listed_task_rows(backend, count)};
    product.job.out = out;
    pool_run(backend->workers, (uint32_t)size_div_up(count, product.task_rows), gated_task,
             &product);
}
