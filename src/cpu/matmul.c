/* Matrix products: shares rows and tokens out among threads, and blocks them for the caches. */
#include "cpu/kernels.h"

#include <string.h>

/* A thread's sums for this many tokens stay in L2 while it walks along a panel's rows. */
#define PASS_TOKENS 512
/* Fewer tokens than this do not pay for unpacking a panel again on another thread. */
#define MIN_PASS_TOKENS 48
/* Tokens multiplied between two bursts of prefetches: a multiple of every set's tile. */
#define BURST_TOKENS 12
#ifndef TASKS_PER_THREAD
#define TASKS_PER_THREAD 8
#endif
/* Smaller tasks cost more to hand out than to do. */
#define MIN_TASK_BYTES 32768
#define MIN_TASK_VALUES 16384

typedef struct matmul_job {
    const cpu *backend;
    const matmul_kernel *kernel;
    const row_format *format;
    const matmul_input *input;
    const uint8_t *rows;
    uint32_t count;
    float *out;
    uint64_t out_stride;
    uint32_t task_rows, task_tokens;
} matmul_job;

static const matmul_kernel *kernel_for(const cpu_kernels *kernels, const row_format *format) {
    const matmul_kernel *own = kernels->matmul[format->type];
    return own && row_format_is_regular(format) ? own : kernels->matmul[TYPE_F32];
}

static uint32_t span_from(uint32_t first, uint32_t end, uint32_t most) {
    return (uint32_t)size_min(end - first, most);
}

static uint8_t *slice_at(const matmul_job *job, uint32_t column, uint32_t token) {
    const uint64_t index = (uint64_t)(column / PANEL_COLUMNS) * job->input->tokens + token;
    return job->backend->shared_scratch + index * job->kernel->slice_bytes;
}

cpu_scratch_size cpu_matmul_scratch(const cpu_kernels *kernels, const row_format *format,
                                    uint32_t tokens) {
    const matmul_kernel *kernel = kernel_for(kernels, format);
    const uint64_t slices = size_div_up(format->columns, PANEL_COLUMNS) * tokens;
    const uint64_t sums = size_min(tokens, PASS_TOKENS) * PANEL_ROWS * sizeof(float);
    return (cpu_scratch_size){size_round_up(size_mul(slices, kernel->slice_bytes), CACHE_LINE),
                              kernel->panel_bytes + sums};
}

bool cpu_matmul_shares_input(const cpu_kernels *kernels, const row_format *a, const row_format *b,
                             matmul_path path) {
    (void)path; /* both paths read the same form */
    return a->columns == b->columns &&
           memcmp(&kernel_for(kernels, a)->form, &kernel_for(kernels, b)->form,
                  sizeof(input_form)) == 0;
}

/* ---- Preparing the input ---- */

static void prepare_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const matmul_job *job = argument;
    const uint32_t columns = job->format->columns;
    const uint32_t *order = job->input->column_order;
    const uint32_t first = task * job->task_tokens;
    const uint32_t end = first + span_from(first, job->input->tokens, job->task_tokens);
    float gathered[PANEL_COLUMNS];
    for (uint32_t token = first; token < end; token++) {
        const float *values = job->input->values + (uint64_t)token * columns;
        for (uint32_t column = 0; column < columns; column += PANEL_COLUMNS) {
            const uint32_t count = span_from(column, columns, PANEL_COLUMNS);
            for (uint32_t i = 0; order && i < count; i++) {
                gathered[i] = values[order[column + i]];
            }
            job->kernel->prepare(order ? gathered : values + column, count,
                                 slice_at(job, column, token));
        }
    }
}

void cpu_matmul_prepare(const cpu *backend, const row_format *format, const matmul_input *input) {
    matmul_job job = {.backend = backend,
                      .kernel = kernel_for(backend->kernels, format),
                      .format = format,
                      .input = input,
                      .task_tokens = (uint32_t)size_div_up(MIN_TASK_VALUES, format->columns)};
    pool_run(backend->workers, (uint32_t)size_div_up(input->tokens, job.task_tokens), prepare_task,
             &job);
}

/* ---- The fused path ---- */

/* The first `kept` rows of a set, which are `row_step` rows apart from `row` on. */
static void fuse_set(const matmul_job *job, uint32_t row, uint32_t row_step, uint32_t kept,
                     uint32_t next_row) {
    const matmul_kernel *kernel = job->kernel;
    const uint64_t bytes = job->format->bytes;
    const uint32_t tokens = job->input->tokens;
    const row_set set = {job->format, job->rows + row * bytes, row_step * bytes,
                         job->rows + next_row * bytes};
    _Alignas(CACHE_LINE) float sums[FUSED_TOKENS * MAX_LANES];
    for (uint32_t first = 0; first < tokens; first += FUSED_TOKENS) {
        const prepared_input input = {slice_at(job, 0, first),
                                      (uint64_t)tokens * kernel->slice_bytes,
                                      span_from(first, tokens, FUSED_TOKENS)};
        kernel->fused(&set, &input, sums);
        for (uint32_t token = 0; token < input.tokens; token++) {
            float *out = job->out + (first + token) * job->out_stride + row;
            for (uint64_t i = 0; i < kept; i++) {
                out[i * row_step] = sums[(uint64_t)token * kernel->fused_rows + i];
            }
        }
    }
}

static void fuse_rows(const matmul_job *job, uint32_t row, uint32_t end) {
    const uint32_t size = job->kernel->fused_rows;
#ifdef DIST
    uint32_t step = (end - row) / size;
    if (step > 1 && step * job->format->bytes % 1024 == 0) step--;
    for (uint32_t i = 0; i < step; i++) fuse_set(job, row + i, step, size, row + i + 1);
    row += step * size;
#endif
    for (; end - row >= size; row += size) {
        fuse_set(job, row, 1, size, end - row >= 2 * size ? row + size : row);
    }
    for (; row < end; row++) {
        fuse_set(job, row, 0, 1, row);
    }
}

static void fused_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const matmul_job *job = argument;
    const uint32_t first = task * job->task_rows;
    fuse_rows(job, first, first + span_from(first, job->count, job->task_rows));
}

static void run_fused(matmul_job *job) {
    const uint64_t tasks = (uint64_t)pool_threads(job->backend->workers) * TASKS_PER_THREAD;
    const uint64_t rows = size_max(size_div_up(job->count, tasks),
                                   MIN_TASK_BYTES / job->format->bytes / job->input->tokens);
    job->task_rows = (uint32_t)size_round_up(rows, MAX_LANES);
    pool_run(job->backend->workers, (uint32_t)size_div_up(job->count, job->task_rows), fused_task,
             job);
}

/* ---- The panel path ---- */

/* PANEL_ROWS rows or fewer, against the tokens of one pass. */
typedef struct panel_pass {
    row_set set;
    uint32_t rows, first_token, tokens;
    uint8_t *panel;
    float (*sums)[PANEL_ROWS];
    float *out;
} panel_pass;

/* Inlined, or the compiler finds that it has no effect and drops the calls. */
static inline __attribute__((always_inline)) void prefetch_rows(const void *first, uint64_t stride, uint64_t rows, uint64_t bytes) {
    for (uint64_t row = 0; row < rows; row++) {
        for (uint64_t at = 0; at < bytes; at += CACHE_LINE) {
            __builtin_prefetch((const uint8_t *)first + row * stride + at, 0, 2);
        }
    }
}

static void write_sums(const matmul_job *job, const panel_pass *pass, uint32_t first,
                       uint32_t count) {
    for (uint64_t token = first; token < first + count; token++) {
        float *out = pass->out + token * job->out_stride;
        if (pass->rows == PANEL_ROWS) { /* a fixed size is copied inline */
            memcpy(out, pass->sums[token], sizeof *pass->sums);
        } else {
            memcpy(out, pass->sums[token], pass->rows * sizeof *out);
        }
    }
}

/* Memory is touched a little at a time between the products, so that the two overlap: the weights
 * of the next panel, or with the last panel the outputs. */
static void multiply_panel(const matmul_job *job, const panel_pass *pass, uint32_t column) {
    const row_format *format = job->format;
    const uint32_t columns = span_from(column, format->columns, PANEL_COLUMNS);
    const bool last = column + columns == format->columns;
    const uint64_t next = format->bytes * (column + columns) / format->columns;
    const uint64_t next_bytes =
        size_min(format->bytes * PANEL_COLUMNS / format->columns, format->bytes - next);
    const uint32_t burst_rows =
        (uint32_t)size_div_up(pass->rows, size_div_up(pass->tokens, BURST_TOKENS));

    job->kernel->pack(&pass->set, pass->rows, column, columns, pass->panel);
    for (uint32_t token = 0, row = 0; token < pass->tokens; token += BURST_TOKENS) {
        const uint32_t tokens = span_from(token, pass->tokens, BURST_TOKENS);
        const uint32_t rows = span_from(row, pass->rows, burst_rows);
        if (last) {
            prefetch_rows(pass->out + token * job->out_stride, job->out_stride * sizeof(float),
                          tokens, pass->rows * sizeof(float));
        } else {
            prefetch_rows(pass->set.first + row * format->bytes + next, format->bytes, rows,
                          next_bytes);
        }
        row += rows;
        job->kernel->multiply(pass->panel, columns, slice_at(job, column, pass->first_token + token),
                              tokens, pass->sums[token]);
        if (last) {
            write_sums(job, pass, token, tokens);
        }
    }
}

static void panel_task(void *argument, uint32_t task, uint32_t thread) {
    const matmul_job *job = argument;
    const uint32_t panels = (uint32_t)size_div_up(job->count, PANEL_ROWS);
    const uint32_t row = task % panels * PANEL_ROWS;
    const uint32_t first = task / panels * job->task_tokens;
    const uint8_t *stored = job->rows + row * job->format->bytes;
    uint8_t *scratch = cpu_thread_scratch(job->backend, thread);
    const panel_pass pass = {.set = {job->format, stored, job->format->bytes, stored},
                             .rows = span_from(row, job->count, PANEL_ROWS),
                             .first_token = first,
                             .tokens = span_from(first, job->input->tokens, job->task_tokens),
                             .panel = scratch,
                             .sums = (void *)(scratch + job->kernel->panel_bytes),
                             .out = job->out + first * job->out_stride + row};
    memset(pass.sums, 0, pass.tokens * sizeof *pass.sums);
    if (pass.rows < PANEL_ROWS) {
        memset(pass.panel, 0, job->kernel->panel_bytes); /* stale subnormals would be slow */
    }
    for (uint32_t column = 0; column < job->format->columns; column += PANEL_COLUMNS) {
        multiply_panel(job, &pass, column);
    }
}

static void run_panels(matmul_job *job) {
    const uint32_t tokens = job->input->tokens;
    const uint64_t panels = size_div_up(job->count, PANEL_ROWS);
    const uint64_t tasks = (uint64_t)pool_threads(job->backend->workers) * TASKS_PER_THREAD / 2;
    const uint64_t passes =
        size_max(size_div_up(tokens, PASS_TOKENS),
                 size_min(size_div_up(tasks, panels), tokens / MIN_PASS_TOKENS));
    job->task_tokens =
        (uint32_t)size_min(size_round_up(size_div_up(tokens, passes), BURST_TOKENS), PASS_TOKENS);
    pool_run(job->backend->workers, (uint32_t)(panels * size_div_up(tokens, job->task_tokens)),
             panel_task, job);
}

void cpu_matmul(const cpu *backend, const row_format *format, const matmul_input *input,
                const void *rows, uint32_t count, float *out, uint64_t out_stride) {
    matmul_job job = {.backend = backend,
                      .kernel = kernel_for(backend->kernels, format),
                      .format = format,
                      .input = input,
                      .rows = rows,
                      .count = count,
                      .out_stride = out_stride};
    job.out = out;
    if (count == 0 || input->tokens == 0) {
        return;
    }
    if (input->path == MATMUL_FUSED) {
        run_fused(&job);
        return;
    }
    job.count -= count % job.kernel->panel_row_step;
    if (job.count > 0) {
        run_panels(&job);
    }
    fuse_rows(&job, job.count, count);
}
