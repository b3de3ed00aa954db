/* Granite 3 is Llama with four constant multipliers. GraniteMoE also has experts. */
#include "model/architecture.h"

#define MIN_FACTOR 1e-6
#define MAX_FACTOR 1e6

#define GRANITE_KEYS "embedding_multiplier residual_multiplier attention_multiplier logits_scaling"
#define GRANITE_DEFAULTS                                                                           \
    LLAMA_7B_SIZES, .ffn_width = 11008, .vocabulary = 32000, .context = 2048, .epsilon = 1e-6f

static const TensorNames granitemoe_names = {
    .base = &llama_names,
    .modules[ROLE_ROUTER] = "block_sparse_moe.router.layer block_sparse_moe.router",
    .modules[ROLE_EXPERT_GATE_UP] =
        "block_sparse_moe.input_linear =block_sparse_moe.experts.gate_up_proj",
    .modules[ROLE_EXPERT_DOWN] =
        "block_sparse_moe.output_linear =block_sparse_moe.experts.down_proj",
};

/* In GGUF, both an absent factor and a zero mean that the model behaves as Llama does. */
static float read_factor(SettingsReader *reader, const char *spelling, GgufKey key) {
    const bool gguf = reader->gguf_name != NULL;
    return (float)settings_real(reader, settings_either(reader, spelling, key), gguf ? 0 : 1,
                                gguf ? 0 : MIN_FACTOR, MAX_FACTOR);
}

static void granite_read(SettingsReader *reader, ModelConfig *config) {
    config->embedding_scale = read_factor(reader, "embedding_multiplier", KEY_EMBEDDING_SCALE);
    config->residual_scale = read_factor(reader, "residual_multiplier", KEY_RESIDUAL_SCALE);
    config->attention_scale = read_factor(reader, "attention_multiplier", KEY_ATTENTION_SCALE);
    config->logit_divisor = read_factor(reader, "logits_scaling", KEY_LOGIT_DIVISOR);
    config->attention_bias = settings_config_flag(reader, "attention_bias", false);
    config->ffn_bias = settings_config_flag(reader, "mlp_bias", false);
    /* llama.cpp turns Granite's RoPE off when this key is false, which Snug does not support. */
    settings_require_neutral(reader, settings_gguf(reader, KEY_ROPE_FINETUNED), 1);
}

static void granitemoe_read(SettingsReader *reader, ModelConfig *config) {
    granite_read(reader, config);
    config_require_experts(reader, config);
}

const Architecture granite_architecture = {
    .name = "granite",
    .defaults = {GRANITE_DEFAULTS},
    .keys = &llama_keys,
    .own_keys = GRANITE_KEYS,
    .names = &llama_names,
    .gguf = {.name = "granite", .adjacent_pairs = true, .rope_divisors = true, .factors = true},
    .read = granite_read,
    .build = llama_build,
};

const Architecture granitemoe_architecture = {
    .name = "granitemoe",
    .defaults = {GRANITE_DEFAULTS, .experts = {.count = 8, .used = 2, .renormalised = true}},
    .keys = &mixtral_keys,
    .own_keys = GRANITE_KEYS,
    .names = &granitemoe_names,
    .gguf = {.name = "granitemoe", .adjacent_pairs = true, .rope_divisors = true, .factors = true},
    .read = granitemoe_read,
    .build = llama_build,
};
