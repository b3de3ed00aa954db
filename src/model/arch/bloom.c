/* BLOOM has GPT's blocks with ALiBi, and a norm on the embeddings. */
#include "model/blocks/blocks.h"

static const ConfigKeys bloom_keys = {.epsilon = "layer_norm_epsilon"};

const TensorNames bloom_names = {
    .prefix = "transformer.",
    .layer = "h",
    .modules[ROLE_TOKEN_TABLE] = "word_embeddings",
    .modules[ROLE_EMBEDDING_NORM] = "word_embeddings_layernorm",
    .modules[ROLE_FINAL_NORM] = "ln_f",
    .modules[ROLE_ATTENTION_NORM] = "input_layernorm",
    .modules[ROLE_QKV] = "self_attention.query_key_value",
    .modules[ROLE_ATTENTION_OUTPUT] = "self_attention.dense",
    .modules[ROLE_FFN_NORM] = "post_attention_layernorm",
    .modules[ROLE_UP] = "mlp.dense_h_to_4h",
    .modules[ROLE_DOWN] = "mlp.dense_4h_to_h",
};

static void bloom_build(Builder *builder) {
    const bool normed_residual =
        settings_option(&builder->settings, "apply_residual_connection_post_layernorm", false);

    ValueId x =
        block_norm(builder, block_tokens(builder, builder->config.width), ROLE_EMBEDDING_NORM);
    while (builder_next_layer(builder)) {
        ValueId normed = block_norm(builder, x, ROLE_ATTENTION_NORM);
        if (normed_residual && builder_ok(builder)) {
            /* This norm's result replaces the residual stream, so the layer starts after it. */
            builder_writer(builder, normed)->layer =
                builder->layer > 0 ? builder->layer - 1 : NO_LAYER;
        }
        x = block_add(builder, normed_residual ? normed : x, block_mixer(builder, normed));
        normed = block_norm(builder, x, ROLE_FFN_NORM);
        x = block_add(builder, normed_residual ? normed : x, block_ffn(builder, normed, x));
    }
    block_head(builder, block_norm(builder, x, ROLE_FINAL_NORM));
}

const Architecture bloom_architecture = {
    .name = "bloom",
    .defaults = {.layers = 2,
                 .width = 64,
                 .heads = 8,
                 .vocabulary = 250880,
                 .context = 2048,
                 .epsilon = 1e-5f,
                 .activation = ACTIVATION_GELU_TANH,
                 .positions = POSITIONS_ALIBI,
                 GPT_STYLE},
    .keys = &bloom_keys,
    .names = &bloom_names,
    .grouped_qkv = true,
    .gguf = {.name = "bloom", .fused_qkv = true},
    .build = bloom_build,
};
