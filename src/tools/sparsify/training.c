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
typedef struct descent {
    matrix weights, gradient, means, squares;
    float rate, squares_correction;
} descent;

typedef struct training {
    const fitting *work;
    descent reduce, expand;
    uint32_t *order;
    matrix features, hidden, centred, scores; /* a row for each token of the batch */
    matrix left, right;                       /* for the transposed sides of a product */
} training;

static descent carve_descent(carving *space, uint32_t rows, uint32_t columns) {
    descent state = {.gradient = carve_matrix(space, rows, columns)};
    state.means = carve_matrix(space, rows, columns);
    state.squares = carve_matrix(space, rows, columns);
    return state;
}

static training lay_out(carving *space, const subject *model, const corpus *text) {
    training job = {.reduce = carve_descent(space, model->rank, model->width + 1)};
    job.expand = carve_descent(space, model->neurons, model->rank + 1);
    job.order = carve(space, corpus_token_count(text, PART_FITTING) * sizeof *job.order);
    job.features = carve_matrix(space, BATCH, model->width + 1);
    job.hidden = carve_matrix(space, BATCH, model->rank);
    job.centred = carve_matrix(space, BATCH, model->rank + 1);
    job.scores = carve_matrix(space, BATCH, model->neurons);
    job.left = carve_matrix(space, BATCH, (uint32_t)size_max(model->neurons, model->rank));
    job.right = carve_matrix(space, BATCH, (uint32_t)size_max(model->width, model->rank) + 1);
    return job;
}

uint64_t training_space(const subject *model, const corpus *text) {
    carving space = {0};
    lay_out(&space, model, text);
    return space.bytes;
}

/* ---- One token's part of a step ---- */

static const uint8_t *sample_of(const training *job, uint32_t token) {
    return job->work->samples + token * sample_bytes(job->work->model);
}

static void make_features(void *argument, uint32_t token, uint32_t thread) {
    (void)thread;
    const training *job = argument;
    predictor_features(job->work, sample_of(job, token), matrix_row(job->features, token));
}

static void centre(const training *job, uint32_t token) {
    const predictor *fit = &job->work->fit;
    const uint32_t rank = job->hidden.columns;
    const float *hidden = matrix_row(job->hidden, token);
    float *centred = matrix_row(job->centred, token);
    memcpy(centred, hidden, rank * sizeof *hidden);
    centred[rank] = dot(fit->pooling, hidden, rank);
    add_scaled(centred, -centred[rank], fit->hidden_mean, rank);
}

/* From probabilities to the gradient of the weighted cross-entropy. */
static void compare(void *argument, uint32_t token, uint32_t thread) {
    (void)thread;
    const training *job = argument;
    const uint8_t *firing = sample_firing(job->work->model, sample_of(job, token));
    float *scores = matrix_row(job->scores, token);
    for (uint32_t i = 0; i < job->scores.columns; i++) {
        /* Subnormal numbers would slow the products down. */
        scores[i] = scores[i] > 1e-9F ? scores[i] : 0;
    }
    for (uint32_t first = 0; first < job->scores.columns; first += 8) {
        for (unsigned bits = firing[first / 8]; bits != 0; bits &= bits - 1) {
            float *score = scores + first + __builtin_ctz(bits);
            *score = FIRING_WEIGHT * (*score - 1);
        }
    }
}

/* `centred` holds its own gradient by now, and `hidden` gets that of the ReLU's input. */
static void uncentre(const training *job, uint32_t token) {
    const predictor *fit = &job->work->fit;
    const uint32_t rank = job->hidden.columns;
    const float *gradient = matrix_row(job->centred, token);
    const float of_one = gradient[rank] - dot(gradient, fit->hidden_mean, rank);
    float *hidden = matrix_row(job->hidden, token);
    for (uint32_t i = 0; i < rank; i++) {
        hidden[i] = hidden[i] > 0 ? gradient[i] + of_one * fit->pooling[i] : 0;
    }
}

/* ---- A step ---- */

static void descend_part(void *argument, uint32_t task, uint32_t thread) {
    (void)thread;
    const descent state = *(const descent *)argument;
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
static void descend(const training *job, descent *state, matrix outputs, matrix inputs, float rate,
                    uint64_t step) {
    const cpu *backend = &job->work->backend;
    product(backend, transpose(backend, outputs, job->left.values),
            transpose(backend, inputs, job->right.values), state->gradient.values);
    state->rate = rate / sqrtf((float)inputs.columns);
    state->squares_correction = 1 / (1 - powf(SQUARES_MOMENTUM, (float)(step + 1)));
    pool_run(backend->workers, (uint32_t)size_div_up(matrix_size(state->weights), TASK_VALUES),
             descend_part, state);
}

static void take_step(training *job, uint64_t step, uint64_t steps) {
    const cpu *backend = &job->work->backend;
    const predictor *fit = &job->work->fit;
    const matrix hidden = job->hidden, scores = job->scores;
    pool_run(backend->workers, BATCH, make_features, job);
    product(backend, job->features, fit->reduce, hidden.values);
    cpu_activate(backend, ACTIVATION_RELU, hidden.values, NULL, hidden.values, BATCH,
                 hidden.columns);
    for (uint32_t token = 0; token < BATCH; token++) {
        centre(job, token);
    }
    product(backend, job->centred, fit->expand, scores.values);
    cpu_activate(backend, ACTIVATION_SIGMOID, scores.values, NULL, scores.values, BATCH,
                 scores.columns);
    pool_run(backend->workers, BATCH, compare, job);

    const float schedule =
        fminf((float)(step + 1) / WARM_UP_STEPS, 1) * (float)(steps - step) / (float)steps;
    descend(job, &job->expand, scores, job->centred, schedule * EXPAND_RATE, step);
    /* The spent gradient's place serves for the transposed weights. */
    product(backend, scores, transpose(backend, fit->expand, job->expand.gradient.values),
            job->centred.values);
    for (uint32_t token = 0; token < BATCH; token++) {
        uncentre(job, token);
    }
    descend(job, &job->reduce, hidden, job->features, schedule * REDUCE_RATE, step);
}

/* Each pass over the tokens is a fresh shuffle, made as it is drawn. */
static snug_status draw_batch(const training *job, uint64_t step, uint64_t *seed,
                              snug_error *error) {
    const fitting *work = job->work;
    const uint32_t tokens = corpus_token_count(work->text, PART_FITTING);
    for (uint32_t i = 0; i < BATCH; i++) {
        const uint32_t next = (uint32_t)((step * BATCH + i) % tokens);
        const uint32_t other = next + next_random(seed) % (tokens - next);
        const uint32_t token = job->order[other];
        job->order[other] = job->order[next];
        job->order[next] = token;
        TRY(spool_get_samples(work->store, work->layer, token, 1,
                              work->samples + i * sample_bytes(work->model), error));
    }
    return SNUG_OK;
}

snug_status training_run(const fitting *work, snug_error *error) {
    carving space = fitting_clear_space(work);
    training job = lay_out(&space, work->model, work->text);
    job.work = work;
    job.reduce.weights = work->fit.reduce;
    job.expand.weights = work->fit.expand;
    const uint32_t tokens = corpus_token_count(work->text, PART_FITTING);
    for (uint32_t i = 0; i < tokens; i++) {
        job.order[i] = i;
    }
    const uint64_t steps = size_div_up((uint64_t)tokens * work->epochs, BATCH);
    uint64_t seed = work->layer;
    for (uint64_t step = 0; step < steps; step++) {
        const double share = (double)step / (double)steps;
        TRY(fitting_report(work, LOW_RANK_SHARE + (1 - LOW_RANK_SHARE) * share, error));
        TRY(draw_batch(&job, step, &seed, error));
        take_step(&job, step, steps);
    }
    return SNUG_OK;
}
