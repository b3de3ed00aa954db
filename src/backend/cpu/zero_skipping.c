/* The ordinary matrix products of a ReLU FFN, without the work on neurons that are exactly zero. */
#include "backend/cpu/listed.h"

#include <string.h>

/* A square of this side is turned within L1. */
#define TURNED_SIDE 32
#define TURNED_TASK_COLUMNS 256

typedef struct Turning {
    const RowFormat *format;
    const uint8_t *rows;
    uint8_t *held; /* the place of the first row's first value */
    uint32_t count, all_rows;
} Turning;

static inline __attribute__((always_inline)) void turn_columns(const Turning job, uint64_t first,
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
    const Turning *job = argument;
    const uint64_t first = (uint64_t)task * TURNED_TASK_COLUMNS;
    const uint64_t end = size_min(first + TURNED_TASK_COLUMNS, job->format->columns);
    if (job->format->type == TYPE_F32) {
        turn_columns(*job, first, end, sizeof(float));
    } else {
        turn_columns(*job, first, end, sizeof(uint16_t));
    }
}

void cpu_hold_by_columns(Pool *pool, const RowFormat *format, const void *rows, uint32_t first,
                         uint32_t count, uint32_t all_rows, void *held) {
    Turning job = {format, rows, (uint8_t *)held + first * (format->bytes / format->columns), count,
                   all_rows};
    pool_run(pool, (uint32_t)size_div_up(format->columns, TURNED_TASK_COLUMNS), turn_task, &job);
}

void cpu_matmul_by_columns(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                           const void *held, uint32_t count, float *out, uint64_t out_stride) {
    RowFormat column;
    (void)row_format_make(format->type, count, 0, &column);
    for (uint64_t token = 0; token < input->tokens; token++) {
        memset(out + token * out_stride, 0, count * sizeof *out);
    }
    listed_add(cpu, &(RowSum){.format = &column,
                              .first_row = held,
                              .factors = input->values,
                              .count = format->columns,
                              .tokens = input->tokens,
                              .out = out,
                              .out_stride = out_stride});
}

CpuScratchSize cpu_matmul_gated_scratch(const CpuKernels *kernels, const RowFormat *format,
                                        uint32_t tokens) {
    CpuScratchSize size = cpu_matmul_scratch(kernels, format, tokens);
    size.thread_bytes = size_max(size.thread_bytes, listed_thread_bytes(kernels, format));
    return size;
}

typedef struct GatedProduct {
    const CpuBackend *cpu;
    MatmulJob job;
    const float *gates;
    uint32_t count, task_rows;
} GatedProduct;

static void gated_task(void *argument, uint32_t task, uint32_t thread) {
    const GatedProduct *product = argument;
    const MatmulJob *job = &product->job;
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
        listed_multiply(product->cpu, thread, job, token, rows, count, sums);
        for (uint32_t i = 0; i < count; i++) {
            out[places[i]] = sums[i]; // NOLINT(*.ArraySubscript): each counted place was set
        }
    }
}

void cpu_matmul_gated(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                      const void *rows, uint32_t count, const float *gates, float *out,
                      uint64_t out_stride) {
    GatedProduct product = {.cpu = cpu,
                            .job = {.kernel = matmul_kernel_for(cpu->kernels, format, MATMUL_FUSED),
                                    .format = format,
                                    .tokens = input->tokens,
                                    .slices = cpu->shared_scratch,
                                    .rows = rows,
                                    .out_stride = out_stride},
                            .gates = gates,
                            .count = count,
                            .task_rows = listed_task_rows(cpu, count)};
    product.job.out = out;
    pool_run(cpu->pool, (uint32_t)size_div_up(count, product.task_rows), gated_task, &product);
}
