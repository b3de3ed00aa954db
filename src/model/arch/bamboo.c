/* Bamboo is Llama with a ReLU on both inputs of the gated FFN. */
#include "model/architecture.h"

static void bamboo_read(SettingsReader *reader, ModelConfig *config) {
    if (!config->has_predictors) {
        settings_refuse(
            reader, "Bamboo runs only from a PowerInfer file: get the model's *.powerinfer.gguf");
    }
}

const Architecture bamboo_architecture = {
    .name = "bamboo",
    .defaults = {LLAMA_7B_SIZES, .ffn_width = 14336, .vocabulary = 32000, .context = 32768,
                 .epsilon = 1e-5f, .activation = ACTIVATION_RELU, .rectified_up = true},
    .keys = &llama_keys,
    .names = &llama_names,
    .gguf = {.name = "bamboo", .adjacent_pairs = true, .rope_divisors = true, .predictors = true},
    .read = bamboo_read,
    .build = llama_build,
};
