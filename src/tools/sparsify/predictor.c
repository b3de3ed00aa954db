#include "tools/sparsify/predictor.h"

#include "base/error.h"
#include "base/size.h"
#include "quant/quantize.h"

#include <stdio.h>
#include <string.h>

/* ---- Fitting and storing ---- */

#define PROGRESS_STEPS_PER_LAYER 1000
/* The hidden unit that carries every bias is stored this much larger. That shrinks its weights in
 * fc2, which would otherwise cost the other weights in their quantisation block precision. */
#define BIAS_UNIT_GAIN 8.0F

Bump fitting_clear_scratch(const Fitting *fitting) {
    memset(fitting->scratch.base, 0, fitting->scratch.bytes);
    return (Bump){.base = fitting->scratch.base};
}

snug_status fitting_report(const Fitting *fitting, double share, snug_error *error) {
    char step[64];
    snprintf(step, sizeof step, "fitting layer %u of %u", fitting->layer + 1,
             fitting->model->layer_count);
    return progress_report(fitting->progress, step,
                           (uint64_t)((fitting->layer + share) * PROGRESS_STEPS_PER_LAYER),
                           (uint64_t)fitting->model->layer_count * PROGRESS_STEPS_PER_LAYER, error);
}

void predictor_features(const Fitting *fitting, const uint8_t *sample, float *features) {
    const Predictor *predictor = &fitting->predictor;
    const uint32_t width = fitting->model->width;
    sample_input(fitting->model, sample, features);
    const float c = features[width] = dot(predictor->unit, features, width);
    for (uint32_t i = 0; i < width; i++) {
        features[i] = (features[i] - predictor->mean[i] * c) / predictor->deviation[i];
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
        row[i] = fitted[i] / predictor->deviation[i];
    }
    add_scaled(row, fitted[width] - dot(row, predictor->mean, width), predictor->unit, width);
    /* A row that sums to zero ignores the mean of p, as LayerNorm does. */
    float sum = 0;
    for (uint32_t i = 0; fitting->model->norm.centered && i < width; i++) {
        sum += row[i];
    }
    for (uint32_t i = 0; i < width; i++) {
        row[i] = (row[i] - sum / (float)width) * gain_of(predictor, unit) / predictor->typical_rms;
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
    float *row = (float *)fitting->scratch.base;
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

/* ---- Judging a predictor ---- */

#define BINS_PER_LOGIT 32.0F
#define LOWEST_SCORE (-24.0F)
#define BELOW_ANY_SCORE (-1e30F)

typedef struct Scoring {
    Matrix inputs, hidden, scores;
} Scoring;

static Scoring lay_out(Bump *scratch, const DenseModel *model) {
    Scoring scoring = {.inputs = bump_matrix(scratch, BLOCK_ROWS, model->width)};
    scoring.hidden = bump_matrix(scratch, BLOCK_ROWS, model->rank);
    scoring.scores = bump_matrix(scratch, BLOCK_ROWS, model->neurons);
    return scoring;
}

uint64_t histogram_scratch(const DenseModel *model) {
    Bump scratch = {0};
    lay_out(&scratch, model);
    return scratch.bytes;
}

static uint32_t bin_of(float score) {
    const float place = (score - LOWEST_SCORE) * BINS_PER_LOGIT;
    return place >= HISTOGRAM_BINS - 1 ? HISTOGRAM_BINS - 1 : place > 0 ? (uint32_t)place : 0;
}

static void count_block(const Fitting *fitting, const Scoring *scoring, uint32_t tokens,
                        ScoreHistogram *histogram) {
    const DenseModel *model = fitting->model;
    const CpuBackend *cpu = &fitting->cpu;
    const Matrix inputs = matrix_rows(scoring->inputs, 0, tokens);
    const Matrix hidden = matrix_rows(scoring->hidden, 0, tokens);
    for (uint32_t i = 0; i < tokens; i++) {
        float *input = matrix_row(inputs, i);
        const float rms = sample_input(model, fitting->samples + i * sample_bytes(model), input);
        scale_values(input, rms, model->width);
    }
    multiply_stored(cpu, inputs, &model->reduce, fitting->stored, model->rank, hidden.values);
    cpu_activate(cpu, ACTIVATION_RELU, hidden.values, NULL, hidden.values, tokens, model->rank);
    multiply_stored(cpu, hidden, &model->expand,
                    fitting->stored + model->rank * model->reduce.bytes, model->neurons,
                    scoring->scores.values);
    for (uint32_t i = 0; i < tokens; i++) {
        const uint8_t *firing = sample_firing(model, fitting->samples + i * sample_bytes(model));
        const float *scores = matrix_row(scoring->scores, i);
        for (uint32_t neuron = 0; neuron < model->neurons; neuron++) {
            const uint32_t bin = bin_of(scores[neuron]);
            histogram->all[bin]++;
            histogram->fired[bin] += has_fired(firing, neuron);
        }
    }
}

snug_status histogram_measure(const Fitting *fitting, CorpusSplit split, ScoreHistogram *histogram,
                              snug_error *error) {
    Bump scratch = {.base = fitting->scratch.base};
    const Scoring scoring = lay_out(&scratch, fitting->model);
    const uint32_t end = corpus_first_token(fitting->corpus, split + 1);
    memset(histogram, 0, sizeof *histogram);
    for (uint32_t first = corpus_first_token(fitting->corpus, split); first < end;
         first += BLOCK_ROWS) {
        const uint32_t tokens = (uint32_t)size_min(BLOCK_ROWS, end - first);
        TRY(sample_store_read(fitting->store, fitting->layer, first, tokens, fitting->samples,
                              error));
        count_block(fitting, &scoring, tokens, histogram);
    }
    return SNUG_OK;
}

void histogram_add(ScoreHistogram *total, const ScoreHistogram *part) {
    for (uint32_t bin = 0; bin < HISTOGRAM_BINS; bin++) {
        total->fired[bin] += part->fired[bin];
        total->all[bin] += part->all[bin];
    }
}

double histogram_sparsity(const ScoreHistogram *histogram) {
    uint64_t fired = 0, all = 0;
    for (uint32_t bin = 0; bin < HISTOGRAM_BINS; bin++) {
        fired += histogram->fired[bin];
        all += histogram->all[bin];
    }
    return 1 - (double)fired / (double)all;
}

float histogram_threshold(uint32_t cut) {
    return cut == 0 ? BELOW_ANY_SCORE : LOWEST_SCORE + (float)cut / BINS_PER_LOGIT;
}

static double share_from(const uint64_t *bins, uint32_t cut) {
    uint64_t total = 0, kept = 0;
    for (uint32_t bin = 0; bin < HISTOGRAM_BINS; bin++) {
        total += bins[bin];
        kept += bin >= cut ? bins[bin] : 0;
    }
    return total > 0 ? (double)kept / (double)total : 1;
}

double histogram_recall(const ScoreHistogram *histogram, uint32_t cut) {
    return share_from(histogram->fired, cut);
}

double histogram_kept(const ScoreHistogram *histogram, uint32_t cut) {
    return share_from(histogram->all, cut);
}

uint32_t histogram_cut(const ScoreHistogram *histogram, double recall) {
    uint32_t cut = HISTOGRAM_BINS - 1;
    while (cut > 0 && histogram_recall(histogram, cut) < recall) {
        cut--;
    }
    return cut;
}
