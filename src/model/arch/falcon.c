/* Falcon runs attention and the FFN in parallel, after one norm (7B, Falcon2) or two (40B). The
 * RefinedWeb research models run them in sequence, with biases and ALiBi. */
#include "model/blocks/blocks.h"

static const ConfigKeys falcon_keys = {.kv_heads = "num_kv_heads n_head_kv",
                                       .ffn_width = "ffn_hidden_size",
                                       .epsilon = "layer_norm_epsilon",
                                       .activation = "activation"};

static const TensorNames falcon_names = {
    .base = &bloom_names,
    .modules[ROLE_PARALLEL_ATTENTION_NORM] = "ln_attn",
    .modules[ROLE_PARALLEL_FFN_NORM] = "ln_mlp",
};

/* The first 40B checkpoints lack new_decoder_architecture, and only they have n_head_kv. */
static bool has_40b_layout(SettingsReader *reader) {
    return settings_config_flag(reader, "new_decoder_architecture",
                                settings_config(reader, "n_head_kv") != NULL);
}

static void falcon_read(SettingsReader *reader, ModelConfig *config) {
    if (!reader->gguf_name && !has_40b_layout(reader)) {
        const bool shared = settings_config_flag(reader, "multi_query", true);
        config->kv_heads = shared ? 1 : config->heads;
    }
    config->attention_bias = settings_option(reader, "bias", false);
    config->ffn_bias = config->attention_bias;
    config->positions =
        settings_option(reader, "alibi", false) ? POSITIONS_ALIBI : POSITIONS_ROTARY;
    settings_require_neutral(
        reader, settings_config(reader, "apply_residual_connection_post_layernorm"), 0);
    if (has_40b_layout(reader)) {
        settings_require_neutral(reader, settings_config(reader, "parallel_attn"), 1);
    }
}

static bool has_two_norms(Builder *builder) {
    SettingsReader *reader = &builder->settings;
    if (reader->gguf_name) {
        return binding_exists(builder, ROLE_PARALLEL_ATTENTION_NORM);
    }
    return has_40b_layout(reader) &&
           settings_count(reader, settings_config(reader, "num_ln_in_parallel_attn"), 2, 1, 2) == 2;
}

static void falcon_build(Builder *builder) {
    const bool parallel = settings_option(&builder->settings, "parallel_attn", true);

    ValueId x = block_tokens(builder, builder->config.width);
    while (builder_next_layer(builder)) {
        const bool two_norms = has_two_norms(builder);
        const ValueId input = x;
        ValueId normed = block_norm(builder, input,
                                    two_norms ? ROLE_PARALLEL_ATTENTION_NORM : ROLE_ATTENTION_NORM);
        x = block_add(builder, x, block_mixer(builder, normed));
        if (two_norms) {
            normed = block_norm(builder, input, ROLE_PARALLEL_FFN_NORM);
        } else if (!parallel) {
            normed = block_norm(builder, x, ROLE_FFN_NORM);
        }
        x = block_add(builder, x, block_ffn(builder, normed, input));
    }
    block_head(builder, block_norm(builder, x, ROLE_FINAL_NORM));
}

const Architecture falcon_architecture = {
    .name = "falcon",
    .aliases = "RefinedWeb RefinedWebModel RW",
    .defaults = {.layers = 32,
                 .width = 4544,
                 .heads = 71,
                 .vocabulary = 65024,
                 .context = 2048,
                 .epsilon = 1e-5f,
                 .activation = ACTIVATION_GELU,
                 .centered_norms = true,
                 .ungated_ffn = true,
                 .tied = true,
                 .alibi_before_scale = true},
    .keys = &falcon_keys,
    .names = &falcon_names,
    .grouped_qkv = true,
    .gguf = {.name = "falcon", .fused_qkv = true, .predictors = true},
    .read = falcon_read,
    .build = falcon_build,
};
