/* With C the correlation of the inputs, W the deciding matrix and D each neuron's importance, the
 * best directions are the leading eigenvectors of WᵀDW × C. W is only ever read in blocks. */
#include "tools/sparsify/low_rank.h"

#include "base/size.h"

#include <math.h>
#include <string.h>

/* Beyond this many tokens for each column, the correlation no longer improves. */
#define AMPLE_TOKENS_A_COLUMN 16
#define LEAST_SPREAD 1e-3F
#define LEAST_SHRINKAGE 0.003F
#define SOLVER_STEPS 100
#define POWER_STEPS 5
/* If `c` varies more than this, it cannot serve as a bias. */
#define MOST_UNIT_VARIANCE 0.04F
/* Hidden units start this many deviations above zero, so that ReLU passes nearly all of them. */
#define SHIFT 2.0F
#define MEAN_OF_RELU 0.3989F /* of a standard normal */
#define LOGITS_A_DEVIATION 1.7F
#define LEAST_UNEXPLAINED 0.02F
#define MOST_BIAS 16.0F

typedef struct LowRank {
    Fitting *fitting;
    Matrix correlation, importance;     /* C, and WᵀDW */
    Matrix directions, images;          /* each of unit variance; and C times each */
    Matrix block, mapped, spare;        /* BLOCK_ROWS rows of the width */
    Matrix vectors;                     /* see below */
    float *biases, *levels, *variances; /* of each neuron's input to its ReLU */
    uint32_t held, done;                /* rows of W: in `block`, and before it */
    void (*use_block)(struct LowRank *, Matrix);
    bool in_pairs; /* without a steady `c`, z passes as ReLU(z) − ReLU(−z) */
} LowRank;

enum { GAIN, NORM_BIAS, TARGET, RESIDUAL, HEADING, VECTOR_COUNT };

static LowRank lay_out(Carving *space, const DenseModel *model) {
    const uint32_t width = model->width;
    LowRank job = {.correlation = carve_matrix(space, width, width)};
    job.importance = carve_matrix(space, width, width);
    job.directions = carve_matrix(space, model->rank, width);
    job.images = carve_matrix(space, model->rank, width);
    job.block = carve_matrix(space, BLOCK_ROWS, width);
    job.mapped = carve_matrix(space, BLOCK_ROWS, width);
    job.spare = carve_matrix(space, BLOCK_ROWS, width);
    job.vectors = carve_matrix(space, VECTOR_COUNT, width);
    job.biases = carve_matrix(space, 1, model->neurons).values;
    job.levels = carve_matrix(space, 1, model->neurons).values;
    job.variances = carve_matrix(space, 1, model->neurons).values;
    return job;
}

uint64_t low_rank_space(const DenseModel *model) {
    Carving space = {0};
    lay_out(&space, model);
    return space.bytes;
}

/* ---- The inputs ---- */

/* The index-th of `blocks` blocks that are spread over the fitting text. */
static snug_status read_block(const LowRank *job, uint32_t index, uint32_t blocks, Matrix *inputs,
                              double *log_sizes, snug_error *error) {
    const Fitting *fitting = job->fitting;
    const uint32_t tokens = corpus_token_count(fitting->corpus, PART_FITTING);
    const uint32_t first =
        (uint32_t)(size_div_up(tokens, BLOCK_ROWS) * index / blocks) * BLOCK_ROWS;
    *inputs = matrix_rows(job->block, 0, (uint32_t)size_min(BLOCK_ROWS, tokens - first));
    TRY(spool_get_samples(fitting->spool, fitting->layer, first, inputs->rows, fitting->samples,
                          error));
    for (uint32_t i = 0; i < inputs->rows; i++) {
        const uint8_t *sample = fitting->samples + i * sample_bytes(fitting->model);
        *log_sizes += logf(sample_input(fitting->model, sample, matrix_row(*inputs, i)));
    }
    return SNUG_OK;
}

/* Few tokens make some directions look idle that are not, so C is pulled towards the identity. */
static void standardise(const LowRank *job, uint32_t tokens) {
    const Matrix sums = job->correlation;
    float *spread = job->fitting->predictor.spread;
    for (uint32_t i = 0; i < sums.rows; i++) {
        spread[i] = fmaxf(sqrtf(matrix_row(sums, i)[i] / (float)tokens), LEAST_SPREAD);
    }
    const float shrinkage = LEAST_SHRINKAGE + (float)sums.rows / (float)(sums.rows + 8.0 * tokens);
    for (uint32_t i = 0; i < sums.rows; i++) {
        float *row = matrix_row(sums, i);
        for (uint32_t k = 0; k < sums.columns; k++) {
            row[k] *= (1 - shrinkage) / ((float)tokens * spread[i] * spread[k]);
        }
        row[i] += shrinkage;
    }
}

static snug_status measure_inputs(const LowRank *job, snug_error *error) {
    Fitting *fitting = job->fitting;
    Predictor *predictor = &fitting->predictor;
    const uint32_t width = fitting->model->width;
    const uint64_t ample = size_max((uint64_t)AMPLE_TOKENS_A_COLUMN * width, 32 * BLOCK_ROWS);
    const uint32_t blocks = (uint32_t)size_div_up(
        size_min(corpus_token_count(fitting->corpus, PART_FITTING), ample), BLOCK_ROWS);
    Matrix inputs;
    uint32_t tokens = 0;
    double log_sizes = 0;
    memset(predictor->mean, 0, width * sizeof *predictor->mean);
    for (uint32_t index = 0; index < blocks; index++, tokens += inputs.rows) {
        TRY(read_block(job, index, blocks, &inputs, &log_sizes, error));
        for (uint32_t i = 0; i < inputs.rows; i++) {
            add_scaled(predictor->mean, 1, matrix_row(inputs, i), width);
        }
    }
    scale_values(predictor->mean, 1 / (float)tokens, width);
    predictor->usual_size = (float)exp(log_sizes / tokens);
    for (uint32_t index = 0; index < blocks; index++) {
        TRY(fitting_report(fitting, LOW_RANK_SHARE / 2 * index / blocks, error));
        TRY(read_block(job, index, blocks, &inputs, &log_sizes, error));
        for (uint32_t i = 0; i < inputs.rows; i++) {
            add_scaled(matrix_row(inputs, i), -1, predictor->mean, width);
        }
        add_gram(&fitting->cpu, inputs, job->mapped.values, job->spare.values, job->correlation);
    }
    standardise(job, tokens);
    return SNUG_OK;
}

/* The steadiest linear function of the input is along C⁻¹ × mean: conjugate gradients find it. */
static void find_unit(LowRank *job) {
    Predictor *predictor = &job->fitting->predictor;
    const uint32_t width = job->correlation.rows;
    float *target = matrix_row(job->vectors, TARGET),
          *residual = matrix_row(job->vectors, RESIDUAL);
    const Matrix heading = matrix_rows(job->vectors, HEADING, 1);
    for (uint32_t i = 0; i < width; i++) {
        target[i] = residual[i] = heading.values[i] = predictor->mean[i] / predictor->spread[i];
        predictor->unit[i] = 0;
    }
    float left = dot(residual, residual, width);
    const float enough = 1e-8F * left;
    for (int step = 0; step < SOLVER_STEPS && left > enough; step++) {
        const float *image =
            product(&job->fitting->cpu, heading, job->correlation, job->spare.values).values;
        const float length = left / dot(heading.values, image, width), before = left;
        add_scaled(predictor->unit, length, heading.values, width);
        add_scaled(residual, -length, image, width);
        left = dot(residual, residual, width);
        scale_values(heading.values, left / before, width);
        add_scaled(heading.values, 1, residual, width);
    }
    const float inverse_variance = dot(predictor->unit, target, width);
    job->in_pairs = !(inverse_variance * MOST_UNIT_VARIANCE > 1);
    for (uint32_t i = 0; i < width; i++) {
        predictor->unit[i] =
            job->in_pairs ? 0 : predictor->unit[i] / (predictor->spread[i] * inverse_variance);
    }
}

/* ---- The weights ---- */

static snug_status copy_vector(void *user, const void *values, size_t bytes, snug_error *error) {
    (void)error;
    memcpy(user, values, bytes);
    return SNUG_OK;
}

static snug_status read_weight(const Fitting *fitting, const ExportTensor *entry, RecoderSink *sink,
                               void *user, snug_error *error) {
    if (!entry) {
        return SNUG_OK;
    }
    RowFormat format;
    row_format_make(TYPE_F32, entry->columns, 0, &format);
    return recoder_run(&fitting->weights, entry, &format, sink, user, error);
}

/* Gathers rows of W into blocks, as they apply to standardised inputs. */
static snug_status take_rows(void *user, const void *rows, size_t bytes, snug_error *error) {
    LowRank *job = user;
    const Predictor *predictor = &job->fitting->predictor;
    const uint32_t width = job->block.columns;
    const float *gain = matrix_row(job->vectors, GAIN);
    for (const float *row = rows; row < (const float *)rows + bytes / sizeof *row; row += width) {
        const uint32_t neuron = job->done + job->held;
        float *kept = matrix_row(job->block, job->held++);
        for (uint32_t i = 0; i < width; i++) {
            kept[i] = row[i] * gain[i];
        }
        job->levels[neuron] = job->biases[neuron] + dot(kept, predictor->mean, width) +
                              dot(row, matrix_row(job->vectors, NORM_BIAS), width);
        for (uint32_t i = 0; i < width; i++) {
            kept[i] *= predictor->spread[i];
        }
        if (job->held == BLOCK_ROWS || neuron + 1 == job->fitting->model->neurons) {
            job->use_block(job, matrix_rows(job->block, 0, job->held));
            job->done += job->held;
            job->held = 0;
            TRY(fitting_report(job->fitting, LOW_RANK_SHARE / 2, error));
        }
    }
    return SNUG_OK;
}

static snug_status visit_rows(LowRank *job, void (*use_block)(LowRank *, Matrix),
                              snug_error *error) {
    const Fitting *fitting = job->fitting;
    job->use_block = use_block;
    job->done = 0;
    return read_weight(fitting, fitting->model->layers[fitting->layer].deciding, take_rows, job,
                       error);
}

/* A neuron that always or never fires needs no prediction. */
static void add_importance(LowRank *job, Matrix rows) {
    const Fitting *fitting = job->fitting;
    const float tokens = (float)fitting->spool->tokens;
    const Matrix images = product(&fitting->cpu, rows, job->correlation, job->mapped.values);
    for (uint32_t i = 0; i < rows.rows; i++) {
        const uint32_t neuron = job->done + i;
        const float rate = ((float)fitting->counts[neuron] + 0.5F) / (tokens + 1);
        const float variance = dot(matrix_row(rows, i), matrix_row(images, i), rows.columns);
        job->variances[neuron] = fmaxf(variance, 1e-30F);
        scale_values(matrix_row(rows, i), sqrtf(sqrtf(rate * (1 - rate)) / job->variances[neuron]),
                     rows.columns);
    }
    add_gram(&fitting->cpu, rows, job->mapped.values, job->spare.values, job->importance);
}

/* Gram-Schmidt, with C as the inner product. A direction with nothing new in it becomes zero. */
static void decorrelate(const LowRank *job) {
    const Matrix directions = job->directions, images = job->images;
    const uint32_t width = directions.columns;
    product(&job->fitting->cpu, directions, job->correlation, images.values);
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

static snug_status find_directions(LowRank *job, snug_error *error) {
    const DenseModel *model = job->fitting->model;
    job->directions.rows = job->images.rows =
        (uint32_t)size_min(job->in_pairs ? model->rank / 2 : model->rank - 1, model->width);
    uint64_t seed = 0;
    for (uint64_t i = 0; i < matrix_size(job->images); i++) {
        job->images.values[i] = (float)next_random(&seed) * 0x1p-32F - 0.5F;
    }
    for (int step = 0; step < POWER_STEPS; step++) {
        TRY(fitting_report(job->fitting, LOW_RANK_SHARE / 2, error));
        product(&job->fitting->cpu, job->images, job->importance, job->directions.values);
        decorrelate(job);
    }
    return SNUG_OK;
}

/* ---- The predictor ---- */

/* Direction k is hidden unit k. Its negative comes half the rank later, or else `c` comes last. */
static void set_hidden_units(const LowRank *job) {
    const Predictor *predictor = &job->fitting->predictor;
    const uint32_t rank = predictor->reduce.rows, width = job->directions.columns;
    memset(predictor->reduce.values, 0, matrix_size(predictor->reduce) * sizeof(float));
    memset(predictor->pooling, 0, rank * sizeof(float));
    memset(predictor->hidden_mean, 0, rank * sizeof(float));
    float pooled = 0;
    for (uint32_t k = 0; k < job->directions.rows; k++) {
        const float *direction = matrix_row(job->directions, k);
        add_scaled(matrix_row(predictor->reduce, k), 1, direction, width);
        if (job->in_pairs) {
            add_scaled(matrix_row(predictor->reduce, rank / 2 + k), -1, direction, width);
            predictor->hidden_mean[k] = predictor->hidden_mean[rank / 2 + k] = MEAN_OF_RELU;
            pooled += 2 * MEAN_OF_RELU * dot(direction, matrix_row(job->images, k), width);
        } else {
            matrix_row(predictor->reduce, k)[width] = predictor->hidden_mean[k] = SHIFT;
        }
    }
    for (uint32_t k = 0; job->in_pairs && k < rank; k++) {
        predictor->pooling[k] = 1 / fmaxf(pooled, 2);
    }
    if (!job->in_pairs) {
        matrix_row(predictor->reduce, rank - 1)[width] = 1;
        predictor->pooling[rank - 1] = predictor->hidden_mean[rank - 1] = 1;
    }
}

/* What the directions leave unexplained is taken as normal noise, which gives the odds. */
static void set_scores(LowRank *job, Matrix rows) {
    const Matrix expand = job->fitting->predictor.expand;
    const uint32_t rank = expand.columns - 1;
    const Matrix shares = product(&job->fitting->cpu, rows, job->images, job->mapped.values);
    for (uint32_t i = 0; i < rows.rows; i++) {
        const float *share = matrix_row(shares, i);
        const float variance = job->variances[job->done + i], level = job->levels[job->done + i];
        const float unexplained =
            fmaxf(variance - dot(share, share, shares.columns), LEAST_UNEXPLAINED * variance);
        const float factor =
            LOGITS_A_DEVIATION /
            fmaxf(sqrtf(unexplained), fabsf(level) * LOGITS_A_DEVIATION / MOST_BIAS);
        float *row = matrix_row(expand, job->done + i);
        memset(row, 0, expand.columns * sizeof *row);
        add_scaled(row, factor, share, shares.columns);
        if (job->in_pairs) {
            add_scaled(row + rank / 2, -factor, share, shares.columns);
        }
        row[rank] = factor * level + logf(FIRING_WEIGHT);
    }
}

snug_status low_rank_fit(Fitting *fitting, snug_error *error) {
    const DenseLayer *layer = &fitting->model->layers[fitting->layer];
    Carving space = fitting_clear_space(fitting);
    LowRank job = lay_out(&space, fitting->model);
    job.fitting = fitting;
    TRY(read_weight(fitting, layer->gain, copy_vector, matrix_row(job.vectors, GAIN), error));
    TRY(read_weight(fitting, layer->norm_bias, copy_vector, matrix_row(job.vectors, NORM_BIAS),
                    error));
    TRY(read_weight(fitting, layer->deciding_bias, copy_vector, job.biases, error));
    TRY(measure_inputs(&job, error));
    find_unit(&job);
    if (job.in_pairs) {
        /* The features keep their mean, so the levels must not count it too. */
        memset(fitting->predictor.mean, 0, fitting->model->width * sizeof(float));
    }
    TRY(visit_rows(&job, add_importance, error));
    TRY(find_directions(&job, error));
    set_hidden_units(&job);
    return visit_rows(&job, set_scores, error);
}
