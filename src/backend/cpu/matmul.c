/* Matrix products: shares rows and tokens out among threads, and blocks them for the caches. */
#include "backend/cpu/matmul.h"

#include "base/pool_seats.h"

#include <string.h>

/* A pass multiplies PANEL_ROWS whole rows by at most this many tokens, so that its accumulators
 * stay in L2 and its activations in L3. */
#define PASS_TOKENS 288
/* A pass with fewer tokens does not repay packing the same panel again on another thread. */
#define MIN_PASS_TOKENS 48
#define PANEL_TASKS_PER_THREAD 4
/* The most times that the tasks of a RowSchedule halve in size. */
#define HALVINGS 4
/* fuse_sets buffers the outputs of this many RowSets. */
#define RUN_SETS MAX_LANES
/* Rows that lie a multiple of this many bytes apart compete for the same few cache sets. */
#define ALIASING_BYTES 1024
/* How far ahead a fused kernel prefetches in each of many streams, and in a single one. */
#define NEAR_BYTES 384
#define FAR_BYTES 16384
/* A task with fewer bytes of weights costs more to hand to a thread than to compute. */
#define MIN_TASK_BYTES 32768
/* A task starts with cold streams, so tasks are not halved below this size for balance alone. */
#define MIN_HALVED_BYTES 262144

typedef struct ParallelMatmul {
    Matmul matmul;
    const CpuBackend *cpu;
    const MatmulInput *input;
    uint32_t count;
    uint32_t task_tokens;
    RowProducer *produce;
    const void *producer;
} ParallelMatmul;

const MatmulKernel *matmul_kernel_for(const CpuKernels *kernels, const RowFormat *format) {
    const MatmulKernel *own = kernels->matmul[format->type];
    return own && row_format_is_regular(format) ? own : kernels->matmul[TYPE_F32];
}

static uint32_t clipped_count(uint32_t first, uint32_t end, uint32_t most) {
    return (uint32_t)size_min(end - first, most);
}

uint64_t matmul_token_bytes(const CpuKernels *kernels, const RowFormat *format) {
    return size_div_up(format->columns, PANEL_COLUMNS) *
           matmul_kernel_for(kernels, format)->slice_bytes;
}

CpuScratchSize cpu_matmul_scratch(const CpuKernels *kernels, const RowFormat *format,
                                  uint32_t tokens) {
    const uint64_t input = size_mul(matmul_token_bytes(kernels, format), tokens);
    const uint64_t sums = size_min(tokens, PASS_TOKENS) * PANEL_ROWS * sizeof(float);
    return (CpuScratchSize){size_round_up(input, CACHE_LINE),
                            matmul_kernel_for(kernels, format)->panel_bytes + sums};
}

bool cpu_matmul_shares_input(const CpuKernels *kernels, const RowFormat *a, const RowFormat *b) {
    return a->columns == b->columns &&
           matmul_kernel_for(kernels, a)->prepare == matmul_kernel_for(kernels, b)->prepare;
}

static ParallelMatmul product_for(const CpuBackend *cpu, const RowFormat *format,
                                  const MatmulInput *input) {
    const Matmul matmul = matmul_make(cpu, format, input->tokens, cpu->shared_scratch);
    return (ParallelMatmul){matmul, cpu, .input = input};
}

/* ---- Preparing the input ---- */

void matmul_prepare_token(const Matmul *matmul, uint32_t token, const float *values,
                          const uint32_t *order) {
    const uint32_t columns = matmul->format->columns;
    float gathered[PANEL_COLUMNS];
    for (uint32_t column = 0; column < columns; column += PANEL_COLUMNS) {
        const uint32_t count = clipped_count(column, columns, PANEL_COLUMNS);
        for (uint32_t i = 0; order && i < count; i++) {
            gathered[i] = values[order[column + i]];
        }
        matmul->kernel->prepare(order ? gathered : values + column, count,
                                matmul_slice(matmul, column, token));
    }
}

static void prepare_scaled_token(const ParallelMatmul *product, uint32_t token) {
    const Matmul *matmul = &product->matmul;
    const uint32_t columns = matmul->format->columns;
    const float *values = product->input->values + (uint64_t)token * columns;
    float scaled[PANEL_COLUMNS];
    for (uint32_t column = 0; column < columns; column += PANEL_COLUMNS) {
        const uint32_t count = clipped_count(column, columns, PANEL_COLUMNS);
        product->cpu->kernels->affine(values + column, product->input->column_scales + column, NULL,
                                      scaled, count);
        matmul->kernel->prepare(scaled, count, matmul_slice(matmul, column, token));
    }
}

static void prepare_task(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    const ParallelMatmul *product = argument;
    const MatmulInput *input = product->input;
    const uint64_t columns = product->matmul.format->columns;
    for (uint32_t token = (uint32_t)first; token < end; token++) {
        if (product->produce) {
            product->produce(product->producer, token);
        }
        if (input->column_scales != NULL) {
            prepare_scaled_token(product, token);
        } else {
            matmul_prepare_token(&product->matmul, token, input->values + token * columns,
                                 input->column_order);
        }
    }
}

void cpu_matmul_produce(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                        RowProducer *produce, const void *context) {
    ParallelMatmul product = product_for(cpu, format, input);
    product.produce = produce;
    product.producer = context;
    const uint64_t task_tokens = size_div_up(MIN_TASK_VALUES, format->columns);
    cpu_run_ranges(cpu->pool, input->tokens, task_tokens, prepare_task, &product);
}

void cpu_matmul_prepare(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input) {
    cpu_matmul_produce(cpu, format, input, NULL, NULL);
}

/* ---- The fused path ---- */

/* Runs the fused kernel on `count` RowSets. Set s has rows row + s + i × row_step, for i < `kept`.
 * The outputs are buffered and written in contiguous runs, because scattered stores for different
 * tokens and rows evict each other from the cache. */
static void fuse_sets(const Matmul *matmul, uint32_t row, uint32_t count, uint32_t row_step,
                      uint32_t kept) {
    const MatmulKernel *kernel = matmul->kernel;
    const uint64_t bytes = matmul->format->bytes;
    const PreparedInput input = {matmul->slices, (uint64_t)matmul->tokens * kernel->slice_bytes,
                                 matmul->tokens};
    _Alignas(CACHE_LINE) float sums[RUN_SETS][FUSED_TOKENS * MAX_LANES + MAX_LANES];
    const uint64_t ahead =
        kernel->rows_ahead ? size_round_up(FAR_BYTES, kernel->rows_ahead * bytes) : NEAR_BYTES;
    RowSet set;
    set.format = matmul->format;
    for (uint64_t i = 0; i < MAX_LANES; i++) {
        set.rows[i] = matmul->rows + (row + size_min(i, kept - 1) * row_step) * bytes;
    }
    for (uint32_t index = 0; index < count; index++) {
        for (uint64_t i = 0; i < MAX_LANES; i++) {
            set.rows[i] += index > 0 ? bytes : 0;
            set.ahead[i] = set.rows[i] + ahead;
        }
        kernel->fused(&set, &input, sums[index]);
    }
    for (uint64_t token = 0; token < input.tokens; token++) {
        for (uint64_t i = 0; i < kept; i++) {
            float *out = matmul->out + token * matmul->out_stride + row + i * row_step;
            for (uint32_t index = 0; index < count; index++) {
                out[index] = sums[index][token * kernel->set_rows + i];
            }
        }
    }
}

/* Requests the first bytes of every stream at once. The kernel would wait for each in turn. */
static inline __attribute__((always_inline)) void prefetch_fronts(const Matmul *matmul,
                                                                  uint64_t row, uint64_t step) {
    const MatmulKernel *kernel = matmul->kernel;
    for (uint64_t at = 0; !kernel->rows_ahead && at < NEAR_BYTES; at += CACHE_LINE) {
        for (uint64_t i = 0; i < kernel->set_rows; i++) {
            __builtin_prefetch(matmul->rows + (row + i * step) * matmul->format->bytes + at);
        }
    }
}

/* Computes rows [row, end). */
static void fuse_rows(const Matmul *matmul, uint32_t row, uint32_t end) {
    const uint32_t size = matmul->kernel->set_rows;
    while (end - row >= size) {
        uint32_t step = matmul->kernel->rows_ahead ? 1 : (end - row) / size;
        if (step > 1 && step * matmul->format->bytes % ALIASING_BYTES == 0) {
            step--;
        }
        prefetch_fronts(matmul, row, step);
        for (uint32_t i = 0; i < step; i += RUN_SETS) {
            fuse_sets(matmul, row + i, clipped_count(i, step, RUN_SETS), step, size);
        }
        row += step * size;
    }
    if (row < end) {
        fuse_sets(matmul, row, 1, 1, end - row);
    }
}

typedef struct RowSchedule {
    uint64_t count;
    uint32_t step, rounds, round_tasks;
    RangeTask *task;
    void *context;
} RowSchedule;

/* Returns a task's first row. Each round of tasks takes half of the rows left; the last, all. */
static uint64_t task_start(const RowSchedule *schedule, uint32_t task) {
    const uint32_t round = task / schedule->round_tasks;
    if (round == schedule->rounds) {
        return schedule->count;
    }
    const uint64_t left = schedule->count >> round;
    const uint64_t taken = round + 1 < schedule->rounds ? left - left / 2 : left;
    return size_round_down(schedule->count - left +
                               taken * (task % schedule->round_tasks) / schedule->round_tasks,
                           schedule->step);
}

static void scheduled_task(void *argument, uint32_t task, uint32_t thread) {
    const RowSchedule *rows = argument;
    rows->task(rows->context, task_start(rows, task), task_start(rows, task + 1), thread);
}

void row_schedule_run(Pool *pool, uint64_t count, uint32_t step, uint32_t round_tasks,
                      uint64_t bytes, RangeTask *task, void *context) {
    const uint64_t max_tasks = size_div_up(bytes, MIN_TASK_BYTES);
    if (!pool_is_uniform(pool)) {
        const uint64_t tasks = size_min(max_tasks, (uint64_t)round_tasks << HALVINGS);
        pool_run_shrinking(pool, count, step, count / size_max(tasks, 1), task, context);
        return;
    }
    RowSchedule rows = {count, step, 1, (uint32_t)size_min(round_tasks, max_tasks), task, context};
    while (rows.rounds <= HALVINGS && bytes / MIN_HALVED_BYTES >> rows.rounds >= rows.round_tasks) {
        rows.rounds++;
    }
    pool_run(pool, rows.rounds * rows.round_tasks, scheduled_task, &rows);
}

/* ---- The panel path ---- */

/* One pass: up to PANEL_ROWS whole rows times up to PASS_TOKENS tokens, a panel at a time. */
typedef struct PanelPass {
    const uint8_t *stored;
    uint32_t rows, first_token, tokens;
    uint8_t *panel;
    float (*sums)[PANEL_ROWS];
    float *out;
} PanelPass;

/* prefetch_rows must be inlined, or the compiler sees no effects in it and drops the calls. */
static inline __attribute__((always_inline)) void prefetch_rows(const void *first, uint64_t stride,
                                                                uint64_t rows, uint64_t bytes) {
    for (uint64_t row = 0; row < rows; row++) {
        const uint8_t *start = (const uint8_t *)first + row * stride;
        for (uint64_t at = 0; at < bytes + (uintptr_t)start % CACHE_LINE; at += CACHE_LINE) {
            __builtin_prefetch(start + at, 0, 2);
        }
    }
}

static void write_sums(const Matmul *matmul, const PanelPass *pass, uint32_t first,
                       uint32_t count) {
    for (uint64_t token = first; token < first + count; token++) {
        float *out = pass->out + token * matmul->out_stride;
        if (pass->rows == PANEL_ROWS) { /* a fixed size is copied inline */
            memcpy(out, pass->sums[token], sizeof *pass->sums);
        } else {
            memcpy(out, pass->sums[token], pass->rows * sizeof *out);
        }
    }
}

static void pack_panel(const Matmul *matmul, const PanelPass *pass, uint32_t column,
                       uint32_t columns) {
    const MatmulKernel *kernel = matmul->kernel;
    RowSet set;
    set.format = matmul->format;
    for (uint32_t row = 0; row < pass->rows; row += kernel->set_rows) {
        for (uint32_t i = 0; i < kernel->set_rows; i++) {
            set.rows[i] = pass->stored + size_min(row + i, pass->rows - 1) * set.format->bytes;
        }
        kernel->pack(&set, column, columns, pass->panel, row);
    }
}

/* Packs and multiplies one panel. Between bursts of tokens it prefetches part of the next panel's
 * weights, and the outputs if this panel ends the rows, so that memory access overlaps compute. */
static void multiply_panel(const Matmul *matmul, const PanelPass *pass, uint32_t column) {
    const RowFormat *format = matmul->format;
    const uint32_t columns = clipped_count(column, format->columns, PANEL_COLUMNS);
    const bool last = column + columns == format->columns;
    const uint64_t next =
        last ? PANEL_ROWS * format->bytes : format->bytes * (column + columns) / format->columns;
    const uint64_t next_bytes =
        size_min(format->bytes * PANEL_COLUMNS / format->columns, format->bytes);
    const uint32_t burst = matmul->uses_tiles ? WHOLE_TILE_TOKENS : matmul->kernel->burst_tokens;
    PanelProduct *multiply =
        matmul->uses_tiles ? matmul->kernel->multiply_tiles : matmul->kernel->multiply;
    const uint32_t burst_rows =
        (uint32_t)size_div_up((uint64_t)pass->rows * burst, size_max(pass->tokens, burst));

    pack_panel(matmul, pass, column, columns);
    for (uint32_t token = 0, row = 0; token < pass->tokens; token += burst) {
        const uint32_t tokens = clipped_count(token, pass->tokens, burst);
        const uint32_t rows = clipped_count(row, pass->rows, burst_rows);
        if (last) {
            prefetch_rows(pass->out + token * matmul->out_stride,
                          matmul->out_stride * sizeof(float), tokens, pass->rows * sizeof(float));
        }
        prefetch_rows(pass->stored + row * format->bytes + next, format->bytes, rows, next_bytes);
        row += rows;
        multiply(pass->panel, columns, matmul_slice(matmul, column, pass->first_token + token),
                 tokens, pass->sums[token]);
        if (last) {
            write_sums(matmul, pass, token, tokens);
        }
    }
}

static void run_pass(const Matmul *matmul, uint32_t row, uint32_t end, uint32_t first_token,
                     uint32_t max_tokens, uint8_t *scratch) {
    const uint8_t *stored = matmul->rows + row * matmul->format->bytes;
    PanelPass pass = {.stored = stored,
                      .rows = clipped_count(row, end, PANEL_ROWS),
                      .first_token = first_token,
                      .tokens = clipped_count(first_token, matmul->tokens, max_tokens),
                      .sums = (void *)(scratch + matmul->kernel->panel_bytes),
                      .out = matmul->out + first_token * matmul->out_stride + row};
    pass.panel = scratch;
    memset(pass.sums, 0, pass.tokens * sizeof *pass.sums);
    if (pass.rows < PANEL_ROWS) {
        memset(pass.panel, 0, matmul->kernel->panel_bytes); /* stale subnormals would be slow */
    }
    for (uint32_t column = 0; column < matmul->format->columns; column += PANEL_COLUMNS) {
        multiply_panel(matmul, &pass, column);
    }
}

static uint32_t pass_tokens(uint32_t tokens, uint64_t min_passes) {
    const uint64_t passes = size_max(size_div_up(tokens, PASS_TOKENS), min_passes);
    return (uint32_t)size_min(size_round_up(size_div_up(tokens, passes), WHOLE_TILE_TOKENS),
                              PASS_TOKENS);
}

static void panel_task(void *argument, uint32_t task, uint32_t thread) {
    const ParallelMatmul *product = argument;
    const uint32_t panels = (uint32_t)size_div_up(product->count, PANEL_ROWS);
    if (pool_nodes(product->cpu->pool) > 1) {
        /* A node's share of the tasks must be its share of the rows. */
        const uint32_t passes = (uint32_t)size_div_up(product->matmul.tokens, product->task_tokens);
        task = task % passes * panels + task / passes;
    }
    run_pass(&product->matmul, task % panels * PANEL_ROWS, product->count,
             task / panels * product->task_tokens, product->task_tokens,
             cpu_thread_scratch(product->cpu, thread));
}

/* For a matrix with too few panels to keep the threads busy: they share out the tokens too. */
static void run_panels(ParallelMatmul *product) {
    Pool *pool = product->cpu->pool;
    const uint32_t tokens = product->matmul.tokens;
    const uint64_t panels = size_div_up(product->count, PANEL_ROWS);
    const uint64_t tasks = (uint64_t)pool_threads(pool) * PANEL_TASKS_PER_THREAD;
    product->task_tokens =
        pass_tokens(tokens, size_min(size_div_up(tasks, panels), tokens / MIN_PASS_TOKENS));
    pool_run(pool, (uint32_t)(panels * size_div_up(tokens, product->task_tokens)), panel_task,
             product);
}

/* ---- Either path ---- */

static bool uses_panels(const Matmul *matmul) {
    return matmul->tokens > matmul->kernel->fused_tokens;
}

void matmul_rows(const Matmul *matmul, uint32_t first, uint32_t end, uint8_t *scratch) {
    if (!uses_panels(matmul)) {
        fuse_rows(matmul, first, end);
        return;
    }
    const uint32_t tokens = pass_tokens(matmul->tokens, 1);
    for (uint32_t token = 0; token < matmul->tokens; token += tokens) {
        for (uint32_t row = first; row < end; row += PANEL_ROWS) {
            run_pass(matmul, row, end, token, tokens, scratch);
        }
    }
}

static void rows_task(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    const ParallelMatmul *product = argument;
    matmul_rows(&product->matmul, (uint32_t)first, (uint32_t)end,
                cpu_thread_scratch(product->cpu, thread));
}

void cpu_matmul(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                const void *rows, uint32_t count, float *out, uint64_t out_stride) {
    ParallelMatmul product = product_for(cpu, format, input);
    product.matmul.rows = rows;
    product.matmul.out = out;
    product.matmul.out_stride = out_stride;
    product.count = count;
    if (count == 0 || input->tokens == 0) {
        return;
    }
    const uint32_t tasks = pool_threads(cpu->pool) * PANEL_TASKS_PER_THREAD;
    const uint64_t bytes = count * format->bytes * input->tokens;
    if (!uses_panels(&product.matmul)) {
        row_schedule_run(cpu->pool, count, product.matmul.kernel->set_rows, pool_threads(cpu->pool),
                         bytes, rows_task, &product);
    } else if (count >= tasks * PANEL_ROWS) {
        row_schedule_run(cpu->pool, count, PANEL_ROWS, tasks / 2, bytes, rows_task, &product);
    } else {
        run_panels(&product);
    }
}

/* ---- Low-bit copies ---- */

typedef struct RequantizeArgs {
    const CpuKernels *kernels;
    const RowFormat *format;
    RowFormat low_bit;
    const uint8_t *rows;
    const float *scales;
    uint8_t *out;
} RequantizeArgs;

static void requantize_task(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    const RequantizeArgs *args = argument;
    for (uint64_t row = first; row < end; row++) {
        args->kernels->requantize(args->format, args->rows + row * args->format->bytes,
                                  args->scales, args->low_bit.type,
                                  args->out + row * args->low_bit.bytes);
    }
}

void cpu_requantize(const CpuBackend *cpu, const RowFormat *format, const uint8_t *rows,
                    uint32_t count, const float *column_scales, uint8_t *out) {
    RequantizeArgs args = {cpu->kernels, format,        cpu_low_bit_format(format),
                           rows,         column_scales, out};
    /* Threads take distant ranges, so that each faults in huge pages of its own. */
    const uint64_t tasks = 2 * (uint64_t)pool_threads(cpu->pool);
    cpu_run_ranges(cpu->pool, count, size_div_up(count, tasks), requantize_task, &args);
}
