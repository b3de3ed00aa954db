#include "tools/sparsify/spool.h"

#include "base/size.h"
#include "base/tmpfs.h"
#include "os/fs.h"
#include "os/limits.h"
#include "quant/half.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>

static uint64_t firing_offset(const DenseModel *model) {
    return sizeof(float) + (uint64_t)model->width * sizeof(uint16_t);
}

uint64_t sample_bytes(const DenseModel *model) {
    return firing_offset(model) + size_div_up(model->neurons, 8);
}

bool sample_set_input(const DenseModel *model, const float *input, uint8_t *sample) {
    double mean = 0, squares = 0;
    for (uint32_t i = 0; model->norm.centered && i < model->width; i++) {
        mean += input[i];
    }
    mean /= model->width;
    for (uint32_t i = 0; i < model->width; i++) {
        squares += (input[i] - mean) * (input[i] - mean);
    }
    const double size = fmax(sqrt(squares / model->width + model->norm.epsilon), 1e-12);
    store_u32(sample, float_to_bits((float)size));
    for (size_t i = 0; i < model->width; i++) {
        store_u16(sample + sizeof(float) + 2 * i,
                  f16_from_float((float)((input[i] - mean) / size)));
    }
    return isfinite(squares);
}

void sample_set_firing(const DenseModel *model, const float *activations, uint8_t *sample,
                       int32_t *counts) {
    uint8_t *firing = sample + firing_offset(model);
    memset(firing, 0, size_div_up(model->neurons, 8));
    for (uint32_t i = 0; i < model->neurons; i++) {
        const bool fired = activations[i] != 0;
        firing[i / 8] |= (uint8_t)(fired << i % 8);
        counts[i] += fired;
    }
}

float sample_input(const DenseModel *model, const uint8_t *sample, float *input) {
    RowFormat format;
    row_format_make(TYPE_F16, model->width, 0, &format);
    row_unpack(&format, sample + sizeof(float), input);
    return load_f32(sample);
}

const uint8_t *sample_firing(const DenseModel *model, const uint8_t *sample) {
    return sample + firing_offset(model);
}

static uint64_t sample_offset(const Spool *spool, uint32_t layer, uint32_t token) {
    return size_mul((uint64_t)layer * spool->tokens + token, sample_bytes(spool->model));
}

static uint64_t predictor_offset(const Spool *spool, uint32_t layer) {
    return size_add(sample_offset(spool, spool->model->layer_count, 0),
                    layer * subject_predictor_bytes(spool->model));
}

static snug_status explain(const Spool *spool, int code, snug_error *error) {
    if (code == 0) {
        return SNUG_OK;
    }
    return FAIL(error, SNUG_FAILED,
                "cannot keep the samples in a temporary file in %s: %s; free some space, choose "
                "another disk or lower --chunks",
                spool->target.folder, strerror(code));
}

snug_status spool_open(Spool *spool, const char *beside, const DenseModel *model, uint32_t tokens,
                       uint64_t other_bytes, snug_error *error) {
    spool->model = model;
    spool->tokens = tokens;
    snprintf(spool->path, sizeof spool->path, "%s.tmp", beside);
    TRY(explain(spool, output_file_create_scratch(spool->path, &spool->target), error));
    spool->is_open = true;
    const uint64_t bytes = predictor_offset(spool, model->layer_count);
    TRY(tmpfs_check_room(spool->target.folder, size_add(bytes, other_bytes), error));
    spool->tmpfs_bytes = os_folder_is_in_memory(spool->target.folder) ? bytes + other_bytes : 0;
    uint64_t room;
    if (fs_free_bytes(spool->target.folder, &room) == 0 && room < size_add(bytes, other_bytes)) {
        return FAIL(error, SNUG_FAILED,
                    "%s needs %s, and %s more for samples meanwhile, but its disk has only %s of "
                    "space free; make room, choose another disk or lower --chunks",
                    beside, size_format(other_bytes).text, size_format(bytes).text,
                    size_format(room).text);
    }
    return SNUG_OK;
}

void spool_close(Spool *spool) {
    if (spool->is_open) {
        output_file_close(&spool->target);
    }
    spool->is_open = false;
}

static snug_status put(const Spool *spool, uint64_t offset, const void *data, size_t bytes,
                       snug_error *error) {
    return explain(spool, fs_write(spool->target.descriptor, offset, data, bytes), error);
}

static snug_status get(const Spool *spool, uint64_t offset, void *out, size_t bytes,
                       snug_error *error) {
    size_t got = 0;
    const int code = os_file_read(spool->target.descriptor, offset, out, bytes, bytes, &got);
    return explain(spool, code == 0 && got < bytes ? EIO : code, error);
}

snug_status spool_put_samples(const Spool *spool, uint32_t layer, uint32_t first, uint32_t count,
                              const uint8_t *samples, snug_error *error) {
    return put(spool, sample_offset(spool, layer, first), samples,
               count * sample_bytes(spool->model), error);
}

snug_status spool_get_samples(const Spool *spool, uint32_t layer, uint32_t first, uint32_t count,
                              uint8_t *samples, snug_error *error) {
    return get(spool, sample_offset(spool, layer, first), samples,
               count * sample_bytes(spool->model), error);
}

snug_status spool_put_predictor(const Spool *spool, uint32_t layer, const uint8_t *rows,
                                snug_error *error) {
    return put(spool, predictor_offset(spool, layer), rows, subject_predictor_bytes(spool->model),
               error);
}

snug_status spool_get_predictor(const Spool *spool, uint32_t layer, uint8_t *rows,
                                snug_error *error) {
    return get(spool, predictor_offset(spool, layer), rows, subject_predictor_bytes(spool->model),
               error);
}
