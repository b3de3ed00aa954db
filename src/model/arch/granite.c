/* Granite 3: Llama with four fixed factors. GraniteMoE has experts. */
#include "model/architecture.h"
#include "model/config/unsupported.h"

#define LEAST_FACTOR 1e-6
#define MOST_FACTOR 1e6

#define GRANITE_KEYS "embedding_multiplier residual_multiplier attention_multiplier logits_scaling"
#define GRANITE_DEFAULTS                                                                           \
    .layers = 32, .width = 4096, .heads = 32, .ffn_width = 11008, .vocabulary = 32000,             \
    .context = 2048, .epsilon = 1e-6f

static const tensor_names granitemoe_names = {
    .modules[ROLE_ROUTER] = "block_sparse_moe.router.layer block_sparse_moe.router",
    .modules[ROLE_EXPERT_GATE_UP] =
        "block_sparse_moe.input_linear =block_sparse_moe.experts.gate_up_proj",
    .modules[ROLE_EXPERT_DOWN] =
        "block_sparse_moe.output_linear =block_sparse_moe.experts.down_proj",
};

/* In GGUF, an absent factor and a zero both mean Llama's. */
static float read_factor(settings *reader, const char *spelling, gguf_key key) {
    const bool gguf = reader->gguf_name != NULL;
    return (float)settings_real(reader, settings_either(reader, spelling, key), gguf ? 0 : 1,
                                gguf ? 0 : LEAST_FACTOR, MOST_FACTOR);
}

static void granite_read(settings *reader, design *shape) {
    shape->embedding_scale = read_factor(reader, "embedding_multiplier", KEY_EMBEDDING_SCALE);
    shape->residual_scale = read_factor(reader, "residual_multiplier", KEY_RESIDUAL_SCALE);
    shape->attention_scale = read_factor(reader, "attention_multiplier", KEY_ATTENTION_SCALE);
    shape->logit_divisor = read_factor(reader, "logits_scaling", KEY_LOGIT_DIVISOR);
    shape->qkv_bias = settings_flag(reader, settings_config(reader, "attention_bias"), false);
    shape->output_bias = shape->qkv_bias;
    shape->ffn_bias = settings_flag(reader, settings_config(reader, "mlp_bias"), false);
    /* For Granite, llama.cpp takes this key as the switch for RoPE. */
    unsupported_unless(reader, settings_gguf(reader, KEY_ROPE_FINETUNED), 1);
}

static void granitemoe_read(settings *reader, design *shape) {
    granite_read(reader, shape);
    design_require_experts(reader, shape);
}

const architecture granite_architecture = {
    .name = "granite",
    .defaults = {GRANITE_DEFAULTS},
    .keys = &llama_keys,
    .own_keys = GRANITE_KEYS,
    .names = &llama_names,
    .gguf = {.name = "granite", .adjacent_pairs = true, .rope_divisors = true, .factors = true},
    .read = granite_read,
    .build = llama_build,
};

const architecture granitemoe_architecture = {
    .name = "granitemoe",
    .defaults = {GRANITE_DEFAULTS, .experts = {.count = 8, .used = 2, .renormalised = true}},
    .keys = &mixtral_keys,
    .own_keys = GRANITE_KEYS " " OWN_EXPERT_KEYS,
    .family_names = &llama_names,
    .names = &granitemoe_names,
    .gguf = {.name = "granitemoe", .adjacent_pairs = true, .rope_divisors = true, .factors = true},
    .read = granitemoe_read,
    .build = llama_build,
};
