/* Matrix products of every type, against the type's `unpack` with arithmetic in doubles. */
#include "cpu_check.h"

typedef struct Problem {
    RowFormat format;
    uint32_t rows, tokens;
    const uint8_t *weights;
    const float *values;
    const uint32_t *order;
} Problem;

/* With `on_grid`, int8 holds the values exactly, so even a quantised kernel must be precise. */
static const float *random_input(Checker *test, const Problem *task, bool on_grid) {
    const uint64_t columns = task->format.columns;
    const uint64_t span = type_find(task->format.type)->block_values == 256 ? 256 : 32;
    float *values = random_floats(test, task->tokens * columns, 1);
    for (uint64_t i = 0; on_grid && i < task->tokens * columns; i++) {
        const uint64_t group = i / columns + i % columns / 32;
        const float code = i % columns % 32 == group % 32 ? -127 : roundf(values[i] * 127);
        /* Some groups are all 0, and some are all extreme, which must not overflow a sum. */
        const float special = group % 14 ? 127 : 0;
        values[i] =
            (group % 7 ? code : special) / (float)(32 << (i / columns + i % columns / span) % 3);
    }
    return values;
}

/* Splits the matmul into calls of at most `max_rows` rows and `max_tokens` tokens. */
static const float *solve(Checker *test, const CpuKernels *kernels, Pool *pool, const Problem *task,
                          uint32_t max_rows, uint32_t max_tokens) {
    const RowFormat *format = &task->format;
    const CpuBackend cpu =
        guarded_cpu(test, kernels, pool, cpu_matmul_scratch(kernels, format, max_tokens));
    float *out = guarded_floats(test, (size_t)task->tokens * task->rows);
    for (uint64_t token = 0; token < task->tokens; token += max_tokens) {
        const MatmulInput input = {task->values + token * format->columns,
                                   (uint32_t)size_min(task->tokens - token, max_tokens),
                                   task->order, NULL};
        cpu_matmul_prepare(&cpu, format, &input);
        for (uint32_t row = 0; row < task->rows; row += max_rows) {
            cpu_matmul(&cpu, format, &input, task->weights + row * format->bytes,
                       (uint32_t)size_min(task->rows - row, max_rows),
                       out + token * task->rows + row, task->rows);
        }
    }
    return out;
}

static const float *solve_whole(Checker *test, const CpuKernels *kernels, const Problem *task) {
    return solve(test, kernels, test->one_thread, task, task->rows, task->tokens);
}

/* Narrow floats may be multiplied as int16, whose rounding of both operands has a standard
 * deviation of 2e-4. Everything else is exact but for the rounding of f32. */
static double exact_tolerance(const RowFormat *format) {
    const TypeTraits *traits = type_find(format->type);
    return traits->block_values == 1 && traits->block_bytes <= 2 && row_format_is_regular(format)
               ? 1.2e-3
               : 1e-4;
}

/* Errors are measured against the length of the vector of products. */
static void check_values(Checker *test, const Problem *task, const float *out, double tolerance) {
    const uint64_t columns = task->format.columns;
    const float *twin = solve_whole(test, &cpu_kernels_scalar, task);
    float *weights = guarded_floats(test, columns);
    for (uint64_t row = 0; row < task->rows; row++) {
        row_unpack(&task->format, task->weights + row * task->format.bytes, weights);
        for (uint64_t token = 0; token < task->tokens; token++) {
            double sum = 0;
            double squares = 0;
            for (uint64_t i = 0; i < columns; i++) {
                const double term =
                    (double)weights[i] *
                    task->values[token * columns + (task->order ? task->order[i] : i)];
                sum += term;
                squares += term * term;
            }
            const uint64_t at = token * task->rows + row;
            CHECK(test, fabs(out[at] - sum) <= tolerance * sqrt(squares));
            CHECK(test,
                  fabsf(out[at] - twin[at]) <= exact_tolerance(&task->format) * sqrt(squares));
        }
    }
}

/* Few tokens are multiplied as they are decoded, and many through a panel, with the same bits. */
static void check_cuts(Checker *test, Problem *task) {
    const size_t size = (size_t)task->tokens * task->rows;
    task->values = random_input(test, task, true);
    const float *whole = solve_whole(test, test->kernels, task);
    check_values(test, task, whole, exact_tolerance(&task->format));

    const uint32_t cuts[][2] = {{task->rows, task->tokens}, {37, 5}, {task->rows, 1}};
    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        Pool *pool = i == 0 ? test->many_threads : test->one_thread;
        CHECK(test, same_bits(whole, solve(test, test->kernels, pool, task, cuts[i][0], cuts[i][1]),
                              size));
    }
}

/* Checks activations that int8 must round, a column permutation, and that a NaN propagates. */
static void check_inputs(Checker *test, Problem task) {
    const uint32_t columns = task.format.columns;
    uint32_t *order = guarded_bytes(test, columns * sizeof *order);
    for (uint32_t i = 0; i < columns; i++) {
        order[i] = (i * 11 + 3) % columns;
    }
    task.tokens = 2;
    task.order = order;
    float *values = random_floats(test, 2 * (size_t)columns, 3);
    task.values = values;
    const bool quantises =
        test->kernels->matmul[task.format.type] && type_find(task.format.type)->block_values > 1;
    check_values(test, &task, solve_whole(test, test->kernels, &task),
                 quantises ? 0.03 : exact_tolerance(&task.format));
    values[columns + order[0]] = NAN;
    const float *out = solve_whole(test, test->kernels, &task);
    CHECK(test, !isnan(out[task.rows - 1]) && isnan(out[task.rows]));
}

static void check_shape(Checker *test, WeightType type, uint32_t columns, uint32_t rows,
                        uint32_t tokens) {
    Problem task = {.rows = rows, .tokens = tokens};
    if (!row_format_make(type, columns, 0, &task.format)) {
        return;
    }
    (void)snprintf(test->subject, sizeof test->subject, "%s, %u x %u, %u tokens",
                   type_find(type)->name, rows, columns, tokens);
    task.weights = random_rows(test, &task.format, rows);
    check_cuts(test, &task);
    check_inputs(test, task);
    guarded_release(test);
}

/* A set with a matrix unit gives the bits of the set that it extends. */
static void check_matrix_unit(Checker *test, WeightType type, uint32_t columns) {
    const char *name = test->kernels->name;
    const char *base = strcmp(name, "amx") == 0    ? "avx512vbmi"
                       : strcmp(name, "i8mm") == 0 ? "neon"
                                                   : NULL;
    Problem task = {.rows = 70, .tokens = 67};
    const uint32_t group = type_find(type)->group_bytes ? 64 : 0;
    if (!base || !row_format_make(type, columns, group, &task.format)) {
        return;
    }
    (void)snprintf(test->subject, sizeof test->subject, "%s, %u columns, beside %s",
                   type_find(type)->name, columns, base);
    task.weights = random_rows(test, &task.format, task.rows);
    task.values = random_floats(test, (size_t)task.tokens * columns, 3);
    CHECK(test, same_bits(solve_whole(test, test->kernels, &task),
                          solve_whole(test, cpu_kernels_find(base), &task),
                          (size_t)task.tokens * task.rows));
    guarded_release(test);
}

static void check_sharing(Checker *test) {
    RowFormat f16;
    RowFormat f32;
    RowFormat q4_0;
    RowFormat q8_0;
    CHECK(test, row_format_make(TYPE_F16, 64, 0, &f16) && row_format_make(TYPE_F32, 64, 0, &f32));
    CHECK(test,
          row_format_make(TYPE_Q4_0, 64, 0, &q4_0) && row_format_make(TYPE_Q8_0, 96, 0, &q8_0));
    CHECK(test, cpu_matmul_shares_input(test->kernels, &f32, &f32) &&
                    !cpu_matmul_shares_input(test->kernels, &f16, &q4_0));
    CHECK(test, cpu_matmul_shares_input(test->kernels, &q4_0, &q4_0));
    CHECK(test, !cpu_matmul_shares_input(test->kernels, &q4_0, &q8_0));
}

/* A copy has each weight, times its column's scale, to within a step of a 4-bit grid. */
static void check_low_bit_copy(Checker *test, WeightType type, uint32_t columns) {
    enum { ROWS = 9 };
    const RowFormat format = row_format_of(type, columns), low = cpu_low_bit_format(&format);
    (void)snprintf(test->subject, sizeof test->subject, "a copy of %s", type_find(type)->name);
    uint8_t *rows = guarded_bytes(test, ROWS * format.bytes);
    uint8_t *copy = guarded_bytes(test, ROWS * low.bytes);
    float *scales = random_floats(test, columns, 0.5F);
    float *stored = guarded_floats(test, columns), *rounded = guarded_floats(test, columns);
    for (uint64_t i = 0; i < columns; i++) {
        scales[i] += 1;
    }
    for (uint64_t row = 0; row < ROWS; row++) {
        CHECK(test, row_quantize(&format, random_floats(test, columns, (float)row),
                                 rows + row * format.bytes));
    }
    const CpuBackend cpu = {.kernels = test->kernels, .pool = test->many_threads};
    cpu_requantize(&cpu, &format, rows, ROWS, scales, copy);
    for (uint64_t row = 0; row < ROWS; row++) {
        row_unpack(&format, rows + row * format.bytes, stored);
        row_unpack(&low, copy + row * low.bytes, rounded);
        for (uint64_t i = 0; i < columns; i++) {
            CHECK(test, fabsf(stored[i] * scales[i] - rounded[i]) <= 0.14F * (float)row);
        }
    }
    memset(rows, UINT8_MAX, format.bytes); /* NaN in every type */
    cpu_requantize(&cpu, &format, rows, 1, scales, copy);
    CHECK(test, isfinite(row_l2_norm(&low, copy)));
    guarded_release(test);
}

static void check_set(Checker *test) {
    for (uint32_t id = 0; id < TYPE_COUNT; id++) {
        if (type_find(id) && type_find(id)->unpack) {
            check_shape(test, id, 512, 80, 37);
            check_shape(test, id, 256, 3, 2);
            check_shape(test, id, 288, 35, 7);
            check_shape(test, id, 384, 33, 35);
            check_shape(test, id, 297, 70, 3);
            check_shape(test, id, 40, 17, 13);
            check_matrix_unit(test, id, 512);
            check_matrix_unit(test, id, 320);
        }
    }
    check_shape(test, TYPE_Q4_0, 32, 130, 530);
    check_shape(test, TYPE_F16, 8, 66, 530);
    check_sharing(test);
    static const WeightType copied[] = {TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_Q8_0};
    for (size_t i = 0; i < COUNT_OF(copied); i++) {
        check_low_bit_copy(test, copied[i], 512);
        check_low_bit_copy(test, copied[i], 288);
    }
}

int main(void) {
    return check_every_set(check_set);
}
