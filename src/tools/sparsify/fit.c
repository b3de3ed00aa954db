/* Fits, quantises and judges each layer's predictor, and saves it in the sample store. */
#include "base/size.h"
#include "quant/types.h"
#include "tools/sparsify/predictor.h"

#include <string.h>

/* ---- Storing a predictor ---- */

/* The hidden unit that carries every bias is stored this much larger. That shrinks its weights in
 * fc2, which would otherwise cost the other weights in their quantisation block precision. */
#define BIAS_UNIT_GAIN 8.0F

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
    /* For LayerNorm the row is shifted to sum to zero, so that it ignores its input's mean too. */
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

/* Folds the predictor into fc1 and fc2, quantised in `stored`. False if a value is too large. */
static bool predictor_store(const Fitting *fitting) {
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

/* A block's inputs, hidden units and scores lie one after another in the scratch. */
static uint64_t scoring_scratch(const DenseModel *model) {
    return ((uint64_t)model->width + model->rank + model->neurons) * BLOCK_ROWS * sizeof(float);
}

static uint32_t bin_of(float score) {
    const float place = (score - LOWEST_SCORE) * BINS_PER_LOGIT;
    return place >= HISTOGRAM_BINS - 1 ? HISTOGRAM_BINS - 1 : place > 0 ? (uint32_t)place : 0;
}

static void count_block(const Fitting *fitting, uint32_t tokens, ScoreHistogram *histogram) {
    const DenseModel *model = fitting->model;
    const CpuBackend *cpu = &fitting->cpu;
    Bump scratch = {.base = fitting->scratch.base};
    const Matrix inputs = bump_matrix(&scratch, tokens, model->width);
    const Matrix hidden = bump_matrix(&scratch, tokens, model->rank);
    const Matrix all_scores = bump_matrix(&scratch, tokens, model->neurons);
    for (uint32_t i = 0; i < tokens; i++) {
        float *input = matrix_row(inputs, i);
        const float rms = sample_input(model, fitting->samples + i * sample_bytes(model), input);
        scale_values(input, rms, model->width);
    }
    multiply_stored(cpu, inputs, &model->reduce, fitting->stored, model->rank, hidden.values);
    cpu_activate(cpu, ACTIVATION_RELU, hidden.values, NULL, hidden.values, tokens, model->rank);
    multiply_stored(cpu, hidden, &model->expand,
                    fitting->stored + model->rank * model->reduce.bytes, model->neurons,
                    all_scores.values);
    for (uint32_t i = 0; i < tokens; i++) {
        const uint8_t *firing = sample_firing(model, fitting->samples + i * sample_bytes(model));
        const float *scores = matrix_row(all_scores, i);
        for (uint32_t neuron = 0; neuron < model->neurons; neuron++) {
            const uint32_t bin = bin_of(scores[neuron]);
            histogram->all[bin]++;
            histogram->fired[bin] += has_fired(firing, neuron);
        }
    }
}

/* Scores a split with the quantised predictor in `fitting->stored`, exactly as inference would. */
static snug_status histogram_measure(const Fitting *fitting, CorpusSplit split,
                                     ScoreHistogram *histogram, snug_error *error) {
    const uint32_t end = corpus_first_token(fitting->corpus, split + 1);
    memset(histogram, 0, sizeof *histogram);
    for (uint32_t first = corpus_first_token(fitting->corpus, split); first < end;
         first += BLOCK_ROWS) {
        const uint32_t tokens = (uint32_t)size_min(BLOCK_ROWS, end - first);
        TRY(sample_store_read(fitting->store, fitting->layer, first, tokens, fitting->samples,
                              error));
        count_block(fitting, tokens, histogram);
    }
    return SNUG_OK;
}

void histogram_add(ScoreHistogram *total, const ScoreHistogram *part) {
    for (uint32_t bin = 0; bin < HISTOGRAM_BINS; bin++) {
        total->fired[bin] += part->fired[bin];
        total->all[bin] += part->all[bin];
    }
}

static double sum_from(const uint64_t *bins, uint32_t cut) {
    uint64_t sum = 0;
    for (uint32_t bin = cut; bin < HISTOGRAM_BINS; bin++) {
        sum += bins[bin];
    }
    return (double)sum;
}

double histogram_sparsity(const ScoreHistogram *histogram) {
    return 1 - sum_from(histogram->fired, 0) / sum_from(histogram->all, 0);
}

float histogram_threshold(uint32_t cut) {
    return cut == 0 ? BELOW_ANY_SCORE : LOWEST_SCORE + (float)cut / BINS_PER_LOGIT;
}

static double share_from(const uint64_t *bins, uint32_t cut) {
    const double total = sum_from(bins, 0);
    return total > 0 ? sum_from(bins, cut) / total : 1;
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

/* ---- Fitting all layers ---- */

static uint64_t converter_scratch_bytes(const Fitting *inputs) {
    uint64_t largest = 0;
    for (uint32_t i = 0; i < inputs->model->layer_count; i++) {
        const DenseLayer *layer = &inputs->model->layers[i];
        const ExportTensor *entries[] = {layer->gate, layer->gate_bias, layer->gain,
                                         layer->norm_bias};
        for (size_t k = 0; k < COUNT_OF(entries); k++) {
            if (entries[k]) {
                largest = size_max(
                    largest, row_converter_min_scratch(entries[k], TYPE_F32, inputs->threads));
            }
        }
    }
    return largest;
}

static Fitting lay_out(Bump *bump, const Fitting *inputs) {
    const DenseModel *model = inputs->model;
    Fitting fitting = *inputs;
    fitting.weights = (RowConverter){.checkpoint = model->checkpoint,
                                     .scratch_bytes = converter_scratch_bytes(inputs)};
    const uint64_t longest = size_max(size_max(model->width, model->rank) + 1, model->neurons);
    fitting.cpu = bump_backend(bump, inputs->threads, (uint32_t)longest);
    fitting.weights.scratch = bump_alloc(bump, fitting.weights.scratch_bytes);
    fitting.predictor = (Predictor){.mean = bump_floats(bump, model->width),
                                    .deviation = bump_floats(bump, model->width),
                                    .unit = bump_floats(bump, model->width),
                                    .pooling = bump_floats(bump, model->rank),
                                    .hidden_mean = bump_floats(bump, model->rank),
                                    .reduce = bump_matrix(bump, model->rank, model->width + 1),
                                    .expand = bump_matrix(bump, model->neurons, model->rank + 1)};
    fitting.samples = bump_alloc(bump, BLOCK_ROWS * sample_bytes(model));
    fitting.stored = bump_alloc(bump, predictor_bytes(model));
    fitting.scratch.bytes = size_max(low_rank_scratch(model), scoring_scratch(model));
    if (inputs->epochs > 0) {
        fitting.scratch.bytes =
            size_max(fitting.scratch.bytes, training_scratch(model, inputs->corpus));
    }
    fitting.scratch.base = bump_alloc(bump, fitting.scratch.bytes);
    return fitting;
}

uint64_t fit_bytes(const Fitting *inputs) {
    Bump bump = {0};
    lay_out(&bump, inputs);
    return ledger_cost(size_max(bump.bytes, LEDGER_PAGED_BYTES));
}

/* Saves the current fit if it keeps fewer neurons than `*least_kept` at the required recall. */
static snug_status keep_if_better(const Fitting *fitting, double *least_kept,
                                  ScoreHistogram *histogram, snug_error *error) {
    if (!predictor_store(fitting)) {
        return SNUG_OK;
    }
    TRY(histogram_measure(fitting, SPLIT_VALIDATION, histogram, error));
    const double kept = histogram_kept(histogram, histogram_cut(histogram, fitting->recall));
    if (kept >= *least_kept) {
        return SNUG_OK;
    }
    *least_kept = kept;
    return sample_store_write_predictor(fitting->store, fitting->layer, fitting->stored, error);
}

static snug_status fit_layer(Fitting *fitting, ScoreHistogram *validation, ScoreHistogram *test,
                             snug_error *error) {
    double least_kept = 2; /* above any share, until a fit has been saved */
    memset(fitting->scratch.base, 0, fitting->scratch.bytes);
    TRY(low_rank_fit(fitting, error));
    TRY(keep_if_better(fitting, &least_kept, test, error));
    /* On a short text, training can do more harm than good. */
    if (fitting->epochs > 0) {
        memset(fitting->scratch.base, 0, fitting->scratch.bytes);
        TRY(training_run(fitting, error));
        TRY(keep_if_better(fitting, &least_kept, test, error));
    }
    if (least_kept > 1) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "layer %u of %s has values so extreme that no predictor can hold them; if the "
                    "checkpoint is damaged, download it again",
                    fitting->layer, fitting->model->checkpoint->path);
    }
    TRY(sample_store_read_predictor(fitting->store, fitting->layer, fitting->stored, error));
    TRY(histogram_measure(fitting, SPLIT_VALIDATION, test, error));
    histogram_add(validation, test);
    return histogram_measure(fitting, SPLIT_TEST, test, error);
}

snug_status fit_layers(Ledger *ledger, Pool *pool, const Fitting *inputs,
                       ScoreHistogram *validation, ScoreHistogram *test, snug_error *error) {
    Bump bump = {0};
    lay_out(&bump, inputs);
    bump = (Bump){.base = ledger_alloc(ledger, size_max(bump.bytes, LEDGER_PAGED_BYTES))};
    if (!bump.base) {
        return FAIL_MEMORY(ledger, "fitting a predictor", error);
    }
    Fitting fitting = lay_out(&bump, inputs);
    fitting.cpu.pool = fitting.weights.pool = pool;
    fitting.weights.ledger = ledger;
    snug_status status = SNUG_OK;
    for (; status == SNUG_OK && fitting.layer < inputs->model->layer_count; fitting.layer++) {
        status = fit_layer(&fitting, validation, &test[fitting.layer], error);
    }
    ledger_free(bump.base);
    return status;
}
