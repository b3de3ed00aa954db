/* GPT-2 has learned positions, LayerNorm before each block, and biases everywhere. */
#include "model/architecture.h"

static const ConfigKeys gpt2_keys = {
    .ffn_width = "n_inner", .epsilon = "layer_norm_epsilon", .activation = "activation_function"};

static const TensorNames gpt2_names = {
    .prefix = "transformer.",
    .layer = "h",
    .modules[ROLE_TOKEN_TABLE] = "wte",
    .modules[ROLE_POSITION_TABLE] = "wpe",
    .modules[ROLE_FINAL_NORM] = "ln_f",
    .modules[ROLE_ATTENTION_NORM] = "ln_1",
    .modules[ROLE_QKV] = "attn.c_attn",
    .modules[ROLE_ATTENTION_OUTPUT] = "attn.c_proj",
    .modules[ROLE_FFN_NORM] = "ln_2",
    .modules[ROLE_UP] = "mlp.c_fc",
    .modules[ROLE_DOWN] = "mlp.c_proj",
};

static void gpt2_read(SettingsReader *reader, ModelConfig *config) {
    if (!settings_option(reader, "scale_attn_weights", true)) {
        config->attention_scale = 1;
    }
    config->scale_by_depth = settings_option(reader, "scale_attn_by_inverse_layer_idx", false);
}

const Architecture gpt2_architecture = {
    .name = "gpt2",
    .defaults = {.layers = 12,
                 .width = 768,
                 .heads = 12,
                 .vocabulary = 50257,
                 .context = 1024,
                 .epsilon = 1e-5f,
                 .activation = ACTIVATION_GELU_TANH,
                 .positions = POSITIONS_TABLE,
                 .head_outliers = true,
                 GPT_STYLE},
    .keys = &gpt2_keys,
    .names = &gpt2_names,
    .transposed = true,
    .gguf = {.name = "gpt2", .fused_qkv = true},
    .read = gpt2_read,
    .build = llama_build,
};
