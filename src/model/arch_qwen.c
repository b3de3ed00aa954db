/* Qwen2 is Llama with biases on queries, keys and values. Qwen3 normalises query and key heads
 * instead. Both may give their upper layers a sliding window. */
#include "model/architecture.h"

#define QWEN_DEFAULTS                                                                              \
    .layers = 32, .width = 4096, .heads = 32, .kv_heads = 32, .ffn_width = 22016,                  \
    .vocabulary = 151936, .context = 32768, .epsilon = 1e-6f, .window = 4096

static const tensor_names qwen3_names = {
    .modules[ROLE_QUERY_NORM] = "self_attn.q_norm",
    .modules[ROLE_KEY_NORM] = "self_attn.k_norm",
};

static void qwen2_read(settings *reader, design *shape) {
    const value *first_layer = settings_config(reader, "max_window_layers");
    design_read_window(reader, settings_count(reader, first_layer, 28, 0, UINT32_MAX), shape);
    if (!reader->gguf_name &&
        !settings_flag(reader, settings_config(reader, "use_sliding_window"), false)) {
        shape->window = 0;
    }
}

static void qwen3_read(settings *reader, design *shape) {
    qwen2_read(reader, shape);
    shape->qkv_bias = settings_option(reader, "attention_bias", false);
    shape->output_bias = shape->qkv_bias;
}

const architecture qwen2_architecture = {
    .name = "qwen2",
    .defaults = {QWEN_DEFAULTS, .qkv_bias = true},
    .keys = &llama_keys,
    .names = &llama_names,
    .gguf = {.name = "qwen2"},
    .read = qwen2_read,
    .build = llama_build,
};

const architecture qwen3_architecture = {
    .name = "qwen3",
    .defaults = {QWEN_DEFAULTS, .head_size = 128, .head_norms = true},
    .keys = &llama_keys,
    .family_names = &llama_names,
    .names = &qwen3_names,
    .gguf = {.name = "qwen3"},
    .read = qwen3_read,
    .build = llama_build,
};
