/* Checks that attention stays within the range of f16, the limit of every KV cache type. A token
 * that leaves the range is turned into NaN, which reaches only its own sequence's logits, from that
 * token on. So one request fails, and its cached prefix and all others are unharmed. */
#include "runtime/runtime.h"

#include "quant/half.h"

#include <math.h>
#include <string.h>

/* Below this magnitude, f16 is subnormal and has lost two bits of its precision. */
#define TINY_VALUE 0x1p-16F
/* Trained output projections amplify far less than this, so tiny inputs hardly matter to them. */
#define MAX_PROJECTION_GAIN 0x1p10F

static void fill_with_nan(float *row, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        row[i] = NAN;
    }
}

/* Whether `largest` fits f16. An overflow is recorded; NaN is not, as it has an earlier cause. */
static bool check_f16_range(Runtime *runtime, const char *what, float largest) {
    if (largest > F16_LARGEST) {
        error_set(&runtime->out_of_range, SNUG_BAD_MODEL,
                  "its attention has a %s of %.3g, and the 16-bit KV cache ends at %.0f", what,
                  largest, F16_LARGEST);
    }
    return largest <= F16_LARGEST;
}

void cache_range_check_inputs(Runtime *runtime, const AttentionOp *attention, float *queries,
                              float *keys, float *values, uint32_t tokens) {
    const CpuBackend *cpu = &runtime->cpu;
    const uint32_t width = attention->heads * attention->head_size;
    const uint32_t kv_width = attention->kv_heads * attention->head_size;
    for (uint64_t token = 0; token < tokens; token++) {
        /* Queries are not cached, but a huge one would magnify the error of keys that underflow. */
        float *query = queries != NULL ? queries + token * width : NULL;
        if (query != NULL && !check_f16_range(runtime, "query", cpu_max_abs(cpu, query, width))) {
            fill_with_nan(query, width);
        }
        if (keys == NULL) {
            continue;
        }
        float *key = keys + token * kv_width;
        float *row = values + token * kv_width;
        const float largest = cpu_max_abs(cpu, row, kv_width);
        if (!check_f16_range(runtime, "key", cpu_max_abs(cpu, key, kv_width)) ||
            !check_f16_range(runtime, "value", largest)) {
            fill_with_nan(key, kv_width);
            memset(row, 0, kv_width * sizeof *row);
        } else if (largest > 0 && largest < F16_SMALLEST) {
            row[0] = F16_SMALLEST; /* zeros would evade cache_range_check_projection */
        }
    }
}

/* Whether every value is tiny. For an ordinary row, the scan stops at the first few values. */
static bool is_tiny(const float *row, uint32_t count) {
    uint32_t i = 0;
    while (i < count && fabsf(row[i]) < TINY_VALUE) {
        i++;
    }
    return i == count;
}

void cache_range_check_projection(Runtime *runtime, const Weight *matrix, const float *in,
                                  float *out, uint32_t tokens) {
    const uint32_t columns = matrix->format.columns;
    for (uint32_t token = 0; token < tokens; token++, in += columns, out += matrix->rows) {
        if (is_tiny(in, columns) &&
            cpu_max_abs(&runtime->cpu, out, matrix->rows) >
                MAX_PROJECTION_GAIN * cpu_max_abs(&runtime->cpu, in, columns)) {
            error_set(&runtime->out_of_range, SNUG_BAD_MODEL,
                      "%.200s magnifies values that are too small for the 16-bit KV cache",
                      matrix->name);
            fill_with_nan(out, matrix->rows);
        }
    }
}

snug_status cache_range_explain_logits(const Runtime *runtime, size_t position, snug_error *error) {
    const char *path = runtime->weights.checkpoint->path;
    if (runtime->out_of_range.status != SNUG_OK) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s cannot be computed rightly at position %zu: %s. Download it again, or use "
                    "a checkpoint that runs in float16",
                    path, position, runtime->out_of_range.message);
    }
    const bool all_checked = runtime->devices == NULL && runtime->ranks == NULL;
    return FAIL(error, SNUG_BAD_MODEL,
                "%s gave logits that are not finite at position %zu: its weights are damaged%s. "
                "Download or convert it again",
                path, position,
                all_checked ? "" : ", or its attention leaves the range of the 16-bit KV cache");
}
