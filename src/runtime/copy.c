#include "runtime/copy.h"

#include "quant/blocks.h"

#include <math.h>
#include <string.h>

/* Sampling must not slow a prompt down, and more rows than this add little. */
#define ROWS_A_PASS 32
#define ENOUGH_SAMPLES 256
/* Every column counts as having this share of the mean square more, and few samples add to it. */
#define LEAST_FLOOR 0.05F

/* Until copy_begin, `copy_scales` holds sums of squares. Each row adds 1 in all, so that a token
 * with huge values, as the first often has, counts no more than another. */
void copy_sample_inputs(WeightStore *store, MatrixId id, const float *rows, uint32_t count) {
    ResidentMatrix *matrix = &store->matrices[id];
    const uint64_t columns = store->graph->matrices[id].format.columns;
    float *restrict sums = matrix->copy_scales;
    for (uint64_t row = size_sub(count, ROWS_A_PASS);
         row < count && matrix->copy_samples < ENOUGH_SAMPLES; row++) {
        const float *restrict values = rows + row * columns;
        /* Both loops go by whole blocks, which the compiler turns into vectors. */
        float parts[BLOCK_VALUES] = {0}, total = 0;
        for (uint64_t at = 0; at < columns; at += COUNT_OF(parts)) {
            for (uint64_t i = 0; i < COUNT_OF(parts); i++) {
                parts[i] += values[at + i] * values[at + i];
            }
        }
        for (uint64_t i = 0; i < COUNT_OF(parts); i++) {
            total += parts[i];
        }
        if (!isnormal(total)) {
            continue;
        }
        const float inverse = 1 / total;
        if (matrix->copy_samples++ == 0) {
            memset(sums, 0, columns * sizeof *sums);
        }
        for (uint64_t at = 0; at < columns; at += COUNT_OF(parts)) {
            for (uint64_t i = 0; i < COUNT_OF(parts); i++) {
                sums[at + i] += values[at + i] * values[at + i] * inverse;
            }
        }
    }
}

void copy_begin(WeightStore *store, MatrixId id) {
    const ResidentMatrix *matrix = &store->matrices[id];
    const uint32_t columns = store->graph->matrices[id].format.columns;
    const float samples = (float)matrix->copy_samples;
    for (uint32_t i = 0; i < columns; i++) {
        const float square =
            samples > 0 ? (matrix->copy_scales[i] * (float)columns + 1) / samples + LEAST_FLOOR : 1;
        matrix->copy_scales[i] = sqrtf(sqrtf(square));
    }
}

void copy_write(const WeightStore *store, const CpuBackend *cpu, const MatrixScan *scan) {
    const RowFormat *format = &store->graph->matrices[scan->matrix].format;
    cpu_requantize(cpu, format, scan->rows, scan->count, store->matrices[scan->matrix].copy_scales,
                   weight_store_copy(store, scan->matrix)->data +
                       scan->first * cpu_low_bit_format(format).bytes);
}

void copy_end(WeightStore *store, MatrixId id) {
    ResidentMatrix *matrix = &store->matrices[id];
    for (uint32_t i = 0; i < store->graph->matrices[id].format.columns; i++) {
        matrix->copy_scales[i] = 1 / matrix->copy_scales[i];
    }
    matrix->is_copied = true;
}
