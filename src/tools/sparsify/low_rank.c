/* The low-rank fit. With C the correlation of the inputs, W the gate matrix and D each neuron's
 * importance, the best directions are the leading eigenvectors of WᵀDW × C. W is read in blocks.
 * The other names are those of the formulas in predictor.h. */
#include "base/size.h"
#include "tools/sparsify/predictor.h"

#include <math.h>
#include <string.h>

/* More tokens than this for each column do not improve the estimate of the correlation. */
#define AMPLE_TOKENS_PER_COLUMN 16
#define MIN_DEVIATION 1e-3F
#define MIN_SHRINKAGE 0.003F
#define SOLVER_STEPS 100
#define POWER_STEPS 5
/* The bias is built from c = unit · input, which must be nearly constant: at most this variance. */
#define MAX_UNIT_VARIANCE 0.04F
/* Hidden units start this many standard deviations above zero, so ReLU passes nearly all values. */
#define SHIFT 2.0F
#define MEAN_OF_RELU 0.3989F /* the mean of ReLU(z) for a standard normal z */
#define LOGITS_PER_DEVIATION 1.7F
#define MIN_UNEXPLAINED 0.02F
#define MAX_BIAS 16.0F

typedef struct LowRank {
    Fitting *fitting;
    Matrix correlation, importance;    /* C, and WᵀDW */
    Matrix directions, images;         /* directions of unit variance, and C times each */
    Matrix block, mapped, spare;       /* each is [BLOCK_ROWS, width] */
    float *gain, *norm_bias;           /* the vectors of the FFN's norm */
    float *biases, *means, *variances; /* the bias, mean and variance of each ReLU's input */
    uint32_t held, done;               /* counts of W's rows in `block`, and before it */
    void (*use_block)(struct LowRank *, Matrix);
    bool in_pairs; /* c varies too much, so each direction z takes two units: ReLU(z) − ReLU(−z) */
} LowRank;

static LowRank lay_out(Bump *scratch, const DenseModel *model) {
    const uint32_t width = model->width;
    LowRank fit = {.correlation = bump_matrix(scratch, width, width)};
    fit.importance = bump_matrix(scratch, width, width);
    fit.directions = bump_matrix(scratch, model->rank, width);
    fit.images = bump_matrix(scratch, model->rank, width);
    fit.block = bump_matrix(scratch, BLOCK_ROWS, width);
    fit.mapped = bump_matrix(scratch, BLOCK_ROWS, width);
    fit.spare = bump_matrix(scratch, BLOCK_ROWS, width);
    fit.gain = bump_floats(scratch, width);
    fit.norm_bias = bump_floats(scratch, width);
    fit.biases = bump_floats(scratch, model->neurons);
    fit.means = bump_floats(scratch, model->neurons);
    fit.variances = bump_floats(scratch, model->neurons);
    return fit;
}

uint64_t low_rank_scratch(const DenseModel *model) {
    Bump scratch = {0};
    lay_out(&scratch, model);
    return scratch.bytes;
}

/* ---- The statistics of the FFN's inputs ---- */

/* Reads one of `blocks` blocks of inputs, which are spread evenly over the training split. */
static snug_status read_block(const LowRank *fit, uint32_t index, uint32_t blocks, Matrix *inputs,
                              double *log_rms_sum, snug_error *error) {
    const Fitting *fitting = fit->fitting;
    const uint32_t tokens = corpus_token_count(fitting->corpus, SPLIT_TRAINING);
    const uint32_t first =
        (uint32_t)(size_div_up(tokens, BLOCK_ROWS) * index / blocks) * BLOCK_ROWS;
    *inputs = matrix_rows(fit->block, 0, (uint32_t)size_min(BLOCK_ROWS, tokens - first));
    TRY(sample_store_read(fitting->store, fitting->layer, first, inputs->rows, fitting->samples,
                          error));
    for (uint32_t i = 0; i < inputs->rows; i++) {
        const uint8_t *sample = fitting->samples + i * sample_bytes(fitting->model);
        *log_rms_sum += logf(sample_input(fitting->model, sample, matrix_row(*inputs, i)));
    }
    return SNUG_OK;
}

/* Turns the covariance sums into the correlation C. With few tokens some directions wrongly seem to
 * have no variance, so C is shrunk towards the identity. */
static void standardise(const LowRank *fit, uint32_t tokens) {
    const Matrix sums = fit->correlation;
    float *deviation = fit->fitting->predictor.deviation;
    for (uint32_t i = 0; i < sums.rows; i++) {
        deviation[i] = fmaxf(sqrtf(matrix_row(sums, i)[i] / (float)tokens), MIN_DEVIATION);
    }
    const float shrinkage = MIN_SHRINKAGE + (float)sums.rows / (float)(sums.rows + 8.0 * tokens);
    for (uint32_t i = 0; i < sums.rows; i++) {
        float *row = matrix_row(sums, i);
        for (uint32_t k = 0; k < sums.columns; k++) {
            row[k] *= (1 - shrinkage) / ((float)tokens * deviation[i] * deviation[k]);
        }
        row[i] += shrinkage;
    }
}

static snug_status measure_inputs(const LowRank *fit, snug_error *error) {
    Fitting *fitting = fit->fitting;
    Predictor *predictor = &fitting->predictor;
    const uint32_t width = fitting->model->width;
    const uint64_t ample = size_max((uint64_t)AMPLE_TOKENS_PER_COLUMN * width, 32 * BLOCK_ROWS);
    const uint32_t blocks = (uint32_t)size_div_up(
        size_min(corpus_token_count(fitting->corpus, SPLIT_TRAINING), ample), BLOCK_ROWS);
    Matrix inputs;
    uint32_t tokens = 0;
    double log_rms_sum = 0;
    memset(predictor->mean, 0, width * sizeof *predictor->mean);
    for (uint32_t index = 0; index < blocks; index++, tokens += inputs.rows) {
        TRY(read_block(fit, index, blocks, &inputs, &log_rms_sum, error));
        for (uint32_t i = 0; i < inputs.rows; i++) {
            add_scaled(predictor->mean, 1, matrix_row(inputs, i), width);
        }
    }
    scale_values(predictor->mean, 1 / (float)tokens, width);
    predictor->typical_rms = (float)exp(log_rms_sum / tokens);
    for (uint32_t index = 0; index < blocks; index++) {
        TRY(fitting_report(fitting, LOW_RANK_SHARE / 2 * index / blocks, error));
        TRY(read_block(fit, index, blocks, &inputs, &log_rms_sum, error));
        for (uint32_t i = 0; i < inputs.rows; i++) {
            add_scaled(matrix_row(inputs, i), -1, predictor->mean, width);
        }
        add_gram(&fitting->cpu, inputs, fit->mapped.values, fit->spare.values, fit->correlation);
    }
    standardise(fit, tokens);
    return SNUG_OK;
}

/* Sets `predictor->unit` to the linear function of the input that is closest to a constant. It lies
 * along C⁻¹ × mean for the inputs' correlation C, and conjugate gradients find it. */
static void find_unit(LowRank *fit) {
    Predictor *predictor = &fit->fitting->predictor;
    const uint32_t width = fit->correlation.rows;
    float *target = matrix_row(fit->mapped, 0), *residual = matrix_row(fit->mapped, 1);
    const Matrix search = matrix_rows(fit->mapped, 2, 1);
    for (uint32_t i = 0; i < width; i++) {
        target[i] = residual[i] = search.values[i] = predictor->mean[i] / predictor->deviation[i];
        predictor->unit[i] = 0;
    }
    float left = dot(residual, residual, width);
    const float enough = 1e-8F * left;
    for (int step = 0; step < SOLVER_STEPS && left > enough; step++) {
        const float *image =
            multiply(&fit->fitting->cpu, search, fit->correlation, fit->spare.values).values;
        const float length = left / dot(search.values, image, width), before = left;
        add_scaled(predictor->unit, length, search.values, width);
        add_scaled(residual, -length, image, width);
        left = dot(residual, residual, width);
        scale_values(search.values, left / before, width);
        add_scaled(search.values, 1, residual, width);
    }
    const float inverse_variance = dot(predictor->unit, target, width);
    fit->in_pairs = !(inverse_variance * MAX_UNIT_VARIANCE > 1);
    for (uint32_t i = 0; i < width; i++) {
        predictor->unit[i] =
            fit->in_pairs ? 0 : predictor->unit[i] / (predictor->deviation[i] * inverse_variance);
    }
}

/* ---- The best directions for the gate matrix ---- */

static snug_status copy_vector(void *user, const void *values, size_t bytes, snug_error *error) {
    (void)error;
    memcpy(user, values, bytes);
    return SNUG_OK;
}

static snug_status read_weight(const Fitting *fitting, const ExportTensor *entry, RowSink *sink,
                               void *user, snug_error *error) {
    return entry ? row_converter_run(&fitting->weights, entry, TYPE_F32, sink, user, error)
                 : SNUG_OK;
}

/* Gathers the gate matrix's rows into blocks for `use_block`, scaled for standardised inputs. */
static snug_status take_rows(void *user, const void *rows, size_t bytes, snug_error *error) {
    LowRank *fit = user;
    const Predictor *predictor = &fit->fitting->predictor;
    const uint32_t width = fit->block.columns;
    for (const float *row = rows; row < (const float *)rows + bytes / sizeof *row; row += width) {
        const uint32_t neuron = fit->done + fit->held;
        float *kept = matrix_row(fit->block, fit->held++);
        for (uint32_t i = 0; i < width; i++) {
            kept[i] = row[i] * fit->gain[i];
        }
        fit->means[neuron] = fit->biases[neuron] + dot(kept, predictor->mean, width) +
                             dot(row, fit->norm_bias, width);
        for (uint32_t i = 0; i < width; i++) {
            kept[i] *= predictor->deviation[i];
        }
        if (fit->held == BLOCK_ROWS || neuron + 1 == fit->fitting->model->neurons) {
            fit->use_block(fit, matrix_rows(fit->block, 0, fit->held));
            fit->done += fit->held;
            fit->held = 0;
            TRY(fitting_report(fit->fitting, LOW_RANK_SHARE / 2, error));
        }
    }
    return SNUG_OK;
}

static snug_status visit_rows(LowRank *fit, void (*use_block)(LowRank *, Matrix),
                              snug_error *error) {
    const Fitting *fitting = fit->fitting;
    fit->use_block = use_block;
    fit->done = 0;
    return read_weight(fitting, fitting->model->layers[fitting->layer].gate, take_rows, fit, error);
}

/* Adds gate rows to `fit->importance`. A neuron that always or never fires counts little. */
static void add_importance(LowRank *fit, Matrix rows) {
    const Fitting *fitting = fit->fitting;
    const int32_t *counts = fitting->counts + (uint64_t)fitting->layer * fitting->model->neurons;
    const float tokens = (float)fitting->store->tokens;
    const Matrix images = multiply(&fitting->cpu, rows, fit->correlation, fit->mapped.values);
    for (uint32_t i = 0; i < rows.rows; i++) {
        const uint32_t neuron = fit->done + i;
        const float rate = ((float)counts[neuron] + 0.5F) / (tokens + 1);
        const float variance = dot(matrix_row(rows, i), matrix_row(images, i), rows.columns);
        fit->variances[neuron] = fmaxf(variance, 1e-30F);
        scale_values(matrix_row(rows, i), sqrtf(sqrtf(rate * (1 - rate)) / fit->variances[neuron]),
                     rows.columns);
    }
    add_gram(&fitting->cpu, rows, fit->mapped.values, fit->spare.values, fit->importance);
}

/* Runs Gram-Schmidt with C as the inner product. A dependent direction becomes zero. */
static void decorrelate(const LowRank *fit) {
    const Matrix directions = fit->directions, images = fit->images;
    const uint32_t width = directions.columns;
    multiply(&fit->fitting->cpu, directions, fit->correlation, images.values);
    for (uint32_t k = 0; k < directions.rows; k++) {
        float *direction = matrix_row(directions, k), *image = matrix_row(images, k);
        const float before = dot(direction, image, width);
        for (uint32_t earlier = 0; earlier < k; earlier++) {
            const float overlap = dot(direction, matrix_row(images, earlier), width);
            add_scaled(direction, -overlap, matrix_row(directions, earlier), width);
            add_scaled(image, -overlap, matrix_row(images, earlier), width);
        }
        const float after = dot(direction, image, width);
        const float factor = after > 1e-10F * before && after > 1e-30F ? 1 / sqrtf(after) : 0;
        scale_values(direction, factor, width);
        scale_values(image, factor, width);
    }
}

static snug_status find_directions(LowRank *fit, snug_error *error) {
    const DenseModel *model = fit->fitting->model;
    fit->directions.rows = fit->images.rows =
        (uint32_t)size_min(fit->in_pairs ? model->rank / 2 : model->rank - 1, model->width);
    uint64_t seed = 0;
    for (uint64_t i = 0; i < matrix_size(fit->images); i++) {
        fit->images.values[i] = (float)next_random(&seed) * 0x1p-32F - 0.5F;
    }
    for (int step = 0; step < POWER_STEPS; step++) {
        TRY(fitting_report(fit->fitting, LOW_RANK_SHARE / 2, error));
        multiply(&fit->fitting->cpu, fit->images, fit->importance, fit->directions.values);
        decorrelate(fit);
    }
    return SNUG_OK;
}

/* ---- Building the predictor from the directions ---- */

/* Direction k becomes hidden unit k. With `fit->in_pairs`, its negative becomes unit rank / 2 + k.
 * Otherwise the last hidden unit carries the near-constant input that serves as a bias. */
static void set_hidden_units(const LowRank *fit) {
    const Predictor *predictor = &fit->fitting->predictor;
    const uint32_t rank = predictor->reduce.rows, width = fit->directions.columns;
    memset(predictor->reduce.values, 0, matrix_size(predictor->reduce) * sizeof(float));
    memset(predictor->pooling, 0, rank * sizeof(float));
    memset(predictor->hidden_mean, 0, rank * sizeof(float));
    float pooled = 0;
    for (uint32_t k = 0; k < fit->directions.rows; k++) {
        const float *direction = matrix_row(fit->directions, k);
        add_scaled(matrix_row(predictor->reduce, k), 1, direction, width);
        if (fit->in_pairs) {
            add_scaled(matrix_row(predictor->reduce, rank / 2 + k), -1, direction, width);
            predictor->hidden_mean[k] = predictor->hidden_mean[rank / 2 + k] = MEAN_OF_RELU;
            pooled += 2 * MEAN_OF_RELU * dot(direction, matrix_row(fit->images, k), width);
        } else {
            matrix_row(predictor->reduce, k)[width] = predictor->hidden_mean[k] = SHIFT;
        }
    }
    for (uint32_t k = 0; fit->in_pairs && k < rank; k++) {
        predictor->pooling[k] = 1 / fmaxf(pooled, 2);
    }
    if (!fit->in_pairs) {
        matrix_row(predictor->reduce, rank - 1)[width] = 1;
        predictor->pooling[rank - 1] = predictor->hidden_mean[rank - 1] = 1;
    }
}

/* Sets rows of `expand`. The variance that the directions leave unexplained is treated as normal
 * noise, which turns a neuron's predicted input into log odds of firing. */
static void set_scores(LowRank *fit, Matrix rows) {
    const Matrix expand = fit->fitting->predictor.expand;
    const uint32_t rank = expand.columns - 1;
    const Matrix loadings = multiply(&fit->fitting->cpu, rows, fit->images, fit->mapped.values);
    for (uint32_t i = 0; i < rows.rows; i++) {
        const float *loading = matrix_row(loadings, i);
        const float variance = fit->variances[fit->done + i], mean = fit->means[fit->done + i];
        const float unexplained =
            fmaxf(variance - dot(loading, loading, loadings.columns), MIN_UNEXPLAINED * variance);
        const float factor =
            LOGITS_PER_DEVIATION /
            fmaxf(sqrtf(unexplained), fabsf(mean) * LOGITS_PER_DEVIATION / MAX_BIAS);
        float *row = matrix_row(expand, fit->done + i);
        memset(row, 0, expand.columns * sizeof *row);
        add_scaled(row, factor, loading, loadings.columns);
        if (fit->in_pairs) {
            add_scaled(row + rank / 2, -factor, loading, loadings.columns);
        }
        row[rank] = factor * mean + logf(FIRING_WEIGHT);
    }
}

snug_status low_rank_fit(Fitting *fitting, snug_error *error) {
    const DenseLayer *layer = &fitting->model->layers[fitting->layer];
    LowRank fit = lay_out(&(Bump){.base = fitting->scratch.base}, fitting->model);
    fit.fitting = fitting;
    TRY(read_weight(fitting, layer->gain, copy_vector, fit.gain, error));
    TRY(read_weight(fitting, layer->norm_bias, copy_vector, fit.norm_bias, error));
    TRY(read_weight(fitting, layer->gate_bias, copy_vector, fit.biases, error));
    TRY(measure_inputs(&fit, error));
    find_unit(&fit);
    if (fit.in_pairs) {
        /* With paired hidden units the inputs are not centred, so their mean is set to zero. */
        memset(fitting->predictor.mean, 0, fitting->model->width * sizeof(float));
    }
    TRY(visit_rows(&fit, add_importance, error));
    TRY(find_directions(&fit, error));
    set_hidden_units(&fit);
    return visit_rows(&fit, set_scores, error);
}
