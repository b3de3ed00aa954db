/* One layer's predictor while it is being fitted.
 *
 * The format has scores = fc2 × ReLU(fc1 × p), with no biases and with p not normalised. Scaling p
 * only scales the scores, so we fit to p at size 1, and make biases from things that barely change
 * from token to token. Everything but the ReLU is linear, and folds into the two matrices:
 *
 *     c        = unit · p                        about 1
 *     features = (p − mean × c) / spread, and c
 *     hidden   = ReLU(reduce × features)
 *     one      = pooling · hidden                about 1
 *     centred  = hidden − hidden_mean × one, and one
 *     scores   = expand × centred                log odds of firing, plus ln FIRING_WEIGHT
 */
#ifndef SNUG_TOOLS_SPARSIFY_PREDICTOR_H
#define SNUG_TOOLS_SPARSIFY_PREDICTOR_H

#include "tools/convert/recoder.h"
#include "tools/sparsify/corpus.h"
#include "tools/sparsify/spool.h"

/* Missing a neuron that fires counts this many times as much as keeping a silent one. It puts the
 * threshold near 0, where the size of p does not matter. */
#define FIRING_WEIGHT 8.0F

typedef struct Predictor {
    float *mean, *spread, *unit;  /* of the model's width */
    float *pooling, *hidden_mean; /* of the rank */
    float usual_size;             /* of p */
    Matrix reduce, expand;
} Predictor;

/* What the steps of fitting one layer share. */
typedef struct Fitting {
    const DenseModel *model;
    const Corpus *corpus;
    const Spool *spool;
    const snug_progress *progress;
    uint32_t layer, epochs;
    const int32_t *counts; /* of the layer's firings, over the whole text */

    CpuBackend cpu;
    Recoder weights;
    Predictor predictor;
    uint8_t *samples; /* BLOCK_ROWS of them */
    uint8_t *stored;  /* the predictor's rows as the file has them */
    Carving space;    /* for one step at a time */
} Fitting;

Predictor carve_predictor(Carving *block, const DenseModel *model);

/* A step's part of `space`, zeroed. */
Carving fitting_clear_space(const Fitting *fitting);
/* `share` is how far the layer has come, from 0 to 1. Fails if the user cancels. */
snug_status fitting_report(const Fitting *fitting, double share, snug_error *error);

/* Writes width + 1 features. */
void predictor_features(const Fitting *fitting, const uint8_t *sample, float *features);

/* Fills `stored`, using `space` for a row. False if a value is out of the stored type's range. */
bool predictor_store(const Fitting *fitting);

#endif
