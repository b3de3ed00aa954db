/* Bamboo is Llama with a ReLU on both inputs of the gated FFN. */
#include "model/blocks/blocks.h"

static void bamboo_build(Builder *builder) {
    if (!builder->checkpoint->has_predictors) {
        settings_refuse(&builder->settings,
                        "Bamboo runs only from a PowerInfer file: get the model's "
                        "*.powerinfer.gguf");
    }
    llama_build(builder);
}

const Architecture bamboo_architecture = {
    .name = "bamboo",
    .defaults = {LLAMA_7B_SIZES, .ffn_width = 14336, .vocabulary = 32000, .context = 32768,
                 .epsilon = 1e-5f, .activation = ACTIVATION_RELU, .rectified_up = true},
    .keys = &llama_keys,
    .names = &llama_names,
    .gguf = {.name = "bamboo", .adjacent_pairs = true, .rope_divisors = true, .predictors = true},
    .build = bamboo_build,
};
