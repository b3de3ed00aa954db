#include "backend/cpu/listed.h"

#include "quant/blocks.h"

#include <string.h>

#define TASKS_PER_THREAD 6
#define LEAST_TASK_ROWS 32
/* With many tokens, a task's part of the rows should stay in the caches from one to the next. */
#define CACHED_COLUMNS 1024

static bool reads_in_place(const CpuKernels *kernels, const MatmulKernel *kernel,
                           const RowFormat *format) {
    const bool unpacks = kernel == kernels->matmul[TYPE_F32] && format->type != TYPE_F32;
    return kernel->listed != NULL && !unpacks && format->columns % BLOCK_VALUES == 0;
}

uint64_t listed_thread_bytes(const CpuKernels *kernels, const RowFormat *format) {
    const MatmulKernel *kernel = matmul_kernel_for(kernels, format, MATMUL_FUSED);
    return reads_in_place(kernels, kernel, format)
               ? 0
               : size_round_up(kernel->fused_rows * format->bytes, CACHE_LINE);
}

void listed_multiply(const CpuBackend *cpu, uint32_t thread, const MatmulJob *job, uint32_t token,
                     const uint8_t *const *rows, uint32_t count, float *sums) {
    const MatmulKernel *kernel = job->kernel;
    const RowList list = {job->format, rows, count};
    const PreparedInput input = {matmul_slice(job, 0, token),
                                 (uint64_t)job->tokens * kernel->slice_bytes, 1};
    if (reads_in_place(cpu->kernels, kernel, job->format)) {
        kernel->listed(&list, &input, sums);
        return;
    }
    /* The other kernels want their rows an equal distance apart. */
    uint8_t *scratch = cpu_thread_scratch(cpu, thread);
    const uint64_t bytes = job->format->bytes;
    for (uint32_t first = 0; first < count; first += kernel->fused_rows) {
        _Alignas(CACHE_LINE) float set[2 * MAX_LANES];
        for (uint32_t i = 0; i < kernel->fused_rows; i++) {
            memcpy(scratch + i * bytes, row_list_at(&list, first + i), bytes);
        }
        kernel->fused(&(RowSet){job->format, scratch, bytes}, &input, set);
        memcpy(sums + first, set, size_min(count - first, kernel->fused_rows) * sizeof *set);
    }
}

uint32_t listed_task_rows(const CpuBackend *cpu, uint32_t count) {
    const uint64_t tasks = (uint64_t)pool_threads(cpu->pool) * TASKS_PER_THREAD;
    return (uint32_t)size_min(size_round_up(count / tasks + 1, LEAST_TASK_ROWS), LISTED_ROWS);
}

/* Threads share out columns and tokens, never rows, so each output has one order of terms. */
typedef struct SharedSum {
    const RowSum *sum;
    const CpuKernels *kernels;
    uint32_t slices, column_parts, token_parts;
} SharedSum;

static void add_for_token(const SharedSum *job, uint64_t token, uint32_t first, uint32_t columns) {
    const RowSum *sum = job->sum;
    const float *all = sum->factors + token * sum->count;
    for (uint32_t next = 0; next < sum->count;) {
        const uint8_t *rows[LISTED_ROWS];
        float factors[LISTED_ROWS];
        uint32_t count = 0;
        /* Which factors are 0 cannot be predicted, so nothing branches on it. */
        for (; next < sum->count && count < LISTED_ROWS; next++) {
            rows[count] = sum->rows ? sum->rows[next] : sum->first_row + next * sum->format->bytes;
            factors[count] = all[next];
            count += all[next] != 0;
        }
        job->kernels->add_rows(&(RowList){sum->format, rows, count}, factors, first, columns,
                               sum->out + token * sum->out_stride);
    }
}

static void add_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const SharedSum *job = argument;
    const uint64_t across = task / job->token_parts, down = task % job->token_parts;
    const uint64_t first = job->slices * across / job->column_parts * PANEL_COLUMNS;
    const uint64_t end = size_min(job->slices * (across + 1) / job->column_parts * PANEL_COLUMNS,
                                  job->sum->format->columns);
    const uint64_t tokens = job->sum->tokens;
    for (uint64_t token = tokens * down / job->token_parts;
         token < tokens * (down + 1) / job->token_parts; token++) {
        add_for_token(job, token, (uint32_t)first, (uint32_t)(end - first));
    }
}

void listed_add(const CpuBackend *cpu, const RowSum *sum) {
    const uint32_t threads = pool_threads(cpu->pool);
    const uint32_t columns = sum->format->columns;
    SharedSum job = {sum, cpu->kernels, (uint32_t)size_div_up(columns, PANEL_COLUMNS), 0, 0};
    job.column_parts = (uint32_t)(sum->tokens > threads ? size_div_up(columns, CACHED_COLUMNS)
                                                        : size_min(threads, job.slices));
    job.token_parts = (uint32_t)size_min(
        sum->tokens, size_div_up((uint64_t)threads * TASKS_PER_THREAD, job.column_parts));
    pool_run(cpu->pool, job.column_parts * job.token_parts, add_task, &job);
}
