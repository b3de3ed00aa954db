/* Llama 1 to 3.x: RMSNorm before each block, RoPE, grouped key-value heads and a gated FFN. */
#include "model/blocks/blocks.h"

const config_keys llama_keys = {LLAMA_KEYS, .activation = "hidden_act"};

const tensor_names llama_names = {
    .trunk = "model.",
    .layer = "layers",
    .modules[ROLE_TOKEN_TABLE] = "embed_tokens",
    .modules[ROLE_FINAL_NORM] = "norm",
    .modules[ROLE_ATTENTION_NORM] = "input_layernorm",
    .modules[ROLE_QUERY] = "self_attn.q_proj",
    .modules[ROLE_KEY] = "self_attn.k_proj",
    .modules[ROLE_VALUE] = "self_attn.v_proj",
    .modules[ROLE_ATTENTION_OUTPUT] = "self_attn.o_proj",
    .modules[ROLE_FFN_NORM] = "post_attention_layernorm",
    .modules[ROLE_GATE] = "mlp.gate_proj",
    .modules[ROLE_UP] = "mlp.up_proj",
    .modules[ROLE_DOWN] = "mlp.down_proj",
    /* Only where the design has them: */
    .modules[ROLE_QUERY_NORM] = "self_attn.q_norm",
    .modules[ROLE_KEY_NORM] = "self_attn.k_norm",
    .modules[ROLE_ROUTER] = "mlp.gate",
    .modules[ROLE_EXPERT_GATE_UP] = "=mlp.experts.gate_up_proj",
    .modules[ROLE_EXPERT_GATE] = "mlp.experts.*.gate_proj mlp.switch_mlp.gate_proj",
    .modules[ROLE_EXPERT_UP] = "mlp.experts.*.up_proj mlp.switch_mlp.up_proj",
    .modules[ROLE_EXPERT_DOWN] =
        "mlp.experts.*.down_proj =mlp.experts.down_proj mlp.switch_mlp.down_proj",
};

static void llama_read(settings *reader, design *shape) {
    if (reader->gguf_name) {
        design_read_experts(reader, &mixtral_keys, &shape->experts);
    }
    shape->qkv_bias = settings_flag(reader, settings_config(reader, "attention_bias"), false);
    shape->output_bias = shape->qkv_bias;
    shape->ffn_bias = settings_flag(reader, settings_config(reader, "mlp_bias"), false);
}

void llama_build(builder *b) {
    const design *shape = &b->design;
    value_id x = block_tokens(b, shape->width);
    while (builder_next_layer(b)) {
        value_id change = block_norm(b, x, ROLE_ATTENTION_NORM);
        change = design_is_recurrent(shape, b->layer) ? block_delta_net(b, change)
                                                      : block_attention(b, change);
        x = block_add(b, x, block_scale(b, change, shape->residual_scale));
        change = block_norm(b, x, ROLE_FFN_NORM);
        change = b->source->has_predictors ? block_neurons(b, change, x, true)
                                           : block_feed_forward(b, change);
        x = block_add(b, x, block_scale(b, change, shape->residual_scale));
    }
    block_head(b, block_norm(b, x, ROLE_FINAL_NORM));
}

const architecture llama_architecture = {
    .name = "llama",
    .defaults = {.layers = 32,
                 .width = 4096,
                 .heads = 32,
                 .ffn_width = 11008,
                 .vocabulary = 32000,
                 .context = 2048,
                 .epsilon = 1e-6f,
                 .experts = {.renormalised = true}},
    .keys = &llama_keys,
    .names = &llama_names,
    .gguf = {.name = "llama", .adjacent_pairs = true, .rope_divisors = true, .predictors = true},
    .read = llama_read,
    .build = llama_build,
};
