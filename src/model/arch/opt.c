/* OPT has GPT's blocks with ReLU. The 350m model normalises after each block instead of before it,
 * and projects to and from narrower embeddings. */
#include "model/blocks/blocks.h"

/* OPT was trained with fairseq, which keeps two rows of the position table for padding. */
#define POSITION_OFFSET 2

static const ConfigKeys opt_keys = {.ffn_width = "ffn_dim", .activation = "activation_function"};

static const TensorNames opt_names = {
    .prefix = "model.",
    .layer = "decoder.layers",
    .modules[ROLE_TOKEN_TABLE] = "decoder.embed_tokens",
    .modules[ROLE_POSITION_TABLE] = "decoder.embed_positions",
    .modules[ROLE_PROJECT_IN] = "decoder.project_in",
    .modules[ROLE_PROJECT_OUT] = "decoder.project_out",
    .modules[ROLE_FINAL_NORM] = "decoder.final_layer_norm",
    .modules[ROLE_ATTENTION_NORM] = "self_attn_layer_norm",
    .modules[ROLE_QUERY] = "self_attn.q_proj",
    .modules[ROLE_KEY] = "self_attn.k_proj",
    .modules[ROLE_VALUE] = "self_attn.v_proj",
    .modules[ROLE_ATTENTION_OUTPUT] = "self_attn.out_proj",
    .modules[ROLE_FFN_NORM] = "final_layer_norm",
    .modules[ROLE_UP] = "fc1",
    .modules[ROLE_DOWN] = "fc2",
};

static void opt_read(SettingsReader *reader, ModelConfig *config) {
    config->attention_bias = settings_option(reader, "enable_bias", true);
    config->ffn_bias = config->attention_bias;
    config->bare_norms = !settings_option(reader, "layer_norm_elementwise_affine", true);
    config->llama_cpp_caveat =
        "llama.cpp has no OPT architecture, so the file uses PowerInfer's names";
}

static ValueId norm_if(Builder *builder, bool applies, ValueId x, WeightRole role) {
    return applies ? block_norm(builder, x, role) : x;
}

static void opt_build(Builder *builder) {
    SettingsReader *reader = &builder->settings;
    const bool norm_first = settings_option(reader, "do_layer_norm_before", true);
    const bool final_norm = !settings_option(reader, "_remove_final_layer_norm", false);
    const Value *narrow = settings_config(reader, "word_embed_proj_dim");
    const uint32_t width = builder->config.width;
    const uint32_t embedding_width = settings_count(reader, narrow, width, 1, MAX_WIDTH);

    ValueId x = block_tokens(builder, embedding_width);
    if (embedding_width != width) {
        reader->beyond_gguf = narrow->key;
        x = block_linear(builder, x, ROLE_PROJECT_IN, width, false);
    }
    /* A PowerInfer file's context length counts the padding rows, so use the table's size. */
    if (builder->checkpoint->has_predictors) {
        builder->config.context =
            binding_count_rows(builder, ROLE_POSITION_TABLE, POSITION_OFFSET + 1, MAX_CONTEXT) -
            POSITION_OFFSET;
    }
    x = block_add(builder, x, block_positions(builder, POSITION_OFFSET));
    while (builder_next_layer(builder)) {
        ValueId update = block_mixer(builder, norm_if(builder, norm_first, x, ROLE_ATTENTION_NORM));
        x = norm_if(builder, !norm_first, block_add(builder, x, update), ROLE_ATTENTION_NORM);
        update = block_ffn(builder, norm_if(builder, norm_first, x, ROLE_FFN_NORM), x);
        x = norm_if(builder, !norm_first, block_add(builder, x, update), ROLE_FFN_NORM);
    }
    x = norm_if(builder, norm_first && final_norm, x, ROLE_FINAL_NORM);
    if (embedding_width != width) {
        x = block_linear(builder, x, ROLE_PROJECT_OUT, embedding_width, false);
    }
    block_head(builder, x);
}

const Architecture opt_architecture = {
    .name = "opt",
    .defaults = {.layers = 12,
                 .width = 768,
                 .heads = 12,
                 .ffn_width = 3072,
                 .vocabulary = 50272,
                 .context = 2048,
                 .epsilon = 1e-5f,
                 .activation = ACTIVATION_RELU,
                 .positions = POSITIONS_TABLE,
                 GPT_STYLE},
    .keys = &opt_keys,
    .names = &opt_names,
    .gguf = {.name = "opt", .predictors = true},
    .read = opt_read,
    .build = opt_build,
};
