/* One layer's activation predictor while it is being fitted, and the steps that fit it.
 *
 * PowerInfer computes scores = fc2 × ReLU(fc1 × p), with no biases, from the FFN's input p before
 * its norm. Scaling p only scales the scores, so we fit to p with an RMS of 1. Biases are built
 * from quantities that barely change between tokens. All but the ReLU is linear, and folds into fc1
 * and fc2:
 *
 *     c        = unit · p                        about 1
 *     features = (p − mean × c) / deviation, and c
 *     hidden   = ReLU(reduce × features)
 *     one      = pooling · hidden                about 1
 *     centred  = hidden − hidden_mean × one, and one
 *     scores   = expand × centred                log odds of firing, plus ln FIRING_WEIGHT
 */
#ifndef SNUG_TOOLS_SPARSIFY_PREDICTOR_H
#define SNUG_TOOLS_SPARSIFY_PREDICTOR_H

#include "tools/convert/row_converter.h"
#include "tools/sparsify/samples.h"

#include <stdio.h>

/* The loss weighs a missed firing this many times as much as a false alarm. That puts the threshold
 * near 0, where the scale of p does not matter. */
#define FIRING_WEIGHT 8.0F

typedef struct Predictor {
    float *mean, *deviation, *unit; /* each has the model's width */
    float *pooling, *hidden_mean;   /* each has the predictor's rank */
    float typical_rms;              /* the geometric mean of p's RMS */
    Matrix reduce, expand;
} Predictor;

/* The state that fitting shares. The caller of fit_layers sets the fields up to `recall`. */
typedef struct Fitting {
    const DenseModel *model;
    const Corpus *corpus;
    const SampleStore *store;
    const int32_t *counts; /* how often each neuron fired: [layers, neurons] */
    const snug_progress *progress;
    uint32_t threads, epochs;
    double recall; /* the recall at which two fits are compared */

    uint32_t layer;
    CpuBackend cpu;
    RowConverter weights;
    Predictor predictor;
    uint8_t *samples; /* room for BLOCK_ROWS samples */
    uint8_t *stored;  /* the predictor's rows as the file has them */
    Bump scratch;     /* shared by the steps in turn, and zeroed before each fit */
} Fitting;

#define PROGRESS_STEPS_PER_LAYER 1000

/* `share` is how far the layer's fit has come, from 0 to 1. Fails if the user cancels. */
static inline snug_status fitting_report(const Fitting *fitting, double share, snug_error *error) {
    char step[64];
    snprintf(step, sizeof step, "fitting layer %u of %u", fitting->layer + 1,
             fitting->model->layer_count);
    return progress_report(fitting->progress, step,
                           (uint64_t)((fitting->layer + share) * PROGRESS_STEPS_PER_LAYER),
                           (uint64_t)fitting->model->layer_count * PROGRESS_STEPS_PER_LAYER, error);
}

/* ---- The two fits ---- */

/* The low-rank fit stands for this share of a layer's progress. */
#define LOW_RANK_SHARE 0.2

/* The first fit is the low-rank approximation of the gate matrix that is best on the text's own
 * inputs. It needs few tokens, since it uses the weights. It sets all of `fitting->predictor`. */
uint64_t low_rank_scratch(const DenseModel *model);
snug_status low_rank_fit(Fitting *fitting, snug_error *error);

/* The second fit refines the first with Adam, against the neurons that really fired. */
uint64_t training_scratch(const DenseModel *model, const Corpus *corpus);
snug_status training_run(const Fitting *fitting, snug_error *error);

/* ---- Judging a predictor ---- */

#define HISTOGRAM_BINS 1024

/* A histogram of a predictor's scores, from which any threshold can be judged afterwards. */
typedef struct ScoreHistogram {
    uint64_t fired[HISTOGRAM_BINS], all[HISTOGRAM_BINS]; /* counts of neurons, by rising score */
} ScoreHistogram;

void histogram_add(ScoreHistogram *total, const ScoreHistogram *part);

double histogram_sparsity(const ScoreHistogram *histogram);

/* A cut is a bin's index, and keeps the neurons in that bin and above. Cut 0 keeps all. */
float histogram_threshold(uint32_t cut);
/* These return the share that a cut keeps of the neurons that fired, and of all neurons. */
double histogram_recall(const ScoreHistogram *histogram, uint32_t cut);
double histogram_kept(const ScoreHistogram *histogram, uint32_t cut);
/* Returns the highest cut that has at least this recall. */
uint32_t histogram_cut(const ScoreHistogram *histogram, double recall);

/* ---- Fitting all layers ---- */

/* Returns the memory that fit_layers takes from the ledger, not counting the thread pool. */
uint64_t fit_bytes(const Fitting *inputs);

/* Adds every layer's scores on the validation split to `validation`. Fills `test`, which has a
 * histogram for each layer, from the test split. */
snug_status fit_layers(Ledger *ledger, Pool *pool, const Fitting *inputs,
                       ScoreHistogram *validation, ScoreHistogram *test, snug_error *error);

#endif
