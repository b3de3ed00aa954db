/* BLOOM: GPT's blocks with ALiBi, and a norm on the embeddings. */
#include "model/blocks/blocks.h"

static const config_keys bloom_keys = {.epsilon = "layer_norm_epsilon"};

const tensor_names bloom_names = {
    .trunk = "transformer.",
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

static void bloom_build(builder *b) {
    const bool normed_residual =
        settings_option(&b->settings, "apply_residual_connection_post_layernorm", false);

    value_id x = block_norm(b, block_tokens(b, b->design.width), ROLE_EMBEDDING_NORM);
    while (builder_next_layer(b)) {
        value_id normed = block_norm(b, x, ROLE_ATTENTION_NORM);
        x = block_add(b, normed_residual ? normed : x, block_attention(b, normed));
        normed = block_norm(b, x, ROLE_FFN_NORM);
        x = block_add(b, normed_residual ? normed : x, block_ffn(b, normed));
    }
    block_head(b, block_norm(b, x, ROLE_FINAL_NORM));
}

const architecture bloom_architecture = {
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
