/* Matrix products: shares rows and tokens out among threads, and blocks them for the caches. */
#include "backend/cpu/matmul.h"

#include <string.h>

/* While a thread walks along a panel's rows, this many tokens' sums stay in L2, and their inputs in
 * L3. */
#define PASS_TOKENS 264
/* Fewer tokens than this do not pay for unpacking a panel again on another thread. */
#define MIN_PASS_TOKENS 48
#define PANEL_TASKS_PER_THREAD 4
/* Up to this many tokens, multiplying blocks as they are decoded beats writing a panel. */
#define UNPACKED_TOKENS 8
/* How often the tasks of row_shares halve in size. */
#define HALVINGS 4
/* Sets of rows whose outputs are written together; no fewer than the rows of a set. */
#define RUN_SETS MAX_LANES
/* Rows that lie a multiple of this apart compete for the same few cache sets. */
#define ALIASING_BYTES 1024
/* Smaller tasks cost more to hand out than to do. */
#define MIN_TASK_BYTES 32768
#define MIN_TASK_VALUES 16384

/* One product, shared out among the threads. */
typedef struct SharedProduct {
    MatmulJob job;
    const CpuBackend *cpu;
    const MatmulInput *input;
    uint32_t count;
    uint32_t task_tokens;
    RowShares shares;
} SharedProduct;

const MatmulKernel *matmul_kernel_for(const CpuKernels *kernels, const RowFormat *format,
                                      MatmulPath path) {
    const MatmulKernel *own = kernels->matmul[format->type];
    if (!own || !row_format_is_regular(format)) {
        return kernels->matmul[TYPE_F32];
    }
    const MatmulKernel *decoding = kernels->decoding[format->type];
    return decoding && path == MATMUL_FUSED && format->columns >= PANEL_COLUMNS ? decoding : own;
}

static uint32_t span_from(uint32_t first, uint32_t end, uint32_t most) {
    return (uint32_t)size_min(end - first, most);
}

uint64_t matmul_token_bytes(const CpuKernels *kernels, const RowFormat *format) {
    return size_div_up(format->columns, PANEL_COLUMNS) *
           size_max(matmul_kernel_for(kernels, format, MATMUL_PANEL)->slice_bytes,
                    matmul_kernel_for(kernels, format, MATMUL_FUSED)->slice_bytes);
}

CpuScratchSize cpu_matmul_scratch(const CpuKernels *kernels, const RowFormat *format,
                                  uint32_t tokens) {
    const uint64_t input = size_mul(matmul_token_bytes(kernels, format), tokens);
    const uint64_t sums = size_min(tokens, PASS_TOKENS) * PANEL_ROWS * sizeof(float);
    return (CpuScratchSize){size_round_up(input, CACHE_LINE),
                            matmul_kernel_for(kernels, format, MATMUL_PANEL)->panel_bytes + sums};
}

bool cpu_matmul_shares_input(const CpuKernels *kernels, const RowFormat *a, const RowFormat *b,
                             MatmulPath path) {
    return a->columns == b->columns && matmul_kernel_for(kernels, a, path)->prepare ==
                                           matmul_kernel_for(kernels, b, path)->prepare;
}

static SharedProduct product_for(const CpuBackend *cpu, const RowFormat *format,
                                 const MatmulInput *input) {
    return (SharedProduct){.job = {.kernel = matmul_kernel_for(cpu->kernels, format, input->path),
                                   .format = format,
                                   .path = input->path,
                                   .tokens = input->tokens,
                                   .slices = cpu->shared_scratch},
                           .cpu = cpu,
                           .input = input};
}

/* ---- Preparing the input ---- */

void matmul_prepare_token(const MatmulJob *job, uint32_t token, const float *values,
                          const uint32_t *order) {
    const uint32_t columns = job->format->columns;
    float gathered[PANEL_COLUMNS];
    for (uint32_t column = 0; column < columns; column += PANEL_COLUMNS) {
        const uint32_t count = span_from(column, columns, PANEL_COLUMNS);
        for (uint32_t i = 0; order && i < count; i++) {
            gathered[i] = values[order[column + i]];
        }
        job->kernel->prepare(order ? gathered : values + column, count,
                             matmul_slice(job, column, token));
    }
}

static void prepare_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const SharedProduct *product = argument;
    const MatmulInput *input = product->input;
    const uint64_t columns = product->job.format->columns;
    const uint32_t first = task * product->task_tokens;
    const uint32_t end = first + span_from(first, input->tokens, product->task_tokens);
    for (uint32_t token = first; token < end; token++) {
        matmul_prepare_token(&product->job, token, input->values + token * columns,
                             input->column_order);
    }
}

void cpu_matmul_prepare(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input) {
    SharedProduct product = product_for(cpu, format, input);
    product.task_tokens = (uint32_t)size_div_up(MIN_TASK_VALUES, format->columns);
    pool_run(cpu->pool, (uint32_t)size_div_up(input->tokens, product.task_tokens), prepare_task,
             &product);
}

/* ---- The fused path ---- */

/* `count` sets from `row` on, each a row after the last. The first `kept` rows of a set are wanted,
 * and they are `row_step` rows apart. Outputs are written in runs, since those of different tokens
 * and rows tend to push each other out of the cache. */
static void fuse_sets(const MatmulJob *job, uint32_t row, uint32_t count, uint32_t row_step,
                      uint32_t kept) {
    const MatmulKernel *kernel = job->kernel;
    const uint64_t bytes = job->format->bytes;
    const uint32_t tokens = job->tokens;
    _Alignas(CACHE_LINE) float sums[RUN_SETS][FUSED_TOKENS * MAX_LANES + MAX_LANES];
    for (uint32_t first = 0; first < tokens; first += FUSED_TOKENS) {
        const PreparedInput input = {matmul_slice(job, 0, first),
                                     (uint64_t)tokens * kernel->slice_bytes,
                                     span_from(first, tokens, FUSED_TOKENS)};
        for (uint32_t set = 0; set < count; set++) {
            kernel->fused(&(RowSet){job->format, job->rows + (row + set) * bytes, row_step * bytes},
                          &input, sums[set]);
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
static void fuse_rows(const MatmulJob *job, uint32_t row, uint32_t end) {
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

RowShares row_shares_make(uint64_t count, uint32_t step, uint32_t round_tasks, uint64_t bytes) {
    const uint64_t most_tasks = size_div_up(bytes, MIN_TASK_BYTES);
    RowShares shares = {count, step, 1, (uint32_t)size_min(round_tasks, most_tasks)};
    while (shares.rounds <= HALVINGS && most_tasks >> shares.rounds >= shares.round_tasks) {
        shares.rounds++;
    }
    return shares;
}

/* Each round of tasks takes half of the rows that are left; the last takes all. */
uint64_t row_shares_start(const RowShares *shares, uint32_t task) {
    const uint32_t round = task / shares->round_tasks;
    if (round == shares->rounds) {
        return shares->count;
    }
    const uint64_t left = shares->count >> round;
    const uint64_t taken = round + 1 < shares->rounds ? left - left / 2 : left;
    return size_round_down(shares->count - left +
                               taken * (task % shares->round_tasks) / shares->round_tasks,
                           shares->step);
}

static void fused_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const SharedProduct *product = argument;
    fuse_rows(&product->job, (uint32_t)row_shares_start(&product->shares, task),
              (uint32_t)row_shares_start(&product->shares, task + 1));
}

static void run_fused(SharedProduct *product) {
    const MatmulJob *job = &product->job;
    Pool *pool = product->cpu->pool;
    product->shares = row_shares_make(product->count, job->kernel->fused_rows, pool_threads(pool),
                                      product->count * job->format->bytes * job->tokens);
    pool_run(pool, product->shares.rounds * product->shares.round_tasks, fused_task, product);
}

/* ---- The panel path ---- */

/* PANEL_ROWS rows or fewer, against the tokens of one pass. */
typedef struct PanelPass {
    RowSet set;
    uint32_t rows, first_token, tokens;
    uint8_t *panel;
    float (*sums)[PANEL_ROWS];
    float *out;
} PanelPass;

/* Inlined, or the compiler finds that it has no effect and drops the calls. */
static inline __attribute__((always_inline)) void prefetch_rows(const void *first, uint64_t stride,
                                                                uint64_t rows, uint64_t bytes) {
    for (uint64_t row = 0; row < rows; row++) {
        for (uint64_t at = 0; at < bytes; at += CACHE_LINE) {
            __builtin_prefetch((const uint8_t *)first + row * stride + at, 0, 2);
        }
    }
}

static void write_sums(const MatmulJob *job, const PanelPass *pass, uint32_t first,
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
static void multiply_panel(const MatmulJob *job, const PanelPass *pass, uint32_t column) {
    const RowFormat *format = job->format;
    const uint32_t columns = span_from(column, format->columns, PANEL_COLUMNS);
    const bool last = column + columns == format->columns;
    const uint64_t next = format->bytes * (column + columns) / format->columns;
    const uint64_t next_bytes =
        size_min(format->bytes * PANEL_COLUMNS / format->columns, format->bytes - next);
    const uint32_t burst = job->kernel->burst_tokens;
    const uint32_t burst_rows =
        (uint32_t)size_div_up((uint64_t)pass->rows * burst, size_max(pass->tokens, burst));

    job->kernel->pack(&pass->set, pass->rows, column, columns, pass->panel);
    for (uint32_t token = 0, row = 0; token < pass->tokens; token += burst) {
        const uint32_t tokens = span_from(token, pass->tokens, burst);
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
                              matmul_slice(job, column, pass->first_token + token), tokens,
                              pass->sums[token]);
        if (last) {
            write_sums(job, pass, token, tokens);
        }
    }
}

static void run_pass(const MatmulJob *job, uint32_t row, uint32_t end, uint32_t first_token,
                     uint32_t most_tokens, uint8_t *scratch) {
    const uint8_t *stored = job->rows + row * job->format->bytes;
    PanelPass pass = {.set = {job->format, stored, job->format->bytes},
                      .rows = span_from(row, end, PANEL_ROWS),
                      .first_token = first_token,
                      .tokens = span_from(first_token, job->tokens, most_tokens),
                      .sums = (void *)(scratch + job->kernel->panel_bytes),
                      .out = job->out + first_token * job->out_stride + row};
    pass.panel = scratch;
    memset(pass.sums, 0, pass.tokens * sizeof *pass.sums);
    if (pass.rows < PANEL_ROWS) {
        memset(pass.panel, 0, job->kernel->panel_bytes); /* stale subnormals would be slow */
    }
    for (uint32_t column = 0; column < job->format->columns; column += PANEL_COLUMNS) {
        multiply_panel(job, &pass, column);
    }
}

static uint32_t pass_tokens(uint32_t tokens, uint64_t least_passes) {
    const uint64_t passes = size_max(size_div_up(tokens, PASS_TOKENS), least_passes);
    return (uint32_t)size_min(size_round_up(size_div_up(tokens, passes), WHOLE_TILE_TOKENS),
                              PASS_TOKENS);
}

static void panel_task(void *argument, uint32_t task, uint32_t thread) {
    const SharedProduct *product = argument;
    const uint32_t panels = (uint32_t)size_div_up(product->count, PANEL_ROWS);
    run_pass(&product->job, task % panels * PANEL_ROWS, product->count,
             task / panels * product->task_tokens, product->task_tokens,
             cpu_thread_scratch(product->cpu, thread));
}

static void run_panels(SharedProduct *product) {
    Pool *pool = product->cpu->pool;
    const uint32_t tokens = product->job.tokens;
    const uint64_t panels = size_div_up(product->count, PANEL_ROWS);
    const uint64_t tasks = (uint64_t)pool_threads(pool) * PANEL_TASKS_PER_THREAD;
    product->task_tokens =
        pass_tokens(tokens, size_min(size_div_up(tasks, panels), tokens / MIN_PASS_TOKENS));
    pool_run(pool, (uint32_t)(panels * size_div_up(tokens, product->task_tokens)), panel_task,
             product);
}

/* ---- Either path ---- */

static bool uses_panels(const MatmulJob *job) {
    return job->path == MATMUL_PANEL &&
           (job->kernel->panel_row_step == 1 || job->tokens > UNPACKED_TOKENS);
}

void matmul_rows(const MatmulJob *job, uint32_t first, uint32_t end, uint8_t *scratch) {
    const uint32_t packed_end =
        uses_panels(job) ? end - (end - first) % job->kernel->panel_row_step : first;
    const uint32_t tokens = pass_tokens(job->tokens, 1);
    for (uint32_t token = 0; token < job->tokens; token += tokens) {
        for (uint32_t row = first; row < packed_end; row += PANEL_ROWS) {
            run_pass(job, row, packed_end, token, tokens, scratch);
        }
    }
    fuse_rows(job, packed_end, end);
}

void cpu_matmul(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                const void *rows, uint32_t count, float *out, uint64_t out_stride) {
    SharedProduct product = product_for(cpu, format, input);
    product.job.rows = rows;
    product.job.out = out;
    product.job.out_stride = out_stride;
    product.count = count;
    if (count == 0 || input->tokens == 0) {
        return;
    }
    if (!uses_panels(&product.job)) {
        run_fused(&product);
        return;
    }
    product.count -= count % product.job.kernel->panel_row_step;
    if (product.count > 0) {
        run_panels(&product);
    }
    fuse_rows(&product.job, product.count, count);
}
