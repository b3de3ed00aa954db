/* Trains a predictor with Adam on a weighted cross-entropy. See the formulas in predictor.h. */
#include "base/size.h"
#include "tools/sparsify/predictor.h"

#include <math.h>
#include <string.h>

#define BATCH BLOCK_ROWS
/* Each learning rate is divided by the square root of the length of its matrix's rows. */
#define REDUCE_RATE 0.05F
#define EXPAND_RATE 0.15F
#define WARM_UP_STEPS 20
#define BETA1 0.9F
#define BETA2 0.99F
/* Adam's epsilon, for gradients summed over a batch. It is large, so that weights that hardly
 * matter to the loss take small steps. */
#define EPSILON 0.1F
#define TASK_VALUES 16384

/* The optimiser's state for one matrix: Adam's two moments, and the current step's factors. */
typedef struct Adam {
    Matrix weights, gradient, means, squares;
    float rate, squares_correction;
} Adam;

typedef struct Training {
    const Fitting *fitting;
    Adam reduce, expand;
    uint32_t *order;
    Matrix features, hidden, centred, scores; /* a row for each token of the batch */
    Matrix left, right;                       /* room for the transposed operands of a product */
} Training;

static Adam allocate_adam(Bump *scratch, uint32_t rows, uint32_t columns) {
    Adam adam = {.gradient = bump_matrix(scratch, rows, columns)};
    adam.means = bump_matrix(scratch, rows, columns);
    adam.squares = bump_matrix(scratch, rows, columns);
    return adam;
}

static Training lay_out(Bump *scratch, const DenseModel *model, const Corpus *corpus) {
    Training training = {.reduce = allocate_adam(scratch, model->rank, model->width + 1)};
    training.expand = allocate_adam(scratch, model->neurons, model->rank + 1);
    training.order =
        bump_alloc(scratch, corpus_token_count(corpus, SPLIT_TRAINING) * sizeof *training.order);
    training.features = bump_matrix(scratch, BATCH, model->width + 1);
    training.hidden = bump_matrix(scratch, BATCH, model->rank);
    training.centred = bump_matrix(scratch, BATCH, model->rank + 1);
    training.scores = bump_matrix(scratch, BATCH, model->neurons);
    training.left = bump_matrix(scratch, BATCH, (uint32_t)size_max(model->neurons, model->rank));
    training.right = bump_matrix(scratch, BATCH, (uint32_t)size_max(model->width, model->rank) + 1);
    return training;
}

uint64_t training_scratch(const DenseModel *model, const Corpus *corpus) {
    Bump scratch = {0};
    lay_out(&scratch, model, corpus);
    return scratch.bytes;
}

static const uint8_t *sample_of(const Training *training, uint32_t token) {
    return training->fitting->samples + token * sample_bytes(training->fitting->model);
}

static void make_features(void *argument, uint32_t token, uint32_t thread) {
    (void)thread;
    const Training *training = argument;
    const Predictor *predictor = &training->fitting->predictor;
    const uint32_t width = training->fitting->model->width;
    float *features = matrix_row(training->features, token);
    sample_input(training->fitting->model, sample_of(training, token), features);
    const float c = features[width] = dot(predictor->unit, features, width);
    for (uint32_t i = 0; i < width; i++) {
        features[i] = (features[i] - predictor->mean[i] * c) / predictor->deviation[i];
    }
}

static void centre(const Training *training, uint32_t token) {
    const Predictor *predictor = &training->fitting->predictor;
    const uint32_t rank = training->hidden.columns;
    const float *hidden = matrix_row(training->hidden, token);
    float *centred = matrix_row(training->centred, token);
    memcpy(centred, hidden, rank * sizeof *hidden);
    centred[rank] = dot(predictor->pooling, hidden, rank);
    add_scaled(centred, -centred[rank], predictor->hidden_mean, rank);
}

/* Replaces a token's probabilities by the gradient of the weighted cross-entropy. */
static void loss_gradient(void *argument, uint32_t token, uint32_t thread) {
    (void)thread;
    const Training *training = argument;
    const uint8_t *firing = sample_firing(training->fitting->model, sample_of(training, token));
    float *scores = matrix_row(training->scores, token);
    for (uint32_t i = 0; i < training->scores.columns; i++) {
        /* Subnormal numbers would slow the products down. */
        scores[i] = scores[i] > 1e-9F ? scores[i] : 0;
    }
    for (uint32_t first = 0; first < training->scores.columns; first += 8) {
        for (unsigned bits = firing[first / 8]; bits != 0; bits &= bits - 1) {
            float *score = scores + first + __builtin_ctz(bits);
            *score = FIRING_WEIGHT * (*score - 1);
        }
    }
}

/* Backpropagates through the centring and the ReLU. `centred` holds its own gradient by now, and
 * `hidden` receives the gradient of the ReLU's input. */
static void backward_hidden(const Training *training, uint32_t token) {
    const Predictor *predictor = &training->fitting->predictor;
    const uint32_t rank = training->hidden.columns;
    const float *gradient = matrix_row(training->centred, token);
    const float of_one = gradient[rank] - dot(gradient, predictor->hidden_mean, rank);
    float *hidden = matrix_row(training->hidden, token);
    for (uint32_t i = 0; i < rank; i++) {
        hidden[i] = hidden[i] > 0 ? gradient[i] + of_one * predictor->pooling[i] : 0;
    }
}

static void adam_update_range(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    (void)thread;
    const Adam adam = *(const Adam *)argument;
    for (uint64_t i = first; i < end; i++) {
        /* The tiny term keeps idle weights' means from decaying into subnormal numbers. */
        const float gradient = adam.gradient.values[i] + 1e-15F;
        const float mean = BETA1 * adam.means.values[i] + (1 - BETA1) * gradient;
        const float square = BETA2 * adam.squares.values[i] + (1 - BETA2) * gradient * gradient;
        adam.means.values[i] = mean;
        adam.squares.values[i] = square;
        adam.weights.values[i] -=
            adam.rate * mean / (sqrtf(square * adam.squares_correction) + EPSILON);
    }
}

/* Takes one Adam step. `outputs` holds the gradients of the matrix's outputs for `inputs`. */
static void adam_update(const Training *training, Adam *adam, Matrix outputs, Matrix inputs,
                        float rate, uint64_t step) {
    const CpuBackend *cpu = &training->fitting->cpu;
    multiply(cpu, transpose(cpu, outputs, training->left.values),
             transpose(cpu, inputs, training->right.values), adam->gradient.values);
    adam->rate = rate / sqrtf((float)inputs.columns);
    adam->squares_correction = 1 / (1 - powf(BETA2, (float)(step + 1)));
    cpu_run_ranges(cpu->pool, matrix_size(adam->weights), TASK_VALUES, adam_update_range, adam);
}

static void take_step(Training *training, uint64_t step, uint64_t steps) {
    const CpuBackend *cpu = &training->fitting->cpu;
    const Predictor *predictor = &training->fitting->predictor;
    const Matrix hidden = training->hidden, scores = training->scores;
    pool_run(cpu->pool, BATCH, make_features, training);
    multiply(cpu, training->features, predictor->reduce, hidden.values);
    cpu_activate(cpu, ACTIVATION_RELU, hidden.values, NULL, hidden.values, BATCH, hidden.columns);
    for (uint32_t token = 0; token < BATCH; token++) {
        centre(training, token);
    }
    multiply(cpu, training->centred, predictor->expand, scores.values);
    cpu_activate(cpu, ACTIVATION_SIGMOID, scores.values, NULL, scores.values, BATCH,
                 scores.columns);
    pool_run(cpu->pool, BATCH, loss_gradient, training);

    const float schedule =
        fminf((float)(step + 1) / WARM_UP_STEPS, 1) * (float)(steps - step) / (float)steps;
    adam_update(training, &training->expand, scores, training->centred, schedule * EXPAND_RATE,
                step);
    /* The gradient has been applied, so its buffer can hold the transposed weights. */
    multiply(cpu, scores, transpose(cpu, predictor->expand, training->expand.gradient.values),
             training->centred.values);
    for (uint32_t token = 0; token < BATCH; token++) {
        backward_hidden(training, token);
    }
    adam_update(training, &training->reduce, hidden, training->features, schedule * REDUCE_RATE,
                step);
}

/* Draws a batch without replacement. Each epoch is a Fisher-Yates shuffle, done as it is drawn. */
static snug_status draw_batch(const Training *training, uint64_t step, uint64_t *seed,
                              snug_error *error) {
    const Fitting *fitting = training->fitting;
    const uint32_t tokens = corpus_token_count(fitting->corpus, SPLIT_TRAINING);
    for (uint32_t i = 0; i < BATCH; i++) {
        const uint32_t next = (uint32_t)((step * BATCH + i) % tokens);
        const uint32_t other = next + next_random(seed) % (tokens - next);
        const uint32_t token = training->order[other];
        training->order[other] = training->order[next];
        training->order[next] = token;
        TRY(sample_store_read(fitting->store, fitting->layer, token, 1,
                              fitting->samples + i * sample_bytes(fitting->model), error));
    }
    return SNUG_OK;
}

snug_status training_run(const Fitting *fitting, snug_error *error) {
    Bump scratch = {.base = fitting->scratch.base};
    Training training = lay_out(&scratch, fitting->model, fitting->corpus);
    training.fitting = fitting;
    training.reduce.weights = fitting->predictor.reduce;
    training.expand.weights = fitting->predictor.expand;
    const uint32_t tokens = corpus_token_count(fitting->corpus, SPLIT_TRAINING);
    for (uint32_t i = 0; i < tokens; i++) {
        training.order[i] = i;
    }
    const uint64_t steps = size_div_up((uint64_t)tokens * fitting->epochs, BATCH);
    uint64_t seed = fitting->layer;
    for (uint64_t step = 0; step < steps; step++) {
        const double share = (double)step / (double)steps;
        TRY(fitting_report(fitting, LOW_RANK_SHARE + (1 - LOW_RANK_SHARE) * share, error));
        TRY(draw_batch(&training, step, &seed, error));
        take_step(&training, step, steps);
    }
    return SNUG_OK;
}
