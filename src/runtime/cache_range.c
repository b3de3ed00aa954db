#include "runtime/cache_range.h"

#include "quant/half.h"

#include <math.h>
#include <string.h>

/* Below this, f16 has lost two bits of its precision. */
#define FAINT 0x1p-16F
/* Trained projections stay far below this gain, so their faint inputs hardly count. */
#define LARGEST_GAIN 0x1p10F

static void poison(float *row, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        row[i] = NAN;
    }
}

/* A row that is not finite comes of damaged weights, or of a token that was poisoned earlier. */
static bool fits(runtime *machine, const char *what, float largest) {
    if (largest > F16_LARGEST) {
        error_set(&machine->out_of_range, SNUG_BAD_MODEL,
                  "its attention has a %s of %.3g, and the 16-bit KV cache ends at %.0f", what,
                  largest, F16_LARGEST);
    }
    return largest <= F16_LARGEST;
}

void cache_range_check_inputs(runtime *machine, const attention_op *shape, float *queries,
                              float *keys, float *values, uint32_t tokens) {
    const cpu *backend = &machine->backend;
    const uint32_t width = shape->heads * shape->head_size;
    const uint32_t kv_width = shape->kv_heads * shape->head_size;
    for (uint64_t token = 0; token < tokens; token++) {
        /* Queries are not cached, but only huge ones would magnify keys that underflow. */
        float *query = queries + token * width;
        if (!fits(machine, "query", cpu_largest(backend, query, width))) {
            poison(query, width);
        }
        if (keys == NULL) {
            continue;
        }
        float *key = keys + token * kv_width;
        float *row = values + token * kv_width;
        const float largest = cpu_largest(backend, row, kv_width);
        if (!fits(machine, "key", cpu_largest(backend, key, kv_width)) ||
            !fits(machine, "value", largest)) {
            poison(key, kv_width);
            memset(row, 0, kv_width * sizeof *row);
        } else if (largest > 0 && largest < F16_SMALLEST) {
            row[0] = F16_SMALLEST; /* zeros would hide the projection's gain */
        }
    }
}

/* An ordinary row settles this with its first values. */
static bool is_faint(const float *row, uint32_t count) {
    uint32_t i = 0;
    while (i < count && fabsf(row[i]) < FAINT) {
        i++;
    }
    return i == count;
}

void cache_range_check_projection(runtime *machine, const weight *matrix, const float *in,
                                  float *out, uint32_t tokens) {
    const uint32_t columns = matrix->format.columns;
    for (uint32_t token = 0; token < tokens; token++, in += columns, out += matrix->rows) {
        if (is_faint(in, columns) &&
            cpu_largest(&machine->backend, out, matrix->rows) >
                LARGEST_GAIN * cpu_largest(&machine->backend, in, columns)) {
            error_set(&machine->out_of_range, SNUG_BAD_MODEL,
                      "%.200s magnifies values that are too small for the 16-bit KV cache",
                      matrix->name);
            poison(out, matrix->rows);
        }
    }
}

snug_status cache_range_explain_logits(const runtime *machine, size_t position, snug_error *error) {
    const char *path = machine->loaded.source->path;
    if (machine->out_of_range.status != SNUG_OK) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s cannot be computed rightly at position %zu: %s. Download it again, or use "
                    "a checkpoint that runs in float16",
                    path, position, machine->out_of_range.message);
    }
    const bool all_checked = machine->accelerators == NULL && machine->pipe == NULL;
    return FAIL(error, SNUG_BAD_MODEL,
                "%s gave logits that are not finite at position %zu: its weights are damaged%s. "
                "Download or convert it again",
                path, position,
                all_checked ? "" : ", or its attention leaves the range of the 16-bit KV cache");
}
