/* A ReLU FFN as PowerInfer stores it: a row of each matrix for each neuron, and a small network
 * that predicts which neurons fire. */
#include "model/binding.h"
#include "model/blocks/blocks.h"

#include <float.h>

static ValueId predict(Builder *builder, ValueId residual) {
    const uint32_t hidden = binding_count_rows(builder, ROLE_PREDICTOR_IN, 1, MAX_WIDTH);
    ValueId x = block_linear(builder, residual, ROLE_PREDICTOR_IN, hidden, false);
    x = block_activate(builder, ACTIVATION_RELU, x, NO_ID);
    return block_linear(builder, x, ROLE_PREDICTOR_OUT, builder->config.ffn_width, false);
}

static float read_threshold(Builder *builder) {
    const Value *stated = value_get(builder->settings.root, "powerinfer.sparse_threshold");
    return builder->prediction.has_threshold
               ? builder->prediction.threshold
               : (float)settings_real(&builder->settings, stated, 0, -FLT_MAX, FLT_MAX);
}

ValueId block_neurons(Builder *builder, ValueId x, ValueId residual, bool gated) {
    const ModelConfig *config = &builder->config;
    if (!builder->graph->neurons) {
        builder->graph->neurons =
            settings_alloc(&builder->settings, config->layers * sizeof(GraphNeurons));
    }
    if (!builder_ok(builder)) {
        return NO_ID;
    }
    Weight *matrices = builder->graph->neurons[builder->layer].matrices;
    const WeightRole gate = gated ? ROLE_GATE : ROLE_UP;
    NeuronsOp neurons = {.layer = builder->layer,
                         .threshold = read_threshold(builder),
                         .rectified_up = config->rectified_up,
                         .gate_bias = NO_ID};
    ValueId scores;
    if (builder->prediction.off) {
        binding_pass_over(builder, ROLE_PREDICTOR_IN);
        binding_pass_over(builder, ROLE_PREDICTOR_OUT);
        scores = block_linear(builder, x, gate, config->ffn_width, config->ffn_bias);
    } else {
        scores = predict(builder, residual);
        matrices[NEURON_GATE] = bind_view(builder, gate, config->ffn_width, config->width);
        neurons.gate_bias = bind_bias(builder, gate, config->ffn_width, config->ffn_bias);
    }
    if (gated) {
        matrices[NEURON_UP] = bind_view(builder, ROLE_UP, config->ffn_width, config->width);
    }
    matrices[NEURON_DOWN] = bind_view(builder, ROLE_NEURON_DOWN, config->ffn_width, config->width);
    neurons.down_bias = bind_bias(builder, ROLE_NEURON_DOWN, config->width, config->ffn_bias);
    return builder_emit(builder, (Op){.kind = OP_NEURONS, .neurons = neurons}, x, scores, NO_ID,
                        config->width);
}
