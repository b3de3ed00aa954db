/* Llama 1 to 3.x have RMSNorm before each block, RoPE, grouped-query attention and a gated FFN. */
#include "model/blocks/blocks.h"

const ConfigKeys llama_keys = {LLAMA_KEYS, .activation = "hidden_act"};
const ConfigKeys mixtral_keys = {LLAMA_KEYS, EXPERT_KEYS, .activation = "hidden_act"};

const TensorNames llama_names = {
    .prefix = "model.",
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
    /* Llama lacks the weights from here on, but architectures that reuse its names have them. */
    .modules[ROLE_QUERY_NORM] = "self_attn.q_norm",
    .modules[ROLE_KEY_NORM] = "self_attn.k_norm",
    .modules[ROLE_ROUTER] = "mlp.gate",
    .modules[ROLE_EXPERT_GATE_UP] = "=mlp.experts.gate_up_proj",
    .modules[ROLE_EXPERT_GATE] = "mlp.experts.*.gate_proj mlp.switch_mlp.gate_proj",
    .modules[ROLE_EXPERT_UP] = "mlp.experts.*.up_proj mlp.switch_mlp.up_proj",
    .modules[ROLE_EXPERT_DOWN] =
        "mlp.experts.*.down_proj =mlp.experts.down_proj mlp.switch_mlp.down_proj",
};

static void llama_read(SettingsReader *reader, ModelConfig *config) {
    if (reader->gguf_name) {
        config_read_experts(reader, &mixtral_keys, &config->experts);
    }
    config->attention_bias = settings_config_flag(reader, "attention_bias", false);
    config->ffn_bias = settings_config_flag(reader, "mlp_bias", false);
}

/* GPT-2 has this forward pass too, with learned positions. */
void llama_build(Builder *builder) {
    const ModelConfig *config = &builder->config;
    ValueId x = block_tokens(builder, config->width);
    if (config->positions == POSITIONS_TABLE) {
        x = block_add(builder, x, block_positions(builder, 0));
    }
    while (builder_next_layer(builder)) {
        ValueId update = block_mixer(builder, block_norm(builder, x, ROLE_ATTENTION_NORM));
        x = block_add(builder, x, block_scale(builder, update, config->residual_scale));
        update = block_ffn(builder, block_norm(builder, x, ROLE_FFN_NORM), x);
        x = block_add(builder, x, block_scale(builder, update, config->residual_scale));
    }
    block_head(builder, block_norm(builder, x, ROLE_FINAL_NORM));
}

const Architecture llama_architecture = {
    .name = "llama",
    .defaults = {LLAMA_7B_SIZES, .ffn_width = 11008, .vocabulary = 32000, .context = 2048,
                 .epsilon = 1e-6f, .experts = {.renormalised = true}},
    .keys = &llama_keys,
    .names = &llama_names,
    .gguf = {.name = "llama", .adjacent_pairs = true, .rope_divisors = true, .predictors = true},
    .read = llama_read,
    .build = llama_build,
};
