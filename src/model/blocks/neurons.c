/* A ReLU FFN as PowerInfer stores it: a row of each matrix for each neuron, and a small network
 * that predicts which neurons fire. */
#include "model/binding.h"
#include "model/blocks/blocks.h"

#include <float.h>

static value_id predict(builder *b, value_id residual) {
    const uint32_t hidden = binding_count_rows(b, ROLE_PREDICTOR_IN, 1, MAX_WIDTH);
    value_id x = block_linear(b, residual, ROLE_PREDICTOR_IN, hidden, false);
    x = block_activate(b, ACTIVATION_RELU, x, NO_ID);
    return block_linear(b, x, ROLE_PREDICTOR_OUT, b->design.ffn_width, false);
}

static float read_threshold(builder *b) {
    const value *stated = value_get(b->settings.root, "powerinfer.sparse_threshold");
    return b->prediction.has_threshold
               ? b->prediction.threshold
               : (float)settings_real(&b->settings, stated, 0, -FLT_MAX, FLT_MAX);
}

value_id block_neurons(builder *b, value_id x, value_id residual, bool gated) {
    const design *shape = &b->design;
    if (!b->model->neurons) {
        b->model->neurons = settings_alloc(&b->settings, shape->layers * sizeof(graph_neurons));
    }
    if (!builder_ok(b)) {
        return NO_ID;
    }
    weight *matrices = b->model->neurons[b->layer].matrices;
    const weight_role gate = gated ? ROLE_GATE : ROLE_UP;
    neurons_op neurons = {.layer = b->layer,
                          .threshold = read_threshold(b),
                          .rectified_up = shape->rectified_up,
                          .gate_bias = NO_ID};
    value_id scores;
    if (b->prediction.off) {
        binding_pass_over(b, ROLE_PREDICTOR_IN);
        binding_pass_over(b, ROLE_PREDICTOR_OUT);
        scores = block_linear(b, x, gate, shape->ffn_width, shape->ffn_bias);
    } else {
        scores = predict(b, residual);
        matrices[NEURON_GATE] = bind_view(b, gate, shape->ffn_width, shape->width);
        neurons.gate_bias = bind_bias(b, gate, shape->ffn_width, shape->ffn_bias);
    }
    if (gated) {
        matrices[NEURON_UP] = bind_view(b, ROLE_UP, shape->ffn_width, shape->width);
    }
    matrices[NEURON_DOWN] = bind_view(b, ROLE_NEURON_DOWN, shape->ffn_width, shape->width);
    neurons.down_bias = bind_bias(b, ROLE_NEURON_DOWN, shape->width, shape->ffn_bias);
    return builder_emit(b, (op){.kind = OP_NEURONS, .neurons = neurons}, x, scores, NO_ID,
                        shape->width);
}
