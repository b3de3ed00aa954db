/* Gemma 2 has norms before and after each block, scaled embeddings, soft caps and a sliding window
 * on every other layer. Gemma 3 has QK norms instead of caps, and a second RoPE for its windows. */
#include "model/blocks/blocks.h"

#include <math.h>

#define MAX_CAP 1e6
#define USUAL_QUERY_SCALAR 256
#define GEMMA2_WINDOW 4096
#define GEMMA2_27B_LAYERS 46
#define GEMMA3_27B_LAYERS 62

static const ConfigKeys gemma_keys = {LLAMA_KEYS, .activation = "hidden_activation"};

const TensorNames gemma_names = {
    .modules[ROLE_AFTER_ATTENTION_NORM] = "post_attention_layernorm",
    .modules[ROLE_FFN_NORM] = "pre_feedforward_layernorm",
    .modules[ROLE_AFTER_FFN_NORM] = "post_feedforward_layernorm",
    /* Only Gemma 4 has these: */
    .modules[ROLE_LAYER_SCALE] = "=layer_scalar",
    .modules[ROLE_LAYER_INPUT_TABLE] = "embed_tokens_per_layer",
    .modules[ROLE_LAYER_INPUT_PROJECTION] = "per_layer_model_projection",
    .modules[ROLE_LAYER_INPUT_NORM] = "per_layer_projection_norm",
    .modules[ROLE_LAYER_INPUT_GATE] = "per_layer_input_gate",
    .modules[ROLE_LAYER_INPUT_OUTPUT] = "per_layer_projection",
    .modules[ROLE_AFTER_LAYER_INPUT_NORM] = "post_per_layer_input_norm",
    .modules[ROLE_ROUTER] = "router.proj",
    .modules[ROLE_ROUTER_SCALE] = "=router.scale",
    .modules[ROLE_EXPERT_SCALES] = "=router.per_expert_scale",
    .modules[ROLE_EXPERT_GATE_UP] = "=experts.gate_up_proj",
    .modules[ROLE_EXPERT_GATE] = "experts.*.gate_proj",
    .modules[ROLE_EXPERT_UP] = "experts.*.up_proj",
    .modules[ROLE_EXPERT_DOWN] = "=experts.down_proj experts.*.down_proj",
    .modules[ROLE_EXPERTS_NORM] = "pre_feedforward_layernorm_2",
    .modules[ROLE_AFTER_EXPERTS_NORM] = "post_feedforward_layernorm_2",
    .modules[ROLE_AFTER_DENSE_NORM] = "post_feedforward_layernorm_1",
};

static void read_cap(SettingsReader *reader, const char *spelling, GgufKey key, float *cap) {
    const double usual = settings_is_null(reader, spelling) ? 0 : *cap;
    *cap = (float)settings_real(reader, settings_either(reader, spelling, key), usual, 0, MAX_CAP);
}

void gemma_read(SettingsReader *reader, ModelConfig *config) {
    config_read_window(reader, 0, config);
    read_cap(reader, "final_logit_softcapping", KEY_LOGIT_CAP, &config->logit_cap);
    config->embedding_scale = sqrtf((float)config->width);
    config->attention_bias = settings_option(reader, "attention_bias", false);
}

/* GGUF has no key for query_pre_attn_scalar. llama.cpp assumes the head size, except in the 27B
 * model, which it recognises by the number of layers. */
static void read_query_scalar(SettingsReader *reader, uint32_t layers_of_27b, ModelConfig *config) {
    const bool by_width = config->layers == layers_of_27b || config->head_size == 0;
    const uint32_t implied = by_width ? config->width / config->heads : config->head_size;
    const double scalar =
        settings_real(reader, settings_config(reader, "query_pre_attn_scalar"),
                      reader->gguf_name ? implied : USUAL_QUERY_SCALAR, 1, MAX_WIDTH);
    if (scalar != implied) {
        reader->beyond_gguf = "query_pre_attn_scalar";
    }
    config->attention_scale = (float)(1 / sqrt(fmax(scalar, 1)));
}

static void gemma2_read(SettingsReader *reader, ModelConfig *config) {
    gemma_read(reader, config);
    read_query_scalar(reader, GEMMA2_27B_LAYERS, config);
    read_cap(reader, "attn_logit_softcapping", KEY_ATTENTION_CAP, &config->attention_cap);
    /* If a GGUF file omits the window, llama.cpp assumes the published models' window. */
    if (reader->gguf_name && !settings_gguf(reader, KEY_WINDOW)) {
        config->window = GEMMA2_WINDOW;
    }
    if (config->attention_cap == 0 || config->logit_cap == 0) {
        reader->beyond_gguf = "lack of soft caps";
    }
}

static void gemma3_read(SettingsReader *reader, ModelConfig *config) {
    const Value *period = settings_config(reader, "sliding_window_pattern");
    config->window_period = settings_count(reader, period, config->window_period, 1, MAX_LAYERS);
    gemma_read(reader, config);
    read_query_scalar(reader, GEMMA3_27B_LAYERS, config);
}

static void gemma_build(Builder *builder) {
    ValueId x = block_tokens(builder, builder->config.width);
    while (builder_next_layer(builder)) {
        ValueId update = block_mixer(builder, block_norm(builder, x, ROLE_ATTENTION_NORM));
        x = block_add_normed(builder, x, update, ROLE_AFTER_ATTENTION_NORM);
        update = block_ffn(builder, block_norm(builder, x, ROLE_FFN_NORM), x);
        x = block_add_normed(builder, x, update, ROLE_AFTER_FFN_NORM);
    }
    block_head(builder, block_norm(builder, x, ROLE_FINAL_NORM));
}

const Architecture gemma2_architecture = {
    .name = "gemma2",
    .defaults = {GEMMA_DEFAULTS, .layers = 26, .vocabulary = 256000, .context = 8192,
                 .offset_norms = true, .window = GEMMA2_WINDOW, .window_period = 2,
                 .attention_cap = 50, .logit_cap = 30},
    .keys = &gemma_keys,
    .own_keys = OWN_GEMMA_KEYS " attn_logit_softcapping",
    .family_names = &llama_names,
    .names = &gemma_names,
    .gguf = {.name = "gemma2", .windows = true},
    .read = gemma2_read,
    .build = gemma_build,
};

const Architecture gemma3_architecture = {
    .name = "gemma3",
    .aliases = "gemma3_text",
    .multimodal = true,
    .defaults = {GEMMA_DEFAULTS, GEMMA_TWO_ROPES(NULL), .layers = 26, .vocabulary = 262208,
                 .context = 131072, .offset_norms = true, .head_norms = true, .window = 4096,
                 .window_period = 6},
    .keys = &gemma_keys,
    .own_keys = OWN_GEMMA_KEYS,
    .family_names = &llama_names,
    .names = &gemma_names,
    .gguf = {.name = "gemma3", .windows = true},
    .read = gemma3_read,
    .build = gemma_build,
};
