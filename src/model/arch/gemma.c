/* Gemma 2 has norms before and after each block, scaled embeddings, soft caps and a sliding window
 * on every other layer. Gemma 3 has QK norms instead of caps, and a second RoPE for its windows.
 *
 * Gemma 4 is Gemma 3 with wider heads in its full-attention layers. The small models add per-layer
 * embeddings, and their last layers share earlier KV caches. The large ones use their keys as
 * values, and one has experts beside its dense FFN. */
#include "model/blocks/blocks.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define MAX_CAP 1e6
#define USUAL_QUERY_SCALAR 256
#define GEMMA2_WINDOW 4096
#define GEMMA2_27B_LAYERS 46
#define GEMMA3_27B_LAYERS 62
#define GLOBAL_HEAD_SIZE 512
#define USUAL_BACKBONE_WIDTH 1536

static const ConfigKeys gemma_keys = {LLAMA_KEYS, .activation = "hidden_activation"};

static const TensorNames gemma_names = {
    .base = &llama_names,
    .modules[ROLE_AFTER_ATTENTION_NORM] = "post_attention_layernorm",
    .modules[ROLE_FFN_NORM] = "pre_feedforward_layernorm",
    .modules[ROLE_AFTER_FFN_NORM] = "post_feedforward_layernorm",
    /* Only Gemma 4 has the weights from here to the end of the table. */
    .modules[ROLE_LAYER_SCALE] = "=layer_scalar",
    .modules[ROLE_LAYER_INPUT_TABLE] = "embed_tokens_per_layer",
    .modules[ROLE_LAYER_INPUT_PROJECTION] = "per_layer_model_projection",
    .modules[ROLE_LAYER_INPUT_NORM] = "per_layer_projection_norm",
    .modules[ROLE_LAYER_INPUT_GATE] = "per_layer_input_gate",
    .modules[ROLE_LAYER_INPUT_OUTPUT] = "per_layer_projection",
    .modules[ROLE_AFTER_LAYER_INPUT_NORM] = "post_per_layer_input_norm",
    .modules[ROLE_ROUTER] = "router.proj",
    .modules[ROLE_ROUTER_SCALE] = "=router.scale",
    .modules[ROLE_EXPERT_SCALES] = "=router.per_expert_scale",
    .modules[ROLE_EXPERT_GATE_UP] = "=experts.gate_up_proj",
    .modules[ROLE_EXPERT_GATE] = "experts.*.gate_proj",
    .modules[ROLE_EXPERT_UP] = "experts.*.up_proj",
    .modules[ROLE_EXPERT_DOWN] = "=experts.down_proj experts.*.down_proj",
    .modules[ROLE_EXPERTS_NORM] = "pre_feedforward_layernorm_2",
    .modules[ROLE_AFTER_EXPERTS_NORM] = "post_feedforward_layernorm_2",
    .modules[ROLE_AFTER_DENSE_NORM] = "post_feedforward_layernorm_1",
};

static void read_cap(SettingsReader *reader, const char *spelling, GgufKey key, float *cap) {
    const double usual = settings_is_null(reader, spelling) ? 0 : *cap;
    *cap = (float)settings_real(reader, settings_either(reader, spelling, key), usual, 0, MAX_CAP);
}

static void gemma_read(SettingsReader *reader, ModelConfig *config) {
    config_read_window(reader, config);
    read_cap(reader, "final_logit_softcapping", KEY_LOGIT_CAP, &config->logit_cap);
    config->embedding_scale = sqrtf((float)config->width);
    config->attention_bias = settings_option(reader, "attention_bias", false);
}

/* GGUF has no key for query_pre_attn_scalar. llama.cpp assumes the head size, except in the 27B
 * model, which it recognises by the number of layers. */
static void read_query_scalar(SettingsReader *reader, uint32_t layers_of_27b, ModelConfig *config) {
    const bool by_width = config->layers == layers_of_27b || config->head_size == 0;
    const uint32_t implied = by_width ? config->width / config->heads : config->head_size;
    const double scalar =
        settings_real(reader, settings_config(reader, "query_pre_attn_scalar"),
                      reader->gguf_name ? implied : USUAL_QUERY_SCALAR, 1, MAX_WIDTH);
    if (scalar != implied) {
        reader->beyond_gguf = "query_pre_attn_scalar";
    }
    config->attention_scale = (float)(1 / sqrt(fmax(scalar, 1)));
}

static void gemma2_read(SettingsReader *reader, ModelConfig *config) {
    gemma_read(reader, config);
    read_query_scalar(reader, GEMMA2_27B_LAYERS, config);
    read_cap(reader, "attn_logit_softcapping", KEY_ATTENTION_CAP, &config->attention_cap);
    /* If a GGUF file omits the window, llama.cpp assumes the published models' window. */
    if (reader->gguf_name && !settings_gguf(reader, KEY_WINDOW)) {
        config->window = GEMMA2_WINDOW;
    }
    if (config->attention_cap == 0 || config->logit_cap == 0) {
        reader->beyond_gguf = "lack of soft caps";
    }
}

static void gemma3_read(SettingsReader *reader, ModelConfig *config) {
    const Value *period = settings_config(reader, "sliding_window_pattern");
    config->window_period = settings_count(reader, period, config->window_period, 1, MAX_LAYERS);
    gemma_read(reader, config);
    read_query_scalar(reader, GEMMA3_27B_LAYERS, config);
}

/* ---- Gemma 4's settings ---- */

static const Value usual_full_rope[] = {SETTING_TEXT("rope_type", "proportional"),
                                        SETTING_REAL("partial_rotary_factor", 0.25)};
static const Value usual_ropes[] = {SETTING_OBJECT(FULL_LAYER, usual_full_rope)};
static const Value usual_rope = SETTING_OBJECT("rope_parameters", usual_ropes);

static const ConfigKeys gemma4_keys = {LLAMA_KEYS,
                                       .activation = "hidden_activation",
                                       .experts = "num_experts",
                                       .experts_used = "top_k_experts",
                                       .expert_width =
                                           "moe_intermediate_size expert_intermediate_size",
                                       .listed_sizes = true};

/* Stores `stated` in `*size`. Refuses it if `*size` already holds a different nonzero size. */
static void require_same_size(SettingsReader *reader, const Value *source, uint32_t stated,
                              uint32_t *size) {
    if (*size != 0 && *size != stated) {
        settings_reject(reader, source,
                        "in which layers of one type differ; that is not supported");
    }
    *size = stated;
}

/* Reads a GGUF key that is one number, or a list by layer. `*special` gets the size of the layers
 * that pass `test`, and `*usual` that of the others. */
static void read_two_sizes(SettingsReader *reader, const ModelConfig *config, GgufKey key,
                           uint32_t max, LayerTest *test, uint32_t *usual, uint32_t *special) {
    const Value *item = settings_essential(reader, NULL, key);
    const bool listed = item && item->kind == VALUE_ARRAY;
    const Value *items = listed ? settings_list(reader, item, config->layers) : NULL;
    *usual = *special = 0;
    for (uint32_t layer = 0; settings_ok(reader) && layer < config->layers; layer++) {
        const uint32_t stated = settings_count(reader, items ? &items[layer] : item, 1, 1, max);
        require_same_size(reader, item, stated, test(config, layer) ? special : usual);
    }
}

static void read_gguf_sizes(SettingsReader *reader, ModelConfig *config) {
    read_two_sizes(reader, config, KEY_FFN_WIDTH, MAX_WIDTH, config_shares_kv, &config->ffn_width,
                   &config->kv_shared_ffn_width);
    read_two_sizes(reader, config, KEY_KV_HEADS, MAX_HEADS, config_has_window, &config->kv_heads,
                   &config->local.kv_heads);
    config_read_size(reader, NULL, KEY_LOCAL_KEY_SIZE, MAX_HEAD_SIZE, &config->local.head_size);
    settings_require_neutral(reader, settings_gguf(reader, KEY_LOCAL_VALUE_SIZE),
                             config->local.head_size);
    settings_essential(reader, NULL, KEY_WINDOW);
    settings_essential(reader, NULL, KEY_WINDOW_PATTERN);
    config->keys_are_values = true;
}

/* Finds a layer's member of per_layer_config, whose keys are layer numbers padded with zeros. */
static const Value *find_overrides(SettingsReader *reader, const Value *all, uint32_t layer) {
    for (uint32_t i = 0; i < all->count; i++) {
        const Value *own = &all->items[i];
        if (strtoul(own->key, NULL, 10) != layer) {
            continue;
        }
        bool known = own->kind == VALUE_OBJECT;
        for (uint32_t member = 0; known && member < own->count; member++) {
            known = word_listed("head_dim num_key_value_heads", own->items[member].key);
        }
        if (!known) {
            settings_reject(reader, all, "but may set only head_dim and num_key_value_heads");
        }
        return own;
    }
    return NULL;
}

static void read_layer_overrides(SettingsReader *reader, const Value *all, ModelConfig *config) {
    if (all->kind != VALUE_OBJECT || all->count > config->layers) {
        settings_reject(reader, all,
                        "but must be an object with at most one member for each layer");
    }
    const uint32_t usual_size = config->head_size, usual_heads = config->kv_heads;
    config->head_size = config->kv_heads = 0;
    for (uint32_t layer = 0; settings_ok(reader) && layer < config->layers; layer++) {
        const Value *own = find_overrides(reader, all, layer);
        const bool local = config_has_window(config, layer);
        const Value *size = value_get(own, "head_dim");
        require_same_size(reader, all, settings_count(reader, size, usual_size, 1, MAX_HEAD_SIZE),
                          local ? &config->local.head_size : &config->head_size);
        const Value *heads = value_get(own, "num_key_value_heads");
        require_same_size(reader, all, settings_count(reader, heads, usual_heads, 1, MAX_HEADS),
                          local ? &config->local.kv_heads : &config->kv_heads);
    }
}

static void read_config_heads(SettingsReader *reader, ModelConfig *config) {
    config->keys_are_values = settings_config_flag(reader, "attention_k_eq_v", false);
    const Value *overrides = settings_config(reader, "per_layer_config");
    if (overrides) {
        read_layer_overrides(reader, overrides, config);
        return;
    }
    config->local.head_size = config->head_size;
    config->local.kv_heads = config->kv_heads;
    config->head_size = settings_count(reader, settings_config(reader, "global_head_dim"),
                                       GLOBAL_HEAD_SIZE, 1, MAX_HEAD_SIZE);
    if (config->keys_are_values) {
        const Value *count = settings_config(reader, "num_global_key_value_heads");
        config->kv_heads = settings_count(reader, count, config->kv_heads, 1, MAX_HEADS);
    }
}

static void read_config_sizes(SettingsReader *reader, ModelConfig *config) {
    /* transformers takes the window off the last layer, whatever the settings say. */
    if (config->window_layer) {
        config->window_layer[config->layers - 1] = false;
    }
    read_config_heads(reader, config);
    const bool doubled = settings_config_flag(reader, "use_double_wide_mlp", false);
    config->kv_shared_ffn_width = config->ffn_width * (doubled ? 2 : 1);
    if (settings_config_flag(reader, "enable_moe_block", false)) {
        config_require_experts(reader, config);
    } else {
        config->experts.count = 0;
    }
    const Value *both_ways = settings_config(reader, "use_bidirectional_attention");
    if (!value_is_string(both_ways, "vision")) {
        settings_require_neutral(reader, both_ways, 0);
    }
}

static void read_layer_inputs(SettingsReader *reader, ModelConfig *config) {
    const char *key = "hidden_size_per_layer_input";
    const uint32_t usual =
        reader->gguf_name || settings_is_null(reader, key) ? 0 : config->layer_input_width;
    config->layer_input_width =
        settings_count(reader, settings_either(reader, key, KEY_LAYER_INPUT_WIDTH), usual, 0,
                       MAX_WIDTH / config->layers);
    if (reader->gguf_name || config->layer_input_width == 0) {
        config->layer_input_rows = config->vocabulary;
        return;
    }
    const Value *rows = settings_config(reader, "vocab_size_per_layer_input");
    config->layer_input_rows = settings_count(
        reader, rows, (uint32_t)size_max(config->layer_input_rows, config->vocabulary),
        config->vocabulary, MAX_VOCABULARY);
    if (config->layer_input_rows != config->vocabulary) {
        reader->beyond_gguf = "vocab_size_per_layer_input";
    }
}

static void gemma4_read(SettingsReader *reader, ModelConfig *config) {
    gemma_read(reader, config);
    const Value *shared = settings_either(reader, "num_kv_shared_layers", KEY_KV_SHARED_LAYERS);
    config->kv_shared_layers = settings_count(reader, shared, 0, 0, config->layers - 1);
    (reader->gguf_name ? read_gguf_sizes : read_config_sizes)(reader, config);
    read_layer_inputs(reader, config);
    /* llama.cpp assumes that the last two layers with a KV cache are windowed, then full. */
    const uint32_t own = config->layers - config->kv_shared_layers;
    if (config->kv_shared_layers > 0 &&
        (own < 2 || !config_has_window(config, own - 2) || config_has_window(config, own - 1))) {
        config->llama_cpp_caveat =
            "llama.cpp would share this model's keys and values between the wrong layers";
    }
}

/* ---- The forward pass ---- */

/* Returns all layers' per-layer inputs side by side. Each is the scaled sum of a row from a table
 * and a projection of the token's embedding. */
static ValueId layer_inputs(Builder *builder, ValueId x) {
    const ModelConfig *config = &builder->config;
    const uint32_t each = config->layer_input_width, width = config->layers * each;
    ValueId projected = block_linear(builder, x, ROLE_LAYER_INPUT_PROJECTION, width, false);
    projected = block_scale(builder, projected, 1 / sqrtf((float)config->width));
    projected = block_norm_groups(builder, projected, ROLE_LAYER_INPUT_NORM, each);
    const MatrixId table =
        bind_table(builder, ROLE_LAYER_INPUT_TABLE, config->layer_input_rows, width);
    const ValueId stored = block_lookup(builder, GRAPH_INPUT_TOKENS, (EmbedOp){table, 0}, width);
    const ValueId sum =
        block_add(builder, projected, block_scale(builder, stored, sqrtf((float)each)));
    return block_scale(builder, sum, sqrtf(0.5F));
}

static ValueId add_layer_input(Builder *builder, ValueId x, ValueId inputs) {
    const uint32_t width = builder->config.layer_input_width;
    const ValueId own =
        block_split(builder, inputs, (SplitOp){builder->layer * width, width, width}, width);
    const ValueId gate = block_linear(builder, x, ROLE_LAYER_INPUT_GATE, width, false);
    const ValueId gated = block_activate(builder, builder->config.activation, gate, own);
    const ValueId update =
        block_linear(builder, gated, ROLE_LAYER_INPUT_OUTPUT, builder->config.width, false);
    return block_add_normed(builder, x, update, ROLE_AFTER_LAYER_INPUT_NORM);
}

static ValueId feed_forward(Builder *builder, ValueId x) {
    const ModelConfig *config = &builder->config;
    const LayerConfig *layer = builder_layer(builder);
    ValueId dense =
        block_gated(builder, block_norm(builder, x, ROLE_FFN_NORM), ROLE_GATE, layer->ffn_width);
    if (layer->ffn == FFN_DENSE) {
        return dense;
    }
    dense = block_norm(builder, dense, ROLE_AFTER_DENSE_NORM);
    const ValueId routed = block_scale(builder, block_norm(builder, x, ROLE_ROUTER_SCALE),
                                       1 / sqrtf((float)config->width));
    const ValueId sparse =
        block_experts(builder, block_norm(builder, x, ROLE_EXPERTS_NORM), routed);
    return block_add_normed(builder, dense, sparse, ROLE_AFTER_EXPERTS_NORM);
}

/* Runs all layers and the final norm. `inputs` are the per-layer inputs, or NO_ID. */
static ValueId run_layers(Builder *builder, ValueId x, ValueId inputs) {
    while (builder_next_layer(builder)) {
        const ValueId update = block_mixer(builder, block_norm(builder, x, ROLE_ATTENTION_NORM));
        x = block_add_normed(builder, x, update, ROLE_AFTER_ATTENTION_NORM);
        x = block_add_normed(builder, x, feed_forward(builder, x), ROLE_AFTER_FFN_NORM);
        x = inputs != NO_ID ? add_layer_input(builder, x, inputs) : x;
        if (builder->config.layer_scales &&
            (!builder_reads_gguf(builder) || binding_exists(builder, ROLE_LAYER_SCALE))) {
            x = block_scale_by(builder, x, bind_vector(builder, ROLE_LAYER_SCALE, 1), 1);
        }
    }
    return block_norm(builder, x, ROLE_FINAL_NORM);
}

static void gemma_build(Builder *builder) {
    const ValueId x = block_tokens(builder, builder->config.width);
    const ValueId inputs = builder->config.layer_input_width ? layer_inputs(builder, x) : NO_ID;
    block_head(builder, run_layers(builder, x, inputs));
}

#define GEMMA_DEFAULTS                                                                             \
    .width = 2304, .heads = 8, .kv_heads = 4, .head_size = 256, .ffn_width = 9216,                 \
    .epsilon = 1e-6f, .activation = ACTIVATION_GELU_TANH, .tied = true
#define GEMMA_TWO_ROPES(parameters)                                                                \
    .rope = {.layer_type = FULL_LAYER, .base = 1e6, .usual = (parameters)},                        \
    .local.rope = {.layer_type = WINDOW_LAYER, .usual = (parameters)}
#define OWN_GEMMA_KEYS "final_logit_softcapping query_pre_attn_scalar"

const Architecture gemma2_architecture = {
    .name = "gemma2",
    .defaults = {GEMMA_DEFAULTS, .layers = 26, .vocabulary = 256000, .context = 8192,
                 .offset_norms = true, .window = GEMMA2_WINDOW, .window_period = 2,
                 .attention_cap = 50, .logit_cap = 30},
    .keys = &gemma_keys,
    .own_keys = OWN_GEMMA_KEYS " attn_logit_softcapping",
    .names = &gemma_names,
    .gguf = {.name = "gemma2", .windows = true},
    .read = gemma2_read,
    .build = gemma_build,
};

const Architecture gemma3_architecture = {
    .name = "gemma3",
    .aliases = "gemma3_text",
    .multimodal = true,
    .defaults = {GEMMA_DEFAULTS, GEMMA_TWO_ROPES(NULL), .layers = 26, .vocabulary = 262208,
                 .context = 131072, .offset_norms = true, .head_norms = true, .window = 4096,
                 .window_period = 6},
    .keys = &gemma_keys,
    .own_keys = OWN_GEMMA_KEYS,
    .names = &gemma_names,
    .gguf = {.name = "gemma3", .windows = true},
    .read = gemma3_read,
    .build = gemma_build,
};

#define GEMMA4_DEFAULTS                                                                            \
    GEMMA_DEFAULTS, GEMMA_TWO_ROPES(&usual_rope),                                                  \
        .layers = 30, .vocabulary = 262144, .head_norms = true, .value_norms = true,               \
        .layer_scales = true, .attention_scale = 1, .window_period = 6,                            \
        .layer_input_rows = 262144, .experts = {.renormalised = true, .scaled = true}

/* ---- Gemma 4's assistant ----
 *
 * It is a narrow Gemma 4 that makes only queries, and attends to the model's KV cache. Its input is
 * a token's embedding and the hidden state of the token before. Its centroids, which pick the rows
 * of its output matrix to compute, are not read: drafts pick rows in the same way for all heads. */

static const TensorNames assistant_names = {.base = &gemma_names,
                                            .prefix = "",
                                            .layer = "model.layers",
                                            .modules[ROLE_TOKEN_TABLE] = "model.embed_tokens",
                                            .modules[ROLE_FINAL_NORM] = "model.norm",
                                            .modules[ROLE_ASSISTANT_INPUT] = "pre_projection",
                                            .modules[ROLE_ASSISTANT_OUTPUT] = "post_projection"};

static void assistant_read(SettingsReader *reader, ModelConfig *config) {
    gemma_read(reader, config);
    config->logit_cap = 0;
    /* Both of these only repeat the number of layers. */
    (void)settings_gguf(reader, KEY_KV_SHARED_LAYERS);
    (void)settings_gguf(reader, KEY_MTP_LAYERS);
    (reader->gguf_name ? read_gguf_sizes : read_config_sizes)(reader, config);
    const Value *backbone = reader->gguf_name ? settings_essential(reader, NULL, KEY_OUTPUT_WIDTH)
                                              : value_get(reader->outer, "backbone_hidden_size");
    config->backbone_width = settings_count(reader, backbone, USUAL_BACKBONE_WIDTH, 1, MAX_WIDTH);
}

static const Architecture assistant_architecture = {
    .name = "gemma4_assistant",
    .aliases = "gemma4_unified_assistant",
    /* A draft runs at the position of the last token in the KV cache, and stands for the next. */
    .defaults = {GEMMA4_DEFAULTS, .context = 131072, .window = 512, .position_offset = 1},
    .keys = &gemma4_keys,
    .own_keys = OWN_GEMMA_KEYS " per_layer_config use_bidirectional_attention",
    .names = &assistant_names,
    .gguf = {.name = "gemma4-assistant", .needs_divisors = true},
    .read = assistant_read,
};

static bool holds_assistant(const Checkpoint *checkpoint) {
    if (checkpoint->format == FORMAT_GGUF) {
        return value_is_string(value_get(checkpoint->settings, "general.architecture"),
                               assistant_architecture.gguf.name);
    }
    const Value *type = value_get(checkpoint->settings, "model_type");
    return value_is_string(type, assistant_architecture.name) ||
           value_is_string(type, assistant_architecture.aliases);
}

/* Makes an assistant's layer read the model's last KV cache of the same type. */
static void share_model_cache(Builder *builder, const ModelConfig *model, LayerConfig *layer) {
    const LayerConfig *owner = NULL;
    for (const LayerConfig *each = model->layer; each < model->layer + model->layers; each++) {
        owner = (each->window != 0) == (layer->window != 0) ? each : owner;
    }
    if (!owner || owner->head_size != layer->head_size || layer->heads % owner->kv_heads != 0 ||
        owner->window == 1) {
        settings_refuse(&builder->settings,
                        "the attention of the assistant %s does not fit this model's KV cache: use "
                        "the assistant that was published with the model",
                        builder->checkpoint->path);
        return;
    }
    layer->shares_kv = true;
    layer->kv_layer = owner->kv_layer;
    layer->kv_heads = owner->kv_heads;
    /* The window counts the token that is asking, which the KV cache does not have. */
    layer->window = (uint32_t)size_sub(owner->window, 1);
}

static void fit_assistant(Builder *builder, const ModelConfig *model) {
    ModelConfig *config = &builder->config;
    if (config->backbone_width != model->width || config->vocabulary != model->vocabulary) {
        settings_refuse(&builder->settings,
                        "the assistant %s is for a hidden size of %" PRIu32 " and %" PRIu32
                        " tokens, but this model has %" PRIu32 " and %" PRIu32
                        ": use the assistant that was published with the model",
                        builder->checkpoint->path, config->backbone_width, config->vocabulary,
                        model->width, model->vocabulary);
    }
    if (config->experts.count > 0) {
        settings_refuse(&builder->settings, "an assistant with experts is not supported");
    }
    LayerConfig *layers = settings_alloc(&builder->settings, config->layers * sizeof *layers);
    for (uint32_t i = 0; layers && i < config->layers; i++) {
        layers[i] = config->layer[i];
        share_model_cache(builder, model, &layers[i]);
    }
    config->layer = layers;
}

static void assistant_build(Builder *builder, const Checkpoint *source) {
    const ModelConfig model = builder->config;
    const ValueId logits = (ValueId)builder->first_head_op - 1;
    const ValueId before = block_recall(builder, false);
    ValueId x =
        block_lookup(builder, GRAPH_INPUT_TOKENS, (EmbedOp){builder->token_table, 0}, model.width);
    x = block_concat(builder, block_scale(builder, x, model.embedding_scale), before);
    if (builder_ok(builder)) {
        builder_turn_to(builder, source, &assistant_architecture);
        fit_assistant(builder, &model);
    }
    if (!builder_ok(builder)) {
        return;
    }
    const uint32_t width = builder->config.width;
    x = run_layers(builder, block_linear(builder, x, ROLE_ASSISTANT_INPUT, width, false), NO_ID);
    const ValueId next = block_linear(builder, x, ROLE_ASSISTANT_OUTPUT, model.width, false);
    block_name_output(builder, next, GRAPH_OUTPUT_DRAFT_HIDDEN);
    builder->token_table = binding_exists(builder, ROLE_HEAD)
                               ? NO_ID
                               : bind_table(builder, ROLE_TOKEN_TABLE, model.vocabulary, width);
    block_head(builder, x);
    /* A draft's logits take the place of the model's. */
    Op *product = builder_writer(builder, (ValueId)(builder->ops.size / sizeof(Op)) - 1);
    if (product) {
        product->out = logits;
    }
}

static const HeadKind assistant_head = {"assistant", holds_assistant, holds_assistant,
                                        assistant_build};

#define GEMMA4_PARTS                                                                               \
    .multimodal = true, .keys = &gemma4_keys, .names = &gemma_names,                               \
    .own_keys = OWN_GEMMA_KEYS " per_layer_config use_bidirectional_attention",                    \
    .gguf = {.name = "gemma4", .rope_divisors = true, .needs_divisors = true, .windows = true},    \
    .read = gemma4_read, .build = gemma_build, .head = &assistant_head

const Architecture gemma4_architecture = {
    .name = "gemma4",
    .aliases = "gemma4_text",
    .defaults = {GEMMA4_DEFAULTS, .context = 131072, .window = 512, .layer_input_width = 256},
    GEMMA4_PARTS,
};

const Architecture gemma4_unified_architecture = {
    .name = "gemma4_unified",
    .aliases = "gemma4_unified_text gemma4unified",
    .defaults = {GEMMA4_DEFAULTS, .context = 262144, .window = 1024},
    GEMMA4_PARTS,
};
