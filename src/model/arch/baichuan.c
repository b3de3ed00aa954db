/* Baichuan 1 and 2 are Llama with a fused QKV. The 7B models use RoPE and the 13B models ALiBi, and
 * version 2 normalises its output matrix. config.json declares neither fact. */
#include "model/architecture.h"

#define WIDTH_7B 4096
#define WIDTH_13B 5120
#define LAYERS_7B 32
#define LAYERS_13B 40
#define VOCABULARY_VERSION_2 125696

static const TensorNames baichuan_names = {.base = &llama_names,
                                           .modules[ROLE_QKV] = "self_attn.W_pack"};

/* vLLM assumes ALiBi for any width but the 7B model's, and llama.cpp for the 13B model's depth. If
 * the two rules disagree at a width other than 13B's, a GGUF file follows llama.cpp, and a
 * config.json means ALiBi if it lacks max_position_embeddings, which only the 7B code has. */
static bool uses_alibi(SettingsReader *reader, const ModelConfig *config) {
    const Value *stated = settings_gguf(reader, KEY_ALIBI_BIAS);
    if (stated) {
        return settings_real(reader, stated, 0, 0, ALIBI_USUAL_BIAS) > 0;
    }
    const bool by_width = config->width != WIDTH_7B, by_depth = config->layers == LAYERS_13B;
    if (by_width == by_depth || config->width == WIDTH_13B) {
        return by_width;
    }
    return reader->gguf_name ? by_depth : !settings_config(reader, "max_position_embeddings");
}

static void baichuan_read(SettingsReader *reader, ModelConfig *config) {
    config->positions = uses_alibi(reader, config) ? POSITIONS_ALIBI : POSITIONS_ROTARY;
    /* Version 2 has the larger vocabulary, to which fine-tunes may add tokens. Some converters have
     * normalised the output matrix already, but normalising twice does no harm. */
    config->unit_head_rows = config->vocabulary >= VOCABULARY_VERSION_2;
    if (config->layers != (config->positions == POSITIONS_ALIBI ? LAYERS_13B : LAYERS_7B)) {
        config->llama_cpp_caveat =
            "llama.cpp runs Baichuan only with 32 layers and RoPE, or 40 layers and ALiBi";
    }
}

const Architecture baichuan_architecture = {
    .name = "baichuan",
    .defaults = {.layers = LAYERS_7B,
                 .width = WIDTH_7B,
                 .heads = 32,
                 .ffn_width = 11008,
                 .vocabulary = 64000,
                 .context = 4096,
                 .epsilon = 1e-6f},
    .keys = &llama_keys,
    .names = &baichuan_names,
    .gguf = {.name = "baichuan", .adjacent_pairs = true},
    .read = baichuan_read,
    .build = llama_build,
};
