#include "tools/sparsify/training.h"

#include "base/size.h"
#include "tools/sparsify/low_rank.h"

#include <math.h>
#include <string.h>

#define BATCH BLOCK_ROWS
/* Step sizes, over the square root of a row's length. */
#define REDUCE_RATE 0.05F
#define EXPAND_RATE 0.15F
#define WARM_UP_STEPS 20
#define MOMENTUM 0.9F
#define SQUARES_MOMENTUM 0.99F
/* Of a gradient summed over a batch: steps shrink for weights that hardly matter to the loss. */
#define LEAST_GRADIENT 0.1F
#define TASK_VALUES 16384

/* Adam's running means for one matrix, and the step under way. */
typedef struct Descent {
    Matrix weights, gradient, means, squares;
    float rate, squares_correction;
} Descent;

typedef struct Training {
    const Fitting *fitting;
    Descent reduce, expand;
    uint32_t *order;
    Matrix features, hidden, centred, scores; /* a row for each token of the batch */
    Matrix left, right;                       /* for the transposed sides of a product */
} Training;

static Descent carve_descent(Carving *space, uint32_t rows, uint32_t columns) {
    Descent state = {.gradient = carve_matrix(space, rows, columns)};
    state.means = carve_matrix(space, rows, columns);
    state.squares = carve_matrix(space, rows, columns);
    return state;
}

static Training lay_out(Carving *space, const DenseModel *model, const Corpus *corpus) {
    Training training = {.reduce = carve_descent(space, model->rank, model->width + 1)};
    training.expand = carve_descent(space, model->neurons, model->rank + 1);
    training.order =
        carve(space, corpus_token_count(corpus, PART_FITTING) * sizeof *training.order);
    training.features = carve_matrix(space, BATCH, model->width + 1);
    training.hidden = carve_matrix(space, BATCH, model->rank);
    training.centred = carve_matrix(space, BATCH, model->rank + 1);
    training.scores = carve_matrix(space, BATCH, model->neurons);
    training.left = carve_matrix(space, BATCH, (uint32_t)size_max(model->neurons, model->rank));
    training.right = carve_matrix(space, BATCH, (uint32_t)size_max(model->width, model->rank) + 1);
    return training;
}

uint64_t training_space(const DenseModel *model, const Corpus *corpus) {
    Carving space = {0};
    lay_out(&space, model, corpus);
    return space.bytes;
}

/* ---- One token's part of a step ---- */

static const uint8_t *sample_of(const Training *training, uint32_t token) {
    return training->fitting->samples + token * sample_bytes(training->fitting->model);
}

static void make_features(void *argument, uint32_t token, uint32_t thread) {
    (void)thread;
    const Training *training = argument;
    predictor_features(training->fitting, sample_of(training, token),
                       matrix_row(training->features, token));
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

/* From probabilities to the gradient of the weighted cross-entropy. */
static void compare(void *argument, uint32_t token, uint32_t thread) {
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

/* `centred` holds its own gradient by now, and `hidden` gets that of the ReLU's input. */
static void uncentre(const Training *training, uint32_t token) {
    const Predictor *predictor = &training->fitting->predictor;
    const uint32_t rank = training->hidden.columns;
    const float *gradient = matrix_row(training->centred, token);
    const float of_one = gradient[rank] - dot(gradient, predictor->hidden_mean, rank);
    float *hidden = matrix_row(training->hidden, token);
    for (uint32_t i = 0; i < rank; i++) {
        hidden[i] = hidden[i] > 0 ? gradient[i] + of_one * predictor->pooling[i] : 0;
    }
}

/* ---- A step ---- */

static void descend_part(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const Descent state = *(const Descent *)argument;
    const uint64_t end = size_min((uint64_t)(task + 1) * TASK_VALUES, matrix_size(state.weights));
    for (uint64_t i = (uint64_t)task * TASK_VALUES; i < end; i++) {
        /* The tiny term keeps idle weights' means from decaying into subnormal numbers. */
        const float gradient = state.gradient.values[i] + 1e-15F;
        const float mean = MOMENTUM * state.means.values[i] + (1 - MOMENTUM) * gradient;
        const float square = SQUARES_MOMENTUM * state.squares.values[i] +
                             (1 - SQUARES_MOMENTUM) * gradient * gradient;
        state.means.values[i] = mean;
        state.squares.values[i] = square;
        state.weights.values[i] -=
            state.rate * mean / (sqrtf(square * state.squares_correction) + LEAST_GRADIENT);
    }
}

/* The gradient of a matrix is its outputs' gradients, transposed, times its inputs. */
static void descend(const Training *training, Descent *state, Matrix outputs, Matrix inputs,
                    float rate, uint64_t step) {
    const CpuBackend *cpu = &training->fitting->cpu;
    product(cpu, transpose(cpu, outputs, training->left.values),
            transpose(cpu, inputs, training->right.values), state->gradient.values);
    state->rate = rate / sqrtf((float)inputs.columns);
    state->squares_correction = 1 / (1 - powf(SQUARES_MOMENTUM, (float)(step + 1)));
    pool_run(cpu->pool, (uint32_t)size_div_up(matrix_size(state->weights), TASK_VALUES),
             descend_part, state);
}

static void take_step(Training *training, uint64_t step, uint64_t steps) {
    const CpuBackend *cpu = &training->fitting->cpu;
    const Predictor *predictor = &training->fitting->predictor;
    const Matrix hidden = training->hidden, scores = training->scores;
    pool_run(cpu->pool, BATCH, make_features, training);
    product(cpu, training->features, predictor->reduce, hidden.values);
    cpu_activate(cpu, ACTIVATION_RELU, hidden.values, NULL, hidden.values, BATCH, hidden.columns);
    for (uint32_t token = 0; token < BATCH; token++) {
        centre(training, token);
    }
    product(cpu, training->centred, predictor->expand, scores.values);
    cpu_activate(cpu, ACTIVATION_SIGMOID, scores.values, NULL, scores.values, BATCH,
                 scores.columns);
    pool_run(cpu->pool, BATCH, compare, training);

    const float schedule =
        fminf((float)(step + 1) / WARM_UP_STEPS, 1) * (float)(steps - step) / (float)steps;
    descend(training, &training->expand, scores, training->centred, schedule * EXPAND_RATE, step);
    /* The spent gradient's place serves for the transposed weights. */
    product(cpu, scores, transpose(cpu, predictor->expand, training->expand.gradient.values),
            training->centred.values);
    for (uint32_t token = 0; token < BATCH; token++) {
        uncentre(training, token);
    }
    descend(training, &training->reduce, hidden, training->features, schedule * REDUCE_RATE, step);
}

/* Each pass over the tokens is a fresh shuffle, made as it is drawn. */
static snug_status draw_batch(const Training *training, uint64_t step, uint64_t *seed,
                              snug_error *error) {
    const Fitting *fitting = training->fitting;
    const uint32_t tokens = corpus_token_count(fitting->corpus, PART_FITTING);
    for (uint32_t i = 0; i < BATCH; i++) {
        const uint32_t next = (uint32_t)((step * BATCH + i) % tokens);
        const uint32_t other = next + next_random(seed) % (tokens - next);
        const uint32_t token = training->order[other];
        training->order[other] = training->order[next];
        training->order[next] = token;
        TRY(spool_get_samples(fitting->spool, fitting->layer, token, 1,
                              fitting->samples + i * sample_bytes(fitting->model), error));
    }
    return SNUG_OK;
}

snug_status training_run(const Fitting *fitting, snug_error *error) {
    Carving space = fitting_clear_space(fitting);
    Training training = lay_out(&space, fitting->model, fitting->corpus);
    training.fitting = fitting;
    training.reduce.weights = fitting->predictor.reduce;
    training.expand.weights = fitting->predictor.expand;
    const uint32_t tokens = corpus_token_count(fitting->corpus, PART_FITTING);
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
