/* Matrix products of the grouped types, whose group size is open, against their `unpack`. */
#include "cpu_check.h"
#include "quant/grouped.h"

enum { ROWS = 83, TOKENS = 7 };

static void random_row(Checker *test, const RowFormat *format, uint8_t *row) {
    const GroupedLayout layout = grouped_layout_of(format);
    const uint32_t code_mask = format->type == TYPE_F8_SCALED ? 0xBF : 0xFF; /* no NaN */
    for (uint64_t i = layout.codes_offset; i < format->bytes; i++) {
        row[i] = (uint8_t)(random_bits(test) >> 24 & code_mask);
    }
    for (uint64_t at = 0; at < layout.codes_offset; at += layout.record_bytes) {
        const float scale = (float)random_bits(test) * 0x1p-31F - 1;
        const uint32_t zero = random_bits(test) >> (32 - layout.bits);
        const GroupScale wide = {scale, -scale * ((float)zero + 0.3F)};
        if (layout.record_bytes == WIDE_RECORD_BYTES) {
            memcpy(row + at, &wide, sizeof wide);
        } else {
            store_u32(row + at, (float_to_bits(scale) & ~GROUP_ZERO_MASK) | zero);
        }
    }
}

/* Whole numbers with 127 in each block, which int8 holds exactly. Token 0 is all extremes. */
static const float *exact_input(Checker *test, size_t columns) {
    float *values = random_floats(test, TOKENS * columns, 127);
    for (size_t token = 0; token < TOKENS; token++) {
        float *row = values + token * columns;
        for (size_t i = 0; i < columns; i++) {
            row[i] = token == 0 || i % 32 == 5 ? 127 : roundf(row[i]);
        }
    }
    return values;
}

static const float *multiply(Checker *test, const RowFormat *format, const uint8_t *rows,
                             const MatmulInput *input) {
    const CpuBackend cpu = guarded_cpu(test, test->kernels, test->many_threads,
                                       cpu_matmul_scratch(test->kernels, format, input->tokens));
    float *out = guarded_floats(test, (size_t)input->tokens * ROWS);
    cpu_matmul_prepare(&cpu, format, input);
    cpu_matmul(&cpu, format, input, rows, ROWS, out, ROWS);
    return out;
}

static void check_products(Checker *test, const RowFormat *format, const uint8_t *rows,
                           const MatmulInput *input) {
    const float *out = multiply(test, format, rows, input);
    float *weights = guarded_floats(test, format->columns);
    for (size_t i = 0; i < (size_t)input->tokens * ROWS; i++) {
        const float *values = input->values + i / ROWS * format->columns;
        row_unpack(format, rows + i % ROWS * format->bytes, weights);
        double difference = out[i];
        double magnitude = 0;
        for (size_t column = 0; column < format->columns; column++) {
            difference -= (double)weights[column] * values[column];
            magnitude += fabs((double)weights[column] * values[column]);
        }
        /* FP8 may be multiplied as int16. */
        CHECK(test, fabs(difference) <= (format->type == TYPE_F8_SCALED ? 3e-4 : 1e-5) * magnitude);
    }
}

static void check_format(Checker *test, WeightType type, uint32_t columns, uint32_t group) {
    RowFormat format;
    CHECK(test, row_format_make(type, columns, group, &format));
    (void)snprintf(test->subject, sizeof test->subject, "%s, %u columns in groups of %u",
                   type_find(type)->name, columns, group);
    uint8_t *rows = guarded_bytes(test, ROWS * format.bytes);
    for (size_t row = 0; row < ROWS; row++) {
        random_row(test, &format, rows + row * format.bytes);
    }
    const float *values = exact_input(test, columns);
    check_products(test, &format, rows, &(MatmulInput){values + columns, 1, NULL, NULL});
    check_products(test, &format, rows, &(MatmulInput){values, TOKENS, NULL, NULL});
    guarded_release(test);
}

/* One model may mix widths, whose activations are prepared in different orders. */
static void check_sharing(Checker *test) {
    static const WeightType types[] = {TYPE_INT2, TYPE_INT3, TYPE_INT4, TYPE_INT8, TYPE_INT4_WIDE};
    RowFormat formats[COUNT_OF(types)];
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        CHECK(test, row_format_make(types[i], 256, 128, &formats[i]));
        for (size_t j = 0; j <= i; j++) {
            CHECK(test,
                  cpu_matmul_shares_input(test->kernels, &formats[i], &formats[j]) == (i == j));
        }
    }
}

static void check_set(Checker *test) {
    static const uint32_t shapes[][2] = {{64, 64},   {64, 32},  {576, 32}, {576, 96}, {576, 128},
                                         {576, 576}, {128, 16}, {96, 32},  {300, 24}};
    for (uint32_t id = 0; id < TYPE_COUNT; id++) {
        for (size_t i = 0; type_find(id) && type_find(id)->group_bytes && i < COUNT_OF(shapes);
             i++) {
            check_format(test, id, shapes[i][0], shapes[i][1]);
        }
    }
    check_sharing(test);
}

int main(void) {
    return check_every_set(check_set);
}
