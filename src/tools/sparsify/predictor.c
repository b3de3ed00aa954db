#include "tools/sparsify/predictor.h"

#include "base/progress.h"
#include "quant/quantize.h"

#include <stdio.h>
#include <string.h>

#define STEPS_A_LAYER 1000
/* A hidden unit that carries every bias is stored this much larger. Otherwise its large weights
 * would take the precision of their neighbours in a block of fc2. */
#define BIAS_UNIT_GAIN 8.0F

Predictor carve_predictor(Carving *block, const DenseModel *model) {
    const Matrix inputs = carve_matrix(block, 3, model->width);
    const Matrix hidden = carve_matrix(block, 2, model->rank);
    Predictor predictor = {.reduce = carve_matrix(block, model->rank, model->width + 1)};
    predictor.expand = carve_matrix(block, model->neurons, model->rank + 1);
    if (block->base) {
        predictor.mean = matrix_row(inputs, 0);
        predictor.spread = matrix_row(inputs, 1);
        predictor.unit = matrix_row(inputs, 2);
        predictor.pooling = matrix_row(hidden, 0);
        predictor.hidden_mean = matrix_row(hidden, 1);
    }
    return predictor;
}

Carving fitting_clear_space(const Fitting *fitting) {
    memset(fitting->space.base, 0, fitting->space.bytes);
    return (Carving){.base = fitting->space.base};
}

snug_status fitting_report(const Fitting *fitting, double share, snug_error *error) {
    char step[64];
    snprintf(step, sizeof step, "fitting layer %u of %u", fitting->layer + 1,
             fitting->model->layer_count);
    return progress_report(fitting->progress, step,
                           (uint64_t)((fitting->layer + share) * STEPS_A_LAYER),
                           (uint64_t)fitting->model->layer_count * STEPS_A_LAYER, error);
}

void predictor_features(const Fitting *fitting, const uint8_t *sample, float *features) {
    const Predictor *predictor = &fitting->predictor;
    const uint32_t width = fitting->model->width;
    sample_input(fitting->model, sample, features);
    const float c = features[width] = dot(predictor->unit, features, width);
    for (uint32_t i = 0; i < width; i++) {
        features[i] = (features[i] - predictor->mean[i] * c) / predictor->spread[i];
    }
}

static float gain_of(const Predictor *predictor, uint32_t unit) {
    return predictor->pooling[unit] == 1 ? BIAS_UNIT_GAIN : 1;
}

static void fold_reduce(const Fitting *fitting, uint32_t unit, float *row) {
    const Predictor *predictor = &fitting->predictor;
    const uint32_t width = fitting->model->width;
    const float *fitted = matrix_row(predictor->reduce, unit);
    for (uint32_t i = 0; i < width; i++) {
        row[i] = fitted[i] / predictor->spread[i];
    }
    add_scaled(row, fitted[width] - dot(row, predictor->mean, width), predictor->unit, width);
    /* A row that sums to zero ignores the mean of p, as LayerNorm does. */
    float sum = 0;
    for (uint32_t i = 0; fitting->model->norm.centered && i < width; i++) {
        sum += row[i];
    }
    for (uint32_t i = 0; i < width; i++) {
        row[i] = (row[i] - sum / (float)width) * gain_of(predictor, unit) / predictor->usual_size;
    }
}

static void fold_expand(const Fitting *fitting, uint32_t neuron, float *row) {
    const Predictor *predictor = &fitting->predictor;
    const uint32_t rank = fitting->model->rank;
    const float *fitted = matrix_row(predictor->expand, neuron);
    const float bias = fitted[rank] - dot(fitted, predictor->hidden_mean, rank);
    for (uint32_t i = 0; i < rank; i++) {
        row[i] = (fitted[i] + bias * predictor->pooling[i]) / gain_of(predictor, i);
    }
}

bool predictor_store(const Fitting *fitting) {
    const DenseModel *model = fitting->model;
    float *row = (float *)fitting->space.base;
    uint8_t *out = fitting->stored;
    bool fits = true;
    for (uint32_t i = 0; i < model->rank; i++, out += model->reduce.bytes) {
        fold_reduce(fitting, i, row);
        fits &= row_quantize(&model->reduce, row, out);
    }
    for (uint32_t i = 0; i < model->neurons; i++, out += model->expand.bytes) {
        fold_expand(fitting, i, row);
        fits &= row_quantize(&model->expand, row, out);
    }
    return fits;
}
