#include "format/torch/firing_counts.h"

#include "base/size.h"
#include "format/diagnosis.h"
#include "format/directory.h"
#include "quant/half.h"

#include <float.h>
#include <inttypes.h>
#include <string.h>

#define COUNTS_AT_ONCE 1024

/* Returns a negative number for a type that cannot hold counts. */
static double count_at(WeightType type, const uint8_t *bytes) {
    union {
        int64_t whole;
        double real;
    } wide;
    switch (type) {
    case TYPE_I16:
        return (int16_t)load_u16(bytes);
    case TYPE_I32:
        return (int32_t)load_u32(bytes);
    case TYPE_F16:
        return load_f16(bytes);
    case TYPE_BF16:
        return bf16_to_float(load_u16(bytes));
    case TYPE_F32:
        return load_f32(bytes);
    case TYPE_I64:
    case TYPE_F64:
        memcpy(&wide, bytes, sizeof wide);
        return type == TYPE_I64 ? (double)wide.whole : wide.real;
    default:
        return -1;
    }
}

static snug_status read_counts(File *file, const Tensor *saved, uint32_t neurons, float *counts,
                               snug_error *error) {
    const uint64_t size = type_find(saved->type)->block_bytes;
    if (!tensor_is_dense(saved) || saved->bytes != neurons * size) {
        return FAIL(error, SNUG_BAD_MODEL, "%s has shape %s, but the layer has %" PRIu32 " neurons",
                    file->path, tensor_shape_format(saved).text, neurons);
    }
    uint8_t stored[COUNTS_AT_ONCE * sizeof(double)];
    for (uint32_t i = 0; i < neurons; i++) {
        if (i % COUNTS_AT_ONCE == 0) {
            TRY(file_read(file, saved->offset + i * size, stored,
                          size_min(neurons - i, COUNTS_AT_ONCE) * size, error));
        }
        const double count = count_at(saved->type, stored + i % COUNTS_AT_ONCE * size);
        if (!(count >= 0 && count <= FLT_MAX)) {
            return FAIL(error, SNUG_BAD_MODEL, "value %" PRIu32 " of %s is not a count", i,
                        file->path);
        }
        counts[i] = (float)count;
    }
    return SNUG_OK;
}

static snug_status read_file(Checkpoint *saved, File *file, uint32_t neurons, float *counts,
                             snug_error *error) {
    Ledger *ledger = saved->arena.ledger;
    Directory directory = {
        .ledger = ledger, .checkpoint = saved, .bare_tensor = true, .tensors = {.ledger = ledger}};
    if (diagnose_format(file, &saved->format, NULL) != SNUG_OK || saved->format != FORMAT_PYTORCH) {
        return FAIL(error, SNUG_BAD_MODEL, "%s is not a PyTorch file", file->path);
    }
    TRY(pytorch_read(&directory, file, error));
    return read_counts(file, saved->tensors, neurons, counts, error);
}

snug_status firing_counts_read(Ledger *ledger, const Checkpoint *model, uint32_t layer,
                               uint32_t neurons, float *counts, bool *found, snug_error *error) {
    const char *weights = model->files[0]->path;
    const char *slash = strrchr(weights, '/');
    File *file = NULL;
    Checkpoint saved = {.arena = {.ledger = ledger}, .files = &file, .file_count = 1};
    saved.path = arena_format(&saved.arena, "%.*sactivation/activation_%" PRIu32 ".pt",
                              slash ? (int)(slash + 1 - weights) : 0, weights, layer);
    if (!saved.path) {
        return FAIL_MEMORY(ledger, "the neurons' statistics", error);
    }
    *found = file_is_local(model->files[0]) && os_path_kind_of(saved.path) != OS_PATH_ABSENT;
    snug_status status = *found ? file_open(ledger, saved.path, &file, error) : SNUG_OK;
    if (*found && status == SNUG_OK) {
        status = read_file(&saved, file, neurons, counts, error);
    }
    file_close(file);
    ledger_free(saved.tensors);
    arena_release(&saved.arena);
    return status;
}
