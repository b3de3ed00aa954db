/* Phi-3 and Phi-4 are Llama with fused projections, a sliding window, and often LongRoPE. */
#include "model/architecture.h"

static const TensorNames phi3_names = {
    .base = &llama_names,
    .modules[ROLE_QKV] = "self_attn.qkv_proj",
    .modules[ROLE_GATE_UP] = "mlp.gate_up_proj",
};

const Architecture phi3_architecture = {
    .name = "phi3",
    .defaults = {.layers = 32,
                 .width = 3072,
                 .heads = 32,
                 .ffn_width = 8192,
                 .vocabulary = 32064,
                 .context = 4096,
                 .epsilon = 1e-5f,
                 .rope = {.may_be_partial = true, .original_context = 4096}},
    .keys = &llama_keys,
    .names = &phi3_names,
    .gguf = {.name = "phi3", .fused_qkv = true, .rope_divisors = true},
    .read = config_read_window,
    .build = llama_build,
};
