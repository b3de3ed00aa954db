#include "model/binding.h"
#include "model/blocks/blocks.h"

static ValueId convolve(Builder *builder, ValueId x) {
    ConvolveOp step = {.state = builder->graph->state_count++,
                       .columns = builder_width(builder, x),
                       .taps = builder->config.delta.taps};
    step.kernel = bind_rows(builder, BOUND_VECTOR, ROLE_DELTA_KERNEL, ROLE_DELTA_KERNEL,
                            step.columns, step.taps, &(TensorCut){0});
    return builder_emit(builder, (Op){.kind = OP_CONVOLVE, .convolve = step}, x, NO_ID, NO_ID,
                        step.columns);
}

ValueId block_delta_net(Builder *builder, ValueId x) {
    const DeltaNetConfig *shape = &builder->config.delta;
    const uint32_t keys = shape->key_heads * shape->key_size;
    const uint32_t values = shape->value_heads * shape->value_size;
    const ValueId projected = block_linear(builder, x, ROLE_DELTA_QKV, 2 * keys + values, false);
    const ValueId gates = block_linear(builder, x, ROLE_DELTA_GATE, values, false);
    const ValueId decay = block_linear(builder, x, ROLE_DELTA_DECAY, shape->value_heads, false);
    const ValueId rate = block_linear(builder, x, ROLE_DELTA_RATE, shape->value_heads, false);
    const ValueId mixed = convolve(builder, projected);
    /* llama.cpp's converter reorders the value heads. */
    DeltaNetOp net = {.state = builder->graph->state_count++,
                      .key_heads = shape->key_heads,
                      .value_heads = shape->value_heads,
                      .key_size = shape->key_size,
                      .value_size = shape->value_size,
                      .tiled = builder_reads_gguf(builder)};
    net.decay_rate = bind_vector(builder, ROLE_DELTA_DECAY_RATE, shape->value_heads);
    net.decay_bias = bind_vector(builder, ROLE_DELTA_DECAY_BIAS, shape->value_heads);
    const ValueId recalled = builder_emit(builder, (Op){.kind = OP_DELTA_NET, .delta_net = net},
                                          mixed, decay, rate, values);
    const ValueId normed = block_norm_runs(builder, recalled, ROLE_DELTA_NORM, shape->value_size);
    return block_linear(builder, block_activate(builder, ACTIVATION_SILU, gates, normed),
                        ROLE_DELTA_OUTPUT, builder->config.width, false);
}
