/* The ReLU model that gets predictors: where its FFNs are in the graph and among its tensors. */
#ifndef SNUG_TOOLS_SPARSIFY_DENSE_MODEL_H
#define SNUG_TOOLS_SPARSIFY_DENSE_MODEL_H

#include "tools/convert/mix.h"

typedef struct DenseLayer {
    ValueId input, activations; /* the input of the FFN's norm, and the output of its ReLU */
    /* The gate is the matrix that feeds the ReLU: the up projection, if the FFN has no other gate.
     * `gain` and `norm_bias` belong to the norm before the gate. Biases may be NULL. */
    const ExportTensor *gate, *gate_bias, *gain, *norm_bias;
} DenseLayer;

typedef struct DenseModel {
    const Checkpoint *checkpoint;
    ModelExport *contents;
    const Mix *mix;
    uint32_t layer_count, width, neurons, context;
    uint32_t matrices;        /* matrices in each FFN: 2, or 3 with a separate gate */
    NormOp norm;              /* the FFN's norm; layers differ only in its vectors */
    uint32_t op_count;        /* the ops up to and including the last layer's ReLU */
    uint32_t rank;            /* the number of hidden units in a predictor */
    RowFormat reduce, expand; /* the row formats of a predictor's fc1 and fc2 */
    DenseLayer *layers;       /* in the arena of `contents` */
} DenseModel;

/* Fails, with the reason, for a model that a PowerInfer file cannot hold. A NULL `type` and a
 * `rank` of 0 choose the defaults. Free `model->contents` afterwards, even after a failure. */
snug_status dense_model_init(Ledger *ledger, const Checkpoint *checkpoint, const Graph *graph,
                             const char *type, uint32_t rank, DenseModel *model, snug_error *error);

/* The first tensor with this role in a layer, or NULL. Roles outside the layers are in layer 0. */
const ExportTensor *dense_model_tensor(const DenseModel *model, WeightRole role, uint32_t layer,
                                       bool bias);

/* The stored size of one predictor: the rows of fc1, then those of fc2. */
static inline uint64_t predictor_bytes(const DenseModel *model) {
    return model->rank * model->reduce.bytes + model->neurons * model->expand.bytes;
}

/* Returns the number of a predictor's weights divided by the number of its FFN's. */
double predictor_share(const DenseModel *model);

#endif
