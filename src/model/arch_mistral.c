/* Mistral: Llama with a sliding window. GGUF files call it llama. */
#include "model/architecture.h"

static void mistral_read(settings *reader, design *shape) {
    design_read_window(reader, 0, shape);
}

const architecture mistral_architecture = {
    .name = "mistral",
    .aliases = "ministral",
    .defaults = {.layers = 32,
                 .width = 4096,
                 .heads = 32,
                 .kv_heads = 8,
                 .ffn_width = 14336,
                 .vocabulary = 32000,
                 .context = 131072,
                 .epsilon = 1e-6f,
                 .window = 4096},
    .keys = &llama_keys,
    .names = &llama_names,
    .gguf = {.name = "llama", .adjacent_pairs = true, .rope_divisors = true},
    .read = mistral_read,
    .build = llama_build,
};
