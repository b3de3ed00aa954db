/* Matrix products: shares rows and tokens out among threads, and blocks them for the caches. */
#include "cpu/kernels.h"

#include <string.h>

/* While a thread walks along a panel's rows, this many tokens' sums stay in L2, and their inputs in
 * L3. */
#define PASS_TOKENS 264
/* Fewer tokens than this do not pay for unpacking a panel again on another thread. */
#define MIN_PASS_TOKENS 48
/* Tokens multiplied between two bursts of prefetches: a multiple of every set's tile. */
#define BURST_TOKENS 24
#define PANEL_TASKS_PER_THREAD 4
/* Up to this many tokens, multiplying blocks as they are decoded beats writing a panel. */
#define UNPACKED_TOKENS 8
/* The tasks of a fused product halve in size this often, so that few are needed to end together. */
#define HALVINGS 4
/* Sets of rows whose outputs are written together; no fewer than the rows of a set. */
#define RUN_SETS MAX_LANES
/* Rows that lie a multiple of this apart compete for the same few cache sets. */
#define ALIASING_BYTES 1024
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
    uint32_t task_tokens;
    uint32_t rounds, round_tasks;
} matmul_job;

static const matmul_kernel *kernel_for(const cpu_kernels *kernels, const row_format *format,
                                       matmul_path path) {
    const matmul_kernel *own = kernels->matmul[format->type];
    if (!own || !row_format_is_regular(format)) {
        return kernels->matmul[TYPE_F32];
    }
    const matmul_kernel *decoding = kernels->decoding[format->type];
    return decoding && path == MATMUL_FUSED && format->columns >= PANEL_COLUMNS ? decoding : own;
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
    const matmul_kernel *kernel = kernel_for(kernels, format, MATMUL_PANEL);
    const uint64_t slice_bytes =
        size_max(kernel->slice_bytes, kernel_for(kernels, format, MATMUL_FUSED)->slice_bytes);
    const uint64_t slices = size_div_up(format->columns, PANEL_COLUMNS) * tokens;
    const uint64_t sums = size_min(tokens, PASS_TOKENS) * PANEL_ROWS * sizeof(float);
    return (cpu_scratch_size){size_round_up(size_mul(slices, slice_bytes), CACHE_LINE),
                              kernel->panel_bytes + sums};
}

bool cpu_matmul_shares_input(const cpu_kernels *kernels, const row_format *a, const row_format *b,
                             matmul_path path) {
    return a->columns == b->columns &&
           kernel_for(kernels, a, path)->prepare == kernel_for(kernels, b, path)->prepare;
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
                      .kernel = kernel_for(backend->kernels, format, input->path),
                      .format = format,
                      .input = input,
                      .task_tokens = (uint32_t)size_div_up(MIN_TASK_VALUES, format->columns)};
    pool_run(backend->workers, (uint32_t)size_div_up(input->tokens, job.task_tokens), prepare_task,
             &job);
}

/* ---- The fused path ---- */

/* `count` sets from `row` on, each a row after the last. The first `kept` rows of a set are wanted,
 * and they are `row_step` rows apart. Outputs are written in runs, since those of different tokens
 * and rows tend to push each other out of the cache. */
static void fuse_sets(const matmul_job *job, uint32_t row, uint32_t count, uint32_t row_step,
                      uint32_t kept) {
    const matmul_kernel *kernel = job->kernel;
    const uint64_t bytes = job->format->bytes;
    const uint32_t tokens = job->input->tokens;
    _Alignas(CACHE_LINE) float sums[RUN_SETS][FUSED_TOKENS * MAX_LANES + MAX_LANES];
    for (uint32_t first = 0; first < tokens; first += FUSED_TOKENS) {
        const prepared_input input = {slice_at(job, 0, first),
                                      (uint64_t)tokens * kernel->slice_bytes,
                                      span_from(first, tokens, FUSED_TOKENS)};
        for (uint32_t set = 0; set < count; set++) {
            kernel->fused(
                &(row_set){job->format, job->rows + (row + set) * bytes, row_step * bytes}, &input,
                sums[set]);
        }
        for (uint64_t token = 0; token < input.tokens; token++) {
            for (uint64_t i = 0; i < kept; i++) {
                float *out = job->out + (first + token) * job->out_stride + row + i * row_step;
                for (uint32_t set = 0; set < count; set++) {
                    out[set] = sums[set][token * kernel->fused_rows + i];
                }
            }
        }
    }
}

/* The rows of a set lie far apart, so that memory is read in several long streams. */
static void fuse_rows(const matmul_job *job, uint32_t row, uint32_t end) {
    const uint32_t size = job->kernel->fused_rows;
    while (end - row >= size) {
        uint32_t step = (end - row) / size;
        if (step > 1 && step * job->format->bytes % ALIASING_BYTES == 0) {
            step--;
        }
        for (uint32_t i = 0; i < step; i += RUN_SETS) {
            fuse_sets(job, row + i, span_from(i, step, RUN_SETS), step, size);
        }
        row += step * size;
    }
    fuse_sets(job, row, end - row, 0, 1);
}

/* Each round of a task for every thread takes half of the rows that are left; the last takes all.
 */
static uint32_t fused_task_start(const matmul_job *job, uint32_t task) {
    const uint32_t round = task / job->round_tasks;
    if (round == job->rounds) {
        return job->count;
    }
    const uint64_t left = job->count >> round;
    const uint64_t taken = round + 1 < job->rounds ? left - left / 2 : left;
    const uint64_t start = job->count - left + taken * (task % job->round_tasks) / job->round_tasks;
    return (uint32_t)size_round_down(start, job->kernel->fused_rows);
}

static void fused_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const matmul_job *job = argument;
    fuse_rows(job, fused_task_start(job, task), fused_task_start(job, task + 1));
}

static void run_fused(matmul_job *job) {
    const uint64_t most_tasks =
        size_div_up(job->count * job->format->bytes * job->input->tokens, MIN_TASK_BYTES);
    job->round_tasks = (uint32_t)size_min(pool_threads(job->backend->workers), most_tasks);
    job->rounds = 1;
    while (job->rounds <= HALVINGS && most_tasks >> job->rounds >= job->round_tasks) {
        job->rounds++;
    }
    pool_run(job->backend->workers, job->rounds * job->round_tasks, fused_task, job);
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
static inline __attribute__((always_inline)) void prefetch_rows(const void *first, uint64_t stride,
                                                                uint64_t rows, uint64_t bytes) {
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
    const uint32_t burst_rows = (uint32_t)size_div_up((uint64_t)pass->rows * BURST_TOKENS,
                                                      size_max(pass->tokens, BURST_TOKENS));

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
        job->kernel->multiply(pass->panel, columns,
                              slice_at(job, column, pass->first_token + token), tokens,
                              pass->sums[token]);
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
    const panel_pass pass = {.set = {job->format, stored, job->format->bytes},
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
    const uint64_t tasks = (uint64_t)pool_threads(job->backend->workers) * PANEL_TASKS_PER_THREAD;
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
                      .kernel = kernel_for(backend->kernels, format, input->path),
                      .format = format,
                      .input = input,
                      .rows = rows,
                      .count = count,
                      .out_stride = out_stride};
    job.out = out;
    if (count == 0 || input->tokens == 0) {
        return;
    }
    if (input->path == MATMUL_FUSED ||
        (job.kernel->panel_row_step > 1 && input->tokens <= UNPACKED_TOKENS)) {
        run_fused(&job);
        return;
    }
    job.count -= count % job.kernel->panel_row_step;
    if (job.count > 0) {
        run_panels(&job);
    }
    fuse_rows(&job, job.count, count);
}
