/* Sparse matmuls for ReLU FFNs, which skip the weights of neurons whose activation is zero. */
#include "backend/cpu/matmul.h"

#include <string.h>

#define TASKS_PER_THREAD 6
#define MIN_TASK_ROWS 32
/* With many tokens, a task takes this many columns, so its weights stay cached between tokens. */
#define CACHED_COLUMNS 1024

/* Each RowSet prefetches the next, whose addresses hardware cannot predict. */
void sparse_matvec(const Matmul *matmul, uint32_t token, const uint8_t *const *rows, uint32_t count,
                   float *sums) {
    const MatmulKernel *kernel = matmul->kernel;
    const RowList list = {matmul->format, rows, count};
    const PreparedInput input = {matmul_slice(matmul, 0, token),
                                 (uint64_t)matmul->tokens * kernel->slice_bytes, 1};
    RowSet set = {.format = matmul->format};
    for (uint32_t first = 0; first < count; first += kernel->set_rows) {
        _Alignas(CACHE_LINE) float own[MAX_LANES];
        for (uint32_t i = 0; i < kernel->set_rows; i++) {
            set.rows[i] = row_list_at(&list, first + i);
            set.ahead[i] = row_list_at(&list, first + kernel->set_rows + i);
        }
        kernel->fused(&set, &input, own);
        memcpy(sums + first, own, size_min(count - first, kernel->set_rows) * sizeof *own);
    }
}

void sparse_run_rows(const CpuBackend *cpu, uint32_t count, RangeTask *task, void *context) {
    const uint64_t tasks = (uint64_t)pool_threads(cpu->pool) * TASKS_PER_THREAD;
    const uint64_t step = size_min(size_round_up(count / tasks + 1, MIN_TASK_ROWS), MAX_LIST_ROWS);
    cpu_run_ranges(cpu->pool, count, step, task, context);
}

/* Threads split columns and tokens but never rows, so each output sums its terms in one order. */
typedef struct RowSumArgs {
    const RowSum *sum;
    const CpuKernels *kernels;
    uint32_t slices, column_parts, token_parts;
} RowSumArgs;

static void add_for_token(const RowSumArgs *args, uint64_t token, uint32_t first,
                          uint32_t columns) {
    const RowSum *sum = args->sum;
    const float *all = sum->factors + token * sum->count;
    for (uint32_t next = 0; next < sum->count;) {
        const uint8_t *rows[MAX_LIST_ROWS];
        float factors[MAX_LIST_ROWS];
        uint32_t count = 0;
        /* The non-zero factors are compacted without a branch, which would be unpredictable. */
        for (; next < sum->count && count < MAX_LIST_ROWS; next++) {
            rows[count] = sum->rows ? sum->rows[next] : sum->first_row + next * sum->format->bytes;
            factors[count] = all[next];
            count += all[next] != 0;
        }
        args->kernels->add_rows(&(RowList){sum->format, rows, count}, factors, first, columns,
                                sum->out + token * sum->out_stride);
    }
}

static void add_task(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const RowSumArgs *args = argument;
    const uint64_t across = task / args->token_parts, down = task % args->token_parts;
    const uint64_t first = args->slices * across / args->column_parts * PANEL_COLUMNS;
    const uint64_t end = size_min(args->slices * (across + 1) / args->column_parts * PANEL_COLUMNS,
                                  args->sum->format->columns);
    const uint64_t tokens = args->sum->tokens;
    for (uint64_t token = tokens * down / args->token_parts;
         token < tokens * (down + 1) / args->token_parts; token++) {
        add_for_token(args, token, (uint32_t)first, (uint32_t)(end - first));
    }
}

void sparse_add_rows(const CpuBackend *cpu, const RowSum *sum) {
    const uint32_t threads = pool_threads(cpu->pool);
    const uint32_t columns = sum->format->columns;
    RowSumArgs args = {sum, cpu->kernels, (uint32_t)size_div_up(columns, PANEL_COLUMNS), 0, 0};
    args.column_parts = (uint32_t)(sum->tokens > threads ? size_div_up(columns, CACHED_COLUMNS)
                                                         : size_min(threads, args.slices));
    args.token_parts = (uint32_t)size_min(
        sum->tokens, size_div_up((uint64_t)threads * TASKS_PER_THREAD, args.column_parts));
    pool_run(cpu->pool, args.column_parts * args.token_parts, add_task, &args);
}

/* ---- Column-major weights, for a product that follows a ReLU ---- */

/* The transpose works on this many rows at a time, so that they stay in L1. */
#define TRANSPOSE_TILE 32
#define TRANSPOSE_TASK_COLUMNS 256

typedef struct TransposeArgs {
    const RowFormat *format;
    const uint8_t *rows;
    uint8_t *transposed; /* where column 0 of the first row goes */
    uint32_t count, all_rows;
} TransposeArgs;

static inline __attribute__((always_inline)) void
transpose_columns(const TransposeArgs args, uint64_t first, uint64_t end, uint64_t size) {
    for (uint64_t top = 0; top < args.count; top += TRANSPOSE_TILE) {
        const uint64_t bottom = size_min(top + TRANSPOSE_TILE, args.count);
        for (uint64_t column = first; column < end; column++) {
            for (uint64_t row = top; row < bottom; row++) {
                memcpy(args.transposed + (column * args.all_rows + row) * size,
                       args.rows + (row * args.format->columns + column) * size, size);
            }
        }
    }
}

static void transpose_task(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    const TransposeArgs *args = argument;
    if (args->format->type == TYPE_F32) {
        transpose_columns(*args, first, end, sizeof(float));
    } else {
        transpose_columns(*args, first, end, sizeof(uint16_t));
    }
}

void cpu_store_column_major(Pool *pool, const RowFormat *format, const void *rows, uint32_t first,
                            uint32_t count, uint32_t all_rows, void *transposed) {
    uint8_t *start = (uint8_t *)transposed + first * (format->bytes / format->columns);
    TransposeArgs args = {format, rows, start, count, all_rows};
    cpu_run_ranges(pool, format->columns, TRANSPOSE_TASK_COLUMNS, transpose_task, &args);
}

void cpu_matmul_column_major(const CpuBackend *cpu, const RowFormat *format,
                             const MatmulInput *input, const void *transposed, uint32_t count,
                             float *out, uint64_t out_stride) {
    const RowFormat column = row_format_of(format->type, count);
    for (uint64_t token = 0; token < input->tokens; token++) {
        memset(out + token * out_stride, 0, count * sizeof *out);
    }
    sparse_add_rows(cpu, &(RowSum){.format = &column,
                                   .first_row = transposed,
                                   .factors = input->values,
                                   .count = format->columns,
                                   .tokens = input->tokens,
                                   .out = out,
                                   .out_stride = out_stride});
}

typedef struct GatedProduct {
    Matmul matmul;
    const float *gates;
} GatedProduct;

static void gated_task(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    const GatedProduct *product = argument;
    const Matmul *matmul = &product->matmul;
    for (uint32_t token = 0; token < matmul->tokens; token++) {
        const float *gates = product->gates + token * matmul->out_stride;
        float *out = matmul->out + token * matmul->out_stride;
        const uint8_t *rows[MAX_LIST_ROWS];
        uint32_t indices[MAX_LIST_ROWS];
        float sums[MAX_LIST_ROWS];
        uint32_t count = 0;
        for (uint32_t row = (uint32_t)first; row < end; row++) {
            out[row] = 0;
            indices[count] = row;
            rows[count] = matmul->rows + row * matmul->format->bytes;
            count += !(gates[row] <= 0);
        }
        sparse_matvec(matmul, token, rows, count, sums);
        for (uint32_t i = 0; i < count; i++) {
            out[indices[i]] = sums[i]; // NOLINT(*.ArraySubscript): each counted index was set
        }
    }
}

void cpu_matmul_gated(const CpuBackend *cpu, const RowFormat *format, const MatmulInput *input,
                      const void *rows, uint32_t count, const float *gates, float *out,
                      uint64_t out_stride) {
    Matmul matmul = matmul_make(cpu, format, input->tokens, cpu->shared_scratch);
    matmul.rows = rows;
    matmul.out = out;
    matmul.out_stride = out_stride;
    sparse_run_rows(cpu, count, gated_task, &(GatedProduct){matmul, gates});
}
