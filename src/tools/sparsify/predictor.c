#include "tools/sparsify/predictor.h"

#include "base/progress.h"
#include "quant/quantize.h"

#include <stdio.h>
#include <string.h>

#define STEPS_A_LAYER 1000
/* A hidden unit that carries every bias is stored this much larger. Otherwise its large weights
 * would take the precision of their neighbours in a block of fc2. */
#define BIAS_UNIT_GAIN 8.0F

predictor carve_predictor(carving *block, const subject *model) {
    const matrix inputs = carve_matrix(block, 3, model->width);
    const matrix hidden = carve_matrix(block, 2, model->rank);
    predictor fit = {.reduce = carve_matrix(block, model->rank, model->width + 1)};
    fit.expand = carve_matrix(block, model->neurons, model->rank + 1);
    if (block->base) {
        fit.mean = matrix_row(inputs, 0);
        fit.spread = matrix_row(inputs, 1);
        fit.unit = matrix_row(inputs, 2);
        fit.pooling = matrix_row(hidden, 0);
        fit.hidden_mean = matrix_row(hidden, 1);
    }
    return fit;
}

carving fitting_clear_space(const fitting *work) {
    memset(work->space.base, 0, work->space.bytes);
    return (carving){.base = work->space.base};
}

snug_status fitting_report(const fitting *work, double share, snug_error *error) {
    char step[64];
    snprintf(step, sizeof step, "fitting layer %u of %u", work->layer + 1,
             work->model->layer_count);
    return progress_report(work->progress, step, (uint64_t)((work->layer + share) * STEPS_A_LAYER),
                           (uint64_t)work->model->layer_count * STEPS_A_LAYER, error);
}

void predictor_features(const fitting *work, const uint8_t *sample, float *features) {
    const predictor *fit = &work->fit;
    const uint32_t width = work->model->width;
    sample_input(work->model, sample, features);
    const float c = features[width] = dot(fit->unit, features, width);
    for (uint32_t i = 0; i < width; i++) {
        features[i] = (features[i] - fit->mean[i] * c) / fit->spread[i];
    }
}

static float gain_of(const predictor *fit, uint32_t unit) {
    return fit->pooling[unit] == 1 ? BIAS_UNIT_GAIN : 1;
}

static void fold_reduce(const fitting *work, uint32_t unit, float *row) {
    const predictor *fit = &work->fit;
    const uint32_t width = work->model->width;
    const float *fitted = matrix_row(fit->reduce, unit);
    for (uint32_t i = 0; i < width; i++) {
        row[i] = fitted[i] / fit->spread[i];
    }
    add_scaled(row, fitted[width] - dot(row, fit->mean, width), fit->unit, width);
    /* A row that sums to zero ignores the mean of p, as LayerNorm does. */
    float sum = 0;
    for (uint32_t i = 0; work->model->norm.centered && i < width; i++) {
        sum += row[i];
    }
    for (uint32_t i = 0; i < width; i++) {
        row[i] = (row[i] - sum / (float)width) * gain_of(fit, unit) / fit->usual_size;
    }
}

static void fold_expand(const fitting *work, uint32_t neuron, float *row) {
    const predictor *fit = &work->fit;
    const uint32_t rank = work->model->rank;
    const float *fitted = matrix_row(fit->expand, neuron);
    const float bias = fitted[rank] - dot(fitted, fit->hidden_mean, rank);
    for (uint32_t i = 0; i < rank; i++) {
        row[i] = (fitted[i] + bias * fit->pooling[i]) / gain_of(fit, i);
    }
}

bool predictor_store(const fitting *work) {
    const subject *model = work->model;
    float *row = (float *)work->space.base;
    uint8_t *out = work->stored;
    bool fits = true;
    for (uint32_t i = 0; i < model->rank; i++, out += model->reduce.bytes) {
        fold_reduce(work, i, row);
        fits &= row_quantize(&model->reduce, row, out);
    }
    for (uint32_t i = 0; i < model->neurons; i++, out += model->expand.bytes) {
        fold_expand(work, i, row);
        fits &= row_quantize(&model->expand, row, out);
    }
    return fits;
}
