#include "tools/sparsify/samples.h"

#include "base/file.h"
#include "base/size.h"
#include "os/limits.h"
#include "quant/half.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>

/* ---- Samples and their file ---- */

static uint64_t firing_offset(const DenseModel *model) {
    return sizeof(float) + (uint64_t)model->width * sizeof(uint16_t);
}

uint64_t sample_bytes(const DenseModel *model) {
    return firing_offset(model) + size_div_up(model->neurons, 8);
}

/* Returns false if a value is not finite. */
static bool sample_set_input(const DenseModel *model, const float *input, uint8_t *sample) {
    double mean = 0, squares = 0;
    for (uint32_t i = 0; model->norm.centered && i < model->width; i++) {
        mean += input[i];
    }
    mean /= model->width;
    for (uint32_t i = 0; i < model->width; i++) {
        squares += (input[i] - mean) * (input[i] - mean);
    }
    const double rms = fmax(sqrt(squares / model->width + model->norm.epsilon), 1e-12);
    store_u32(sample, float_to_bits((float)rms));
    for (size_t i = 0; i < model->width; i++) {
        store_u16(sample + sizeof(float) + 2 * i, f16_from_float((float)((input[i] - mean) / rms)));
    }
    return isfinite(squares);
}

/* Also adds 1 to the count of each neuron that fired. */
static void sample_set_firing(const DenseModel *model, const float *activations, uint8_t *sample,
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

static uint64_t sample_offset(const SampleStore *store, uint32_t layer, uint32_t token) {
    return size_mul((uint64_t)layer * store->tokens + token, sample_bytes(store->model));
}

static uint64_t predictor_offset(const SampleStore *store, uint32_t layer) {
    return size_add(sample_offset(store, store->model->layer_count, 0),
                    layer * predictor_bytes(store->model));
}

static snug_status explain(const SampleStore *store, int code, snug_error *error) {
    if (code == 0) {
        return SNUG_OK;
    }
    return FAIL(error, SNUG_FAILED,
                "cannot keep the samples in a temporary file in %s: %s; free some space, choose "
                "another disk or lower --chunks",
                store->target.folder, strerror(code));
}

snug_status sample_store_open(SampleStore *store, const char *beside, const DenseModel *model,
                              uint32_t tokens, uint64_t other_bytes, snug_error *error) {
    store->model = model;
    store->tokens = tokens;
    snprintf(store->path, sizeof store->path, "%s.tmp", beside);
    TRY(explain(store, os_output_create_scratch(store->path, &store->target), error));
    store->is_open = true;
    const uint64_t bytes = predictor_offset(store, model->layer_count);
    TRY(tmpfs_check_room(store->target.folder, size_add(bytes, other_bytes), error));
    store->tmpfs_bytes = os_folder_is_in_memory(store->target.folder) ? bytes + other_bytes : 0;
    uint64_t free_bytes;
    if (os_path_free_bytes(store->target.folder, &free_bytes) == 0 &&
        free_bytes < size_add(bytes, other_bytes)) {
        return FAIL(error, SNUG_FAILED,
                    "%s needs %s, and %s more for samples meanwhile, but its disk has only %s of "
                    "space free; make room, choose another disk or lower --chunks",
                    beside, size_format(other_bytes).text, size_format(bytes).text,
                    size_format(free_bytes).text);
    }
    return SNUG_OK;
}

void sample_store_close(SampleStore *store) {
    if (store->is_open) {
        os_output_close(&store->target);
    }
    store->is_open = false;
}

static snug_status write_at(const SampleStore *store, uint64_t offset, const void *data,
                            size_t bytes, snug_error *error) {
    return explain(store, os_file_write(store->target.handle, offset, data, bytes), error);
}

static snug_status read_at(const SampleStore *store, uint64_t offset, void *out, size_t bytes,
                           snug_error *error) {
    size_t got = 0;
    const int code = os_file_read(store->target.handle, offset, out, bytes, bytes, &got);
    return explain(store, code == 0 && got < bytes ? EIO : code, error);
}

snug_status sample_store_read(const SampleStore *store, uint32_t layer, uint32_t first,
                              uint32_t count, uint8_t *samples, snug_error *error) {
    return read_at(store, sample_offset(store, layer, first), samples,
                   count * sample_bytes(store->model), error);
}

snug_status sample_store_write_predictor(const SampleStore *store, uint32_t layer,
                                         const uint8_t *rows, snug_error *error) {
    return write_at(store, predictor_offset(store, layer), rows, predictor_bytes(store->model),
                    error);
}

snug_status sample_store_read_predictor(const SampleStore *store, uint32_t layer, uint8_t *rows,
                                        snug_error *error) {
    return read_at(store, predictor_offset(store, layer), rows, predictor_bytes(store->model),
                   error);
}

/* ---- Profiling ---- */

static snug_status record_value(void *user, ValueId id, const float *values, uint32_t rows,
                                snug_error *error) {
    Profiler *profiler = user;
    const DenseModel *model = profiler->store->model;
    const DenseLayer *layer = &model->layers[profiler->layer];
    const uint64_t bytes = sample_bytes(model);
    for (uint64_t row = 0; id == layer->input && row < rows; row++) {
        if (!sample_set_input(model, values + row * model->width,
                              profiler->samples + row * bytes)) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s gave values that are not finite in layer %u: its weights are damaged. "
                        "Download it again",
                        model->checkpoint->path, profiler->layer);
        }
    }
    if (id != layer->activations) {
        return SNUG_OK;
    }
    for (uint64_t row = 0; row < rows; row++) {
        sample_set_firing(model, values + row * model->neurons, profiler->samples + row * bytes,
                          profiler->counts + (uint64_t)profiler->layer * model->neurons);
    }
    TRY(write_at(profiler->store, sample_offset(profiler->store, profiler->layer, profiler->tokens),
                 profiler->samples, rows * bytes, error));
    if (++profiler->layer == model->layer_count) {
        profiler->layer = 0;
        profiler->tokens += rows;
    }
    return SNUG_OK;
}

PassWatcher profiler_watcher(Profiler *profiler) {
    return (PassWatcher){
        .see = record_value, .user = profiler, .op_count = profiler->store->model->op_count};
}

double profiler_sparsity(const Profiler *profiler) {
    const DenseModel *model = profiler->store->model;
    const uint64_t neurons = (uint64_t)model->layer_count * model->neurons;
    double firings = 0;
    for (uint64_t i = 0; i < neurons; i++) {
        firings += profiler->counts[i];
    }
    return 1 - firings / ((double)neurons * profiler->tokens);
}
