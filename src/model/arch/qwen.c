/* Qwen2 is Llama with biases on queries, keys and values. Qwen3 normalises query and key heads
 * instead. Both may give their upper layers a sliding window. Qwen3-MoE has experts. */
#include "model/blocks/blocks.h"

#include <inttypes.h>
#include <string.h>

#define QWEN_DEFAULTS                                                                              \
    LLAMA_7B_SIZES, .kv_heads = 32, .ffn_width = 22016, .vocabulary = 151936, .context = 32768,    \
                    .epsilon = 1e-6f, .window = 4096

static const ConfigKeys qwen_moe_keys = {LLAMA_KEYS, EXPERT_KEYS, .activation = "hidden_act",
                                         .expert_width = "moe_intermediate_size"};

/* Unless config.json lists the layers' types, the layers before `first_layer` have no window. */
static void read_window(SettingsReader *reader, uint32_t first_layer, ModelConfig *config) {
    config_read_window(reader, config);
    if (!reader->gguf_name && config->window_layer && !settings_config(reader, "layer_types")) {
        memset(config->window_layer, false, size_min(first_layer, config->layers) * sizeof(bool));
    }
    if (!reader->gguf_name && !settings_config_flag(reader, "use_sliding_window", false)) {
        config->window = 0;
    }
}

static void qwen2_read(SettingsReader *reader, ModelConfig *config) {
    const Value *first_layer = settings_config(reader, "max_window_layers");
    read_window(reader, settings_count(reader, first_layer, 28, 0, UINT32_MAX), config);
}

static void qwen3_read(SettingsReader *reader, ModelConfig *config) {
    qwen2_read(reader, config);
    config->attention_bias = settings_option(reader, "attention_bias", false);
}

static void read_dense_layers(SettingsReader *reader, ModelConfig *config) {
    const uint32_t period =
        settings_count(reader, settings_config(reader, "decoder_sparse_step"), 1, 1, MAX_LAYERS);
    const Value *list = settings_config(reader, "mlp_only_layers");
    const uint32_t listed = value_array_length(list);
    const Value *items = settings_list(reader, list, listed);
    bool *dense = config_read_layer_types(reader, NULL, NULL, period, config);
    for (uint32_t i = 0; dense && items && i < listed; i++) {
        const uint32_t layer = settings_count(reader, &items[i], 0, 0, UINT32_MAX);
        if (layer < config->layers) {
            dense[layer] = true;
        }
    }
    config->experts.dense_layer = dense;
    if (period > 1 || listed > 0) {
        reader->beyond_gguf = period > 1 ? "decoder_sparse_step" : "mlp_only_layers";
    }
}

static void qwen3_moe_read(SettingsReader *reader, ModelConfig *config) {
    read_window(reader, 0, config);
    config->attention_bias = settings_option(reader, "attention_bias", false);
    read_dense_layers(reader, config);
    settings_require_neutral(reader, settings_config(reader, "use_qk_norm"), 1);
    const Value *renormalised = settings_either(reader, "norm_topk_prob", KEY_OLLAMA_RENORMALISED);
    config->experts.renormalised = settings_flag(reader, renormalised, reader->gguf_name != NULL);
    if (!config->experts.renormalised) {
        reader->beyond_gguf = "norm_topk_prob";
    }
}

const Architecture qwen2_architecture = {
    .name = "qwen2",
    .defaults = {QWEN_DEFAULTS, .attention_bias = true, .unbiased_output = true},
    .keys = &llama_keys,
    .names = &llama_names,
    .gguf = {.name = "qwen2"},
    .read = qwen2_read,
    .build = llama_build,
};

const Architecture qwen3_architecture = {
    .name = "qwen3",
    .defaults = {QWEN_DEFAULTS, .head_size = 128, .head_norms = true},
    .keys = &llama_keys,
    .names = &llama_names,
    .gguf = {.name = "qwen3"},
    .read = qwen3_read,
    .build = llama_build,
};

const Architecture qwen3_moe_architecture = {
    .name = "qwen3_moe",
    .aliases = "qwen3moe",
    .defaults = {.layers = 24,
                 .width = 2048,
                 .heads = 32,
                 .kv_heads = 4,
                 .ffn_width = 6144,
                 .vocabulary = 151936,
                 .context = 32768,
                 .epsilon = 1e-6f,
                 .window = 4096,
                 .head_norms = true,
                 .experts = {.count = 128, .used = 8, .width = 768}},
    .keys = &qwen_moe_keys,
    .own_keys = "use_qk_norm",
    .names = &llama_names,
    .gguf = {.name = "qwen3moe"},
    .read = qwen3_moe_read,
    .build = llama_build,
};

/* Qwen3.5 has three gated delta net layers for each attention layer, whose output is gated too. The
 * variant with experts also has a shared expert. */
#define ATTENTION_PERIOD 4

#define QWEN3_5_DEFAULTS                                                                           \
    .heads = 16, .head_size = 256, .vocabulary = 248320, .context = 32768, .epsilon = 1e-6f,       \
    .head_norms = true, .offset_norms = true, .gated_attention = true,                             \
    .rope = {.may_be_partial = true, .share = 0.25, .sectioned = true, .sections = {11, 11, 10}},  \
    .delta = {.key_heads = 16, .value_heads = 32, .key_size = 128, .value_size = 128, .taps = 4}

static const TensorNames qwen3_5_names = {
    .base = &llama_names,
    .modules[ROLE_DELTA_QKV] = "linear_attn.in_proj_qkv",
    .modules[ROLE_DELTA_GATE] = "linear_attn.in_proj_z",
    .modules[ROLE_DELTA_DECAY] = "linear_attn.in_proj_a",
    .modules[ROLE_DELTA_RATE] = "linear_attn.in_proj_b",
    .modules[ROLE_DELTA_KERNEL] = "linear_attn.conv1d",
    .modules[ROLE_DELTA_DECAY_RATE] = "=linear_attn.A_log",
    .modules[ROLE_DELTA_DECAY_BIAS] = "=linear_attn.dt_bias",
    .modules[ROLE_DELTA_NORM] = "linear_attn.norm",
    .modules[ROLE_DELTA_OUTPUT] = "linear_attn.out_proj",
    .modules[ROLE_SHARED_ROUTER] = "mlp.shared_expert_gate",
    .modules[ROLE_SHARED_GATE] = "mlp.shared_expert.gate_proj",
    .modules[ROLE_SHARED_UP] = "mlp.shared_expert.up_proj",
    .modules[ROLE_SHARED_DOWN] = "mlp.shared_expert.down_proj",
    .modules[ROLE_MTP_EMBEDDING_NORM] = "/pre_fc_norm_embedding",
    .modules[ROLE_MTP_HIDDEN_NORM] = "/pre_fc_norm_hidden",
    .modules[ROLE_MTP_INPUT] = "/fc",
    .modules[ROLE_MTP_FINAL_NORM] = "/norm",
};

static const TensorNames qwen3_5_gguf_names = {.base = &gguf_names,
                                               .modules[ROLE_FFN_NORM] = "post_attention_norm"};

static void read_delta_sizes(SettingsReader *reader, DeltaNetConfig *delta) {
    config_read_size(reader, "linear_conv_kernel_dim", KEY_DELTA_TAPS, MAX_TAPS, &delta->taps);
    config_read_size(reader, "linear_key_head_dim", KEY_DELTA_KEY_SIZE, MAX_DELTA_SIZE,
                     &delta->key_size);
    config_read_size(reader, "linear_num_key_heads", KEY_DELTA_KEY_HEADS, MAX_HEADS,
                     &delta->key_heads);
    config_read_size(reader, "linear_num_value_heads", KEY_DELTA_VALUE_HEADS, MAX_HEADS,
                     &delta->value_heads);
    const uint32_t heads = reader->gguf_name ? delta->value_heads : 1;
    uint32_t columns = heads * delta->value_size;
    config_read_size(reader, "linear_value_head_dim", KEY_DELTA_VALUE_WIDTH, heads * MAX_DELTA_SIZE,
                     &columns);
    delta->value_size = columns / heads;
    if (columns % heads != 0 || delta->value_heads % delta->key_heads != 0) {
        settings_refuse(reader,
                        "the delta net's %" PRIu32
                        " value heads cannot share its columns and its %" PRIu32
                        " key heads evenly: the model's settings are damaged",
                        delta->value_heads, delta->key_heads);
    }
}

static void qwen3_5_read(SettingsReader *reader, ModelConfig *config) {
    read_delta_sizes(reader, &config->delta);
    const Value *interval =
        settings_either(reader, "full_attention_interval", KEY_ATTENTION_PERIOD);
    const uint32_t period = settings_count(reader, interval, ATTENTION_PERIOD, 1, UINT32_MAX);
    const Value *types = settings_either(reader, "layer_types", KEY_RECURRENT_LAYERS);
    config->delta.recurrent_layer =
        config_read_layer_types(reader, types, "linear_attention", period, config);
    config->attention_bias = settings_option(reader, "attention_bias", false);
    settings_require_neutral(reader, settings_config(reader, "attn_output_gate"), 1);
    settings_require_neutral(reader, settings_config(reader, "mlp_only_layers"), 0);
    const Value *function = settings_config(reader, "hidden_act");
    if (function && config->activation != ACTIVATION_SILU) {
        settings_reject(reader, function, "but the delta net's convolution has only silu");
    }
    const Value *gate = settings_config(reader, "output_gate_type");
    if (!word_listed("silu swish", settings_text(reader, gate, "silu"))) {
        settings_reject(reader, gate, "but the delta net's gate has only silu");
    }
}

static void qwen3_5_moe_read(SettingsReader *reader, ModelConfig *config) {
    qwen3_5_read(reader, config);
    config_require_experts(reader, config);
    config_read_size(reader, "shared_expert_intermediate_size", KEY_SHARED_EXPERT_WIDTH, MAX_WIDTH,
                     &config->experts.shared_width);
}

/* MLX stores a convolution as [channels, taps, 1], and transformers as [channels, 1, taps]. */
static bool was_saved_by_mlx(const Checkpoint *checkpoint) {
    for (uint32_t i = 0; i < checkpoint->tensor_count; i++) {
        const Tensor *tensor = &checkpoint->tensors[i];
        if (ends_caseless(tensor->name, ".linear_attn.conv1d.weight")) {
            return tensor->rank == 3 && tensor->shape[1] > 1 && tensor->shape[2] == 1;
        }
    }
    return false;
}

static void qwen3_5_build(Builder *builder) {
    /* transformers stores each norm's weight w as w − 1, but MLX's converter stores w itself. */
    builder->config.offset_norms = !was_saved_by_mlx(builder->checkpoint);
    llama_build(builder);
}

/* ---- The head for multi-token prediction (MTP) ----
 *
 * It is one more layer of full attention. From a token's embedding and the hidden state of the
 * token before, it guesses the token's own hidden state, which the model's output matrix reads. */

static const char *mtp_prefix(const Checkpoint *checkpoint) {
    return checkpoint_has_prefix(checkpoint, "model.mtp.") ? "model.mtp." : "mtp.";
}

static bool holds_mtp(const Checkpoint *checkpoint) {
    if (checkpoint->format != FORMAT_GGUF) {
        return checkpoint_has_prefix(checkpoint, mtp_prefix(checkpoint));
    }
    const Value *family = value_get(checkpoint->settings, "general.architecture");
    const bool is_qwen = value_is_string(family, "qwen35") || value_is_string(family, "qwen35moe");
    for (uint32_t i = 0; is_qwen && i < checkpoint->tensor_count; i++) {
        if (strstr(checkpoint->tensors[i].name, ".nextn.")) {
            return true;
        }
    }
    return false;
}

/* llama.cpp's converter gives a head in a file of its own the model's embeddings, but no layer. */
static bool holds_only_mtp(const Checkpoint *checkpoint) {
    return checkpoint->format == FORMAT_GGUF && holds_mtp(checkpoint) &&
           !checkpoint_has_prefix(checkpoint, "blk.0.");
}

/* Makes the head's layer the current one. It follows the model's last, and has its sizes. */
static void enter_mtp_layer(Builder *builder, const Checkpoint *source) {
    ModelConfig *config = &builder->config;
    LayerConfig *layers = settings_alloc(&builder->settings, (config->layers + 1) * sizeof *layers);
    if (!layers) {
        return;
    }
    memcpy(layers, config->layer, config->layers * sizeof *layers);
    LayerConfig *own = &layers[config->layers];
    *own = layers[0];
    own->mixer = MIXER_ATTENTION;
    own->shares_kv = true;
    own->kv_layer = builder->layer = config->layers;
    own->skips_first = true; /* the first token has no hidden state before it */
    config->layer = layers;
    if (source != builder->checkpoint) {
        ledger_free(builder->used);
        builder->used = NULL;
        builder->checkpoint = source;
    }
    if (builder_reads_gguf(builder)) {
        builder->names = binding_gguf_names(builder->architecture);
    } else {
        builder->names.prefix = mtp_prefix(source);
        builder->first_named_layer = config->layers;
    }
}

static void mtp_build(Builder *builder, const Checkpoint *source) {
    const uint32_t width = builder->config.width;
    enter_mtp_layer(builder, source);
    if (!builder_ok(builder)) {
        return;
    }
    const ValueId before = block_norm(builder, block_recall(builder, true), ROLE_MTP_HIDDEN_NORM);
    ValueId x =
        block_lookup(builder, GRAPH_INPUT_TOKENS, (EmbedOp){builder->token_table, 0}, width);
    x = block_concat(builder, block_norm(builder, x, ROLE_MTP_EMBEDDING_NORM), before);
    x = block_linear(builder, x, ROLE_MTP_INPUT, width, false);
    const ValueId normed = block_norm(builder, x, ROLE_ATTENTION_NORM);
    block_store_kv(builder, normed);
    x = block_add(builder, x, block_mixer(builder, normed));
    x = block_add(builder, x, block_ffn(builder, block_norm(builder, x, ROLE_FFN_NORM), x));
    x = block_norm(builder, x, ROLE_MTP_FINAL_NORM);
    block_name_output(builder, x, GRAPH_OUTPUT_DRAFT_HIDDEN);
}

static const HeadKind mtp_head = {"MTP head", holds_mtp, holds_only_mtp, mtp_build};

const Architecture qwen3_5_architecture = {
    .name = "qwen3_5",
    .aliases = "qwen3_5_text",
    .multimodal = true,
    .defaults = {QWEN3_5_DEFAULTS, .layers = 32, .width = 4096, .kv_heads = 4, .ffn_width = 12288},
    .keys = &llama_keys,
    .names = &qwen3_5_names,
    .gguf = {.name = "qwen35", .names = &qwen3_5_gguf_names},
    .read = qwen3_5_read,
    .build = qwen3_5_build,
    .head = &mtp_head,
};

const Architecture qwen3_5_moe_architecture = {
    .name = "qwen3_5_moe",
    .aliases = "qwen3_5_moe_text qwen3_5moe",
    .multimodal = true,
    .defaults = {QWEN3_5_DEFAULTS, .layers = 40, .width = 2048, .kv_heads = 2,
                 .experts = {.count = 256,
                             .used = 8,
                             .width = 512,
                             .shared_width = 512,
                             .renormalised = true}},
    .keys = &qwen_moe_keys,
    .names = &qwen3_5_names,
    .gguf = {.name = "qwen35moe", .names = &qwen3_5_gguf_names},
    .read = qwen3_5_moe_read,
    .build = qwen3_5_build,
    .head = &mtp_head,
};
