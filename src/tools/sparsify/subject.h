/* The model to be given predictors: where its FFNs are in the op list and among its tensors. */
#ifndef SNUG_TOOLS_SPARSIFY_SUBJECT_H
#define SNUG_TOOLS_SPARSIFY_SUBJECT_H

#include "tools/convert/mix.h"

typedef struct DenseLayer {
    ValueId input, activations; /* the residual before the FFN's norm; the neurons' outputs */
    /* The matrix whose sign decides who fires, and the norm before it. Biases may be NULL. */
    const ExportTensor *deciding, *deciding_bias, *gain, *norm_bias;
} DenseLayer;

typedef struct DenseModel {
    const Checkpoint *checkpoint;
    ModelExport *contents;
    const Mix *mix;
    uint32_t layer_count, width, neurons, context;
    uint32_t matrices;        /* in an FFN: 2, or 3 with a gate */
    NormOp norm;              /* the same in every layer, but for its vectors */
    uint32_t op_count;        /* that reach the last layer's activations */
    uint32_t rank;            /* of the predictors */
    RowFormat reduce, expand; /* a row of fc1, and one of fc2 */
    DenseLayer *layers;
} DenseModel;

/* Refuses, with the reason, a model that a PowerInfer file cannot hold. `type` may be NULL and
 * `rank` 0, for the usual ones. Release `model` after a failure too. */
snug_status subject_find(Ledger *ledger, const Checkpoint *checkpoint, const Graph *ops,
                         const char *type, uint32_t rank, DenseModel *model, snug_error *error);
void subject_release(DenseModel *model);

/* The first tensor with this role in a layer, or NULL. Roles outside the layers are in layer 0. */
const ExportTensor *subject_tensor(const DenseModel *model, WeightRole role, uint32_t layer,
                                   bool bias);
bool subject_is(const DenseModel *model, const char *architecture);

/* fc1's rows, then fc2's. */
static inline uint64_t subject_predictor_bytes(const DenseModel *model) {
    return model->rank * model->reduce.bytes + model->neurons * model->expand.bytes;
}

/* A predictor's weights as a share of its FFN's. */
double subject_predictor_share(const DenseModel *model);

#endif
