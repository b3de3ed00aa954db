#include "model/binding.h"
#include "model/blocks/blocks.h"

static value_id convolve(builder *b, value_id x) {
    convolve_op step = {.state = b->model->state_count++,
                        .columns = builder_width(b, x),
                        .taps = b->design.delta.taps};
    step.kernel = bind_rows(b, BOUND_VECTOR, ROLE_DELTA_KERNEL, ROLE_DELTA_KERNEL, step.columns,
                            step.taps, &(tensor_cut){0});
    return builder_emit(b, (op){.kind = OP_CONVOLVE, .convolve = step}, x, NO_ID, NO_ID,
                        step.columns);
}

value_id block_delta_net(builder *b, value_id x) {
    const delta_design *shape = &b->design.delta;
    const uint32_t keys = shape->key_heads * shape->key_size;
    const uint32_t values = shape->value_heads * shape->value_size;
    const value_id projected = block_linear(b, x, ROLE_DELTA_QKV, 2 * keys + values, false);
    const value_id gates = block_linear(b, x, ROLE_DELTA_GATE, values, false);
    const value_id decay = block_linear(b, x, ROLE_DELTA_DECAY, shape->value_heads, false);
    const value_id rate = block_linear(b, x, ROLE_DELTA_RATE, shape->value_heads, false);
    const value_id mixed = convolve(b, projected);
    /* llama.cpp's converter reorders the value heads. */
    delta_net_op net = {.state = b->model->state_count++,
                        .key_heads = shape->key_heads,
                        .value_heads = shape->value_heads,
                        .key_size = shape->key_size,
                        .value_size = shape->value_size,
                        .tiled = builder_reads_gguf(b)};
    net.decay_rate = bind_vector(b, ROLE_DELTA_DECAY_RATE, shape->value_heads);
    net.decay_bias = bind_vector(b, ROLE_DELTA_DECAY_BIAS, shape->value_heads);
    const value_id recalled =
        builder_emit(b, (op){.kind = OP_DELTA_NET, .delta_net = net}, mixed, decay, rate, values);
    const value_id normed = block_norm_runs(b, recalled, ROLE_DELTA_NORM, shape->value_size);
    return block_linear(b, block_activate(b, ACTIVATION_SILU, gates, normed), ROLE_DELTA_OUTPUT,
                        b->design.width, false);
}
