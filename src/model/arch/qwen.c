/* Qwen2 is Llama with biases on queries, keys and values. Qwen3 normalises query and key heads
 * instead. Both may give their upper layers a sliding window. Qwen3-MoE has experts. */
#include "model/architecture.h"

#include <string.h>

#define QWEN_DEFAULTS                                                                              \
    LLAMA_7B_SIZES, .kv_heads = 32, .ffn_width = 22016, .vocabulary = 151936, .context = 32768,    \
                    .epsilon = 1e-6f, .window = 4096

const ConfigKeys qwen_moe_keys = {LLAMA_KEYS, EXPERT_KEYS, .activation = "hidden_act",
                                  .expert_width = "moe_intermediate_size"};

/* Unless config.json lists the layers' types, the layers before `first_layer` have no window. */
static void read_window(SettingsReader *reader, uint32_t first_layer, ModelConfig *config) {
    config_read_window(reader, config);
    if (!reader->gguf_name && config->window_layer && !settings_config(reader, "layer_types")) {
        memset(config->window_layer, false, size_min(first_layer, config->layers) * sizeof(bool));
    }
    if (!reader->gguf_name &&
        !settings_flag(reader, settings_config(reader, "use_sliding_window"), false)) {
        config->window = 0;
    }
}

static void qwen2_read(SettingsReader *reader, ModelConfig *config) {
    const Value *first_layer = settings_config(reader, "max_window_layers");
    read_window(reader, settings_count(reader, first_layer, 28, 0, UINT32_MAX), config);
}

static void qwen3_read(SettingsReader *reader, ModelConfig *config) {
    qwen2_read(reader, config);
    config->attention_bias = settings_option(reader, "attention_bias", false);
}

static void read_dense_layers(SettingsReader *reader, ModelConfig *config) {
    const uint32_t period =
        settings_count(reader, settings_config(reader, "decoder_sparse_step"), 1, 1, MAX_LAYERS);
    const Value *list = settings_config(reader, "mlp_only_layers");
    const uint32_t listed = value_array_length(list);
    const Value *items = settings_list(reader, list, listed);
    bool *dense = config_read_layer_types(reader, NULL, NULL, period, config);
    for (uint32_t i = 0; dense && items && i < listed; i++) {
        const uint32_t layer = settings_count(reader, &items[i], 0, 0, UINT32_MAX);
        if (layer < config->layers) {
            dense[layer] = true;
        }
    }
    config->experts.dense_layer = dense;
    if (period > 1 || listed > 0) {
        reader->beyond_gguf = period > 1 ? "decoder_sparse_step" : "mlp_only_layers";
    }
}

static void qwen3_moe_read(SettingsReader *reader, ModelConfig *config) {
    read_window(reader, 0, config);
    config->attention_bias = settings_option(reader, "attention_bias", false);
    read_dense_layers(reader, config);
    settings_require_neutral(reader, settings_config(reader, "use_qk_norm"), 1);
    const Value *renormalised = settings_either(reader, "norm_topk_prob", KEY_OLLAMA_RENORMALISED);
    config->experts.renormalised = settings_flag(reader, renormalised, reader->gguf_name != NULL);
    if (!config->experts.renormalised) {
        reader->beyond_gguf = "norm_topk_prob";
    }
}

const Architecture qwen2_architecture = {
    .name = "qwen2",
    .defaults = {QWEN_DEFAULTS, .attention_bias = true, .unbiased_output = true},
    .keys = &llama_keys,
    .names = &llama_names,
    .gguf = {.name = "qwen2"},
    .read = qwen2_read,
    .build = llama_build,
};

const Architecture qwen3_architecture = {
    .name = "qwen3",
    .defaults = {QWEN_DEFAULTS, .head_size = 128, .head_norms = true},
    .keys = &llama_keys,
    .names = &llama_names,
    .gguf = {.name = "qwen3"},
    .read = qwen3_read,
    .build = llama_build,
};

const Architecture qwen3_moe_architecture = {
    .name = "qwen3_moe",
    .aliases = "qwen3moe",
    .defaults = {.layers = 24,
                 .width = 2048,
                 .heads = 32,
                 .kv_heads = 4,
                 .ffn_width = 6144,
                 .vocabulary = 151936,
                 .context = 32768,
                 .epsilon = 1e-6f,
                 .window = 4096,
                 .head_norms = true,
                 .experts = {.count = 128, .used = 8, .width = 768}},
    .keys = &qwen_moe_keys,
    .own_keys = OWN_EXPERT_KEYS " use_qk_norm",
    .names = &llama_names,
    .gguf = {.name = "qwen3moe"},
    .read = qwen3_moe_read,
    .build = llama_build,
};
