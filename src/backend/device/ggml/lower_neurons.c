/* A layer's hot neurons as a dense FFN. Those that the predictor rejects are computed, and then
 * multiplied by 0, so a device keeps the same neurons as the CPU would. */
#include "backend/device/ggml/lowering.h"

#define STEEP 1e30F

static node *rectify(lowering *job, node *x) {
    return in_place(job, ggml_relu(job->context, x));
}

/* 0 below the threshold and 1 from it on, out of ops that every back end has. */
static node *mask_of(lowering *job, node *scores, float threshold) {
    node *shortfall =
        rectify(job, in_temporary(job, ggml_scale_bias(job->context, scores, -1, threshold)));
    return rectify(job, in_place(job, ggml_scale_bias(job->context, shortfall, -STEEP, 1)));
}

static node *product_with(lowering *job, int matrix) {
    return in_temporary(job, ggml_mul_mat(job->context, held(job, matrix), matrix_operand(job, 0)));
}

static node *fire(lowering *job, const neurons_op *neurons) {
    node *scores = matrix_operand(job, 1);
    if (held(job, HELD_NEURON_IDS) != NULL) {
        scores = reorder_columns(job, scores, held(job, HELD_NEURON_IDS));
    }
    if (held(job, NEURON_GATE) == NULL) {
        return in_temporary(job, ggml_relu(job->context, scores));
    }
    node *gates = product_with(job, NEURON_GATE);
    if (held(job, HELD_GATE_BIAS) != NULL) {
        gates = in_place(job, ggml_add(job->context, gates, held(job, HELD_GATE_BIAS)));
    }
    gates = rectify(job, gates);
    return in_place(job, ggml_mul(job->context, gates, mask_of(job, scores, neurons->threshold)));
}

node *lower_neurons(lowering *job, const neurons_op *neurons) {
    node *activity = fire(job, neurons);
    if (held(job, NEURON_UP) != NULL) {
        node *ups = product_with(job, NEURON_UP);
        ups = neurons->rectified_up ? rectify(job, ups) : ups;
        activity = in_place(job, ggml_mul(job->context, activity, ups));
    }
    node *sum = in_result(job, ggml_mul_mat(job->context, held(job, NEURON_DOWN), activity));
    return held(job, HELD_DOWN_BIAS) != NULL
               ? in_result(job, ggml_add(job->context, sum, held(job, HELD_DOWN_BIAS)))
               : sum;
}
