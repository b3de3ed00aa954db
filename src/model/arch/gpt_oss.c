/* gpt-oss has biases everywhere, attention sinks, a sliding window on every other layer, YaRN, and
 * experts with a clamped activation. */
#include "model/architecture.h"

#define SWIGLU_LIMIT 7
#define SWIGLU_ALPHA 1.702

static const Value usual_yarn[] = {
    SETTING_TEXT("rope_type", "yarn"),
    SETTING_REAL("factor", 32),
    SETTING_REAL("original_max_position_embeddings", 4096),
    {.key = "truncate", .kind = VALUE_BOOL, .boolean = false},
};
static const Value usual_rope = SETTING_OBJECT("rope_parameters", usual_yarn);

static const ConfigKeys gpt_oss_keys = {LLAMA_KEYS, EXPERT_KEYS};

static const TensorNames gpt_oss_names = {
    .base = &llama_names,
    .modules[ROLE_SINKS] = "=self_attn.sinks",
    .modules[ROLE_ROUTER] = "mlp.router",
    .modules[ROLE_EXPERT_DOWN] = "=mlp.experts.down_proj",
};

static const TensorNames gpt_oss_gguf_names = {.base = &gguf_names,
                                               .modules[ROLE_FFN_NORM] = "post_attention_norm"};

static void gpt_oss_read(SettingsReader *reader, ModelConfig *config) {
    config_require_experts(reader, config);
    config_read_window(reader, config);
    settings_essential(reader, NULL, KEY_WINDOW);
    config->attention_bias = settings_option(reader, "attention_bias", true);
    settings_require_neutral(reader, settings_config(reader, "swiglu_limit"), SWIGLU_LIMIT);
    settings_require_neutral(reader, settings_config(reader, "swiglu_alpha"), SWIGLU_ALPHA);
}

const Architecture gpt_oss_architecture = {
    .name = "gpt_oss",
    .aliases = "gptoss",
    .defaults = {.layers = 36,
                 .width = 2880,
                 .heads = 64,
                 .kv_heads = 8,
                 .head_size = 64,
                 .ffn_width = 2880,
                 .vocabulary = 201088,
                 .context = 131072,
                 .epsilon = 1e-5f,
                 .activation = ACTIVATION_CLAMPED_SWIGLU,
                 .sinks = true,
                 .window = 128,
                 .window_period = 2,
                 .rope = {.base = 150000, .usual = &usual_rope},
                 .experts = {.count = 128, .used = 4, .renormalised = true, .biased = true}},
    .keys = &gpt_oss_keys,
    .names = &gpt_oss_names,
    .interleaved_experts = true,
    .gguf = {.name = "gpt-oss", .windows = true, .names = &gpt_oss_gguf_names},
    .read = gpt_oss_read,
    .build = llama_build,
};
