/* A layer's hot neurons as a dense FFN. Those that the predictor rejects are computed, and then
 * multiplied by 0, so a device keeps the same neurons as the CPU would. */
#include "backend/device/ggml/lowering.h"

#define STEEP 1e30F

static Node *rectify(Lowering *lowering, Node *x) {
    return in_place(lowering, ggml_relu(lowering->context, x));
}

/* 0 below the threshold and 1 from it on, out of ops that every back end has. */
static Node *mask_of(Lowering *lowering, Node *scores, float threshold) {
    Node *shortfall =
        rectify(lowering,
                in_temporary(lowering, ggml_scale_bias(lowering->context, scores, -1, threshold)));
    return rectify(lowering,
                   in_place(lowering, ggml_scale_bias(lowering->context, shortfall, -STEEP, 1)));
}

static Node *product_with(Lowering *lowering, int matrix) {
    return in_temporary(lowering, ggml_mul_mat(lowering->context, held(lowering, matrix),
                                               matrix_operand(lowering, 0)));
}

static Node *fire(Lowering *lowering, const NeuronsOp *neurons) {
    Node *scores = matrix_operand(lowering, 1);
    if (held(lowering, HELD_NEURON_IDS) != NULL) {
        scores = reorder_columns(lowering, scores, held(lowering, HELD_NEURON_IDS));
    }
    if (held(lowering, NEURON_GATE) == NULL) {
        return in_temporary(lowering, ggml_relu(lowering->context, scores));
    }
    Node *gates = product_with(lowering, NEURON_GATE);
    if (held(lowering, HELD_GATE_BIAS) != NULL) {
        gates =
            in_place(lowering, ggml_add(lowering->context, gates, held(lowering, HELD_GATE_BIAS)));
    }
    gates = rectify(lowering, gates);
    return in_place(lowering, ggml_mul(lowering->context, gates,
                                       mask_of(lowering, scores, neurons->threshold)));
}

Node *lower_neurons(Lowering *lowering, const NeuronsOp *neurons) {
    Node *activity = fire(lowering, neurons);
    if (held(lowering, NEURON_UP) != NULL) {
        Node *ups = product_with(lowering, NEURON_UP);
        ups = neurons->rectified_up ? rectify(lowering, ups) : ups;
        activity = in_place(lowering, ggml_mul(lowering->context, activity, ups));
    }
    Node *sum =
        in_result(lowering, ggml_mul_mat(lowering->context, held(lowering, NEURON_DOWN), activity));
    return held(lowering, HELD_DOWN_BIAS) != NULL
               ? in_result(lowering,
                           ggml_add(lowering->context, sum, held(lowering, HELD_DOWN_BIAS)))
               : sum;
}
