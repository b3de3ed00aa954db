/* Mistral is Llama with a sliding window, and Mixtral adds experts. GGUF calls both llama. */
#include "model/architecture.h"

#define MISTRAL_DEFAULTS                                                                           \
    LLAMA_7B_SIZES, .kv_heads = 8, .ffn_width = 14336, .vocabulary = 32000, .context = 131072

static const TensorNames mixtral_names = {
    .base = &llama_names,
    .modules[ROLE_ROUTER] = "block_sparse_moe.gate mlp.gate",
    .modules[ROLE_EXPERT_GATE] = "block_sparse_moe.experts.*.w1 mlp.experts.*.gate_proj",
    .modules[ROLE_EXPERT_UP] = "block_sparse_moe.experts.*.w3 mlp.experts.*.up_proj",
    .modules[ROLE_EXPERT_DOWN] =
        "block_sparse_moe.experts.*.w2 mlp.experts.*.down_proj =mlp.experts.down_proj",
};

const Architecture mistral_architecture = {
    .name = "mistral",
    .aliases = "ministral",
    .defaults = {MISTRAL_DEFAULTS, .epsilon = 1e-6f, .window = 4096},
    .keys = &llama_keys,
    .names = &llama_names,
    .gguf = {.name = "llama", .adjacent_pairs = true, .rope_divisors = true},
    .read = config_read_window,
    .build = llama_build,
};

const Architecture mixtral_architecture = {
    .name = "mixtral",
    .defaults = {MISTRAL_DEFAULTS, .epsilon = 1e-5f, .rope = {.base = 1e6},
                 .experts = {.count = 8, .used = 2, .renormalised = true}},
    .keys = &mixtral_keys,
    .names = &mixtral_names,
    .gguf = {.name = "llama", .adjacent_pairs = true, .rope_divisors = true},
    .read = config_read_window,
    .build = llama_build,
};
