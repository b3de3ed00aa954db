#include "model/config/config.h"

#include "base/size.h"

#include <inttypes.h>
#include <math.h>

#define MAX_ALIBI_BIAS 64

static const char *const activation_names[] = {
    [ACTIVATION_SILU] = "silu swish",
    [ACTIVATION_GELU] = "gelu gelu_python",
    [ACTIVATION_GELU_TANH] = "gelu_new gelu_fast gelu_pytorch_tanh gelu_python_tanh gelu_accurate",
    [ACTIVATION_RELU] = "relu",
};

static Activation read_activation(SettingsReader *reader, const char *key, Activation usual) {
    const Value *item = settings_config(reader, key);
    const char *name = settings_text(reader, item, NULL);
    if (!name) {
        return usual;
    }
    for (Activation function = 0; function < COUNT_OF(activation_names); function++) {
        if (word_listed(activation_names[function], name)) {
            reader->beyond_gguf = function == usual ? reader->beyond_gguf : key;
            return function;
        }
    }
    settings_reject(reader, item,
                    "which is not supported; the supported activations are silu, relu, gelu and "
                    "gelu_new");
    return usual;
}

void config_read_size(SettingsReader *reader, const char *spellings, GgufKey key, uint32_t max,
                      uint32_t *size) {
    *size = settings_count(reader, settings_essential(reader, spellings, key), *size, 1, max);
}

/* Reads a size that becomes 0, to be derived later, if GGUF omits it or config.json says null. */
static void read_derivable(SettingsReader *reader, const char *spelling, GgufKey key, uint32_t max,
                           uint32_t *size) {
    const uint32_t fallback = reader->gguf_name || settings_is_null(reader, spelling) ? 0 : *size;
    *size = settings_count(reader, settings_either(reader, spelling, key), fallback, 1, max);
}

static bool layer_is(SettingsReader *reader, const Value *type, const char *special) {
    if (reader->gguf_name) {
        return settings_flag(reader, type, false);
    }
    const char *name = settings_text(reader, type, "");
    if (!word_listed("full_attention attention", name) && !word_listed(special, name)) {
        settings_reject(reader, type, "but only full_attention and %s are supported", special);
    }
    return word_listed(special, name);
}

bool *config_read_layer_types(SettingsReader *reader, const Value *types, const char *special,
                              uint32_t period, const ModelConfig *config) {
    const Value *items = settings_list(reader, types, config->layers + config->mtp_layers);
    bool *flags = settings_alloc(reader, config->layers * sizeof *flags);
    for (uint32_t layer = 0; flags && layer < config->layers; layer++) {
        flags[layer] = items ? layer_is(reader, &items[layer], special)
                             : period == 0 || (layer + 1) % period != 0;
    }
    return flags;
}

/* The window pattern is a flag for each layer, or n if every nth layer has full attention. */
static void read_gguf_window(SettingsReader *reader, ModelConfig *config) {
    config->window = settings_count(reader, settings_gguf(reader, KEY_WINDOW), 0, 0, MAX_CONTEXT);
    const Value *pattern = settings_gguf(reader, KEY_WINDOW_PATTERN);
    if (pattern && pattern->kind == VALUE_INTEGER) {
        config->window_period = settings_count(reader, pattern, 0, 0, MAX_LAYERS);
        pattern = NULL;
    }
    config->window_layer =
        config_read_layer_types(reader, pattern, NULL, config->window_period, config);
}

void config_read_experts(SettingsReader *reader, const ConfigKeys *keys, ExpertsConfig *experts) {
    const Value *count = settings_either(reader, keys->experts, KEY_EXPERTS);
    experts->count =
        settings_count(reader, count, reader->gguf_name ? 0 : experts->count, 0, MAX_EXPERTS);
    if (experts->count > 0) {
        config_read_size(reader, keys->experts_used, KEY_EXPERTS_USED, MAX_EXPERTS_USED,
                         &experts->used);
        read_derivable(reader, keys->expert_width, KEY_EXPERT_WIDTH, MAX_WIDTH, &experts->width);
    }
}

void config_require_experts(SettingsReader *reader, const ModelConfig *config) {
    if (config->experts.count == 0) {
        settings_refuse(reader,
                        "the settings give this mixture of experts no experts: they are damaged");
    }
}

void config_read(SettingsReader *reader, const ConfigKeys *keys, ModelConfig *config) {
    config_read_size(reader, "num_hidden_layers n_layer", KEY_LAYERS, MAX_LAYERS, &config->layers);
    if (config->delta.taps) {
        /* GGUF's count includes the layers for multi-token prediction. */
        const Value *stated = settings_gguf(reader, KEY_MTP_LAYERS);
        config->mtp_layers = settings_count(reader, stated, 0, 0, config->layers - 1);
        config->layers -= config->mtp_layers;
    }
    config_read_size(reader, "hidden_size n_embd n_embed", KEY_WIDTH, MAX_WIDTH, &config->width);
    config_read_size(reader, "num_attention_heads n_head", KEY_HEADS, MAX_HEADS, &config->heads);
    if (keys->experts) {
        config_read_experts(reader, keys, &config->experts);
    }
    if (!reader->gguf_name || !keys->listed_sizes) {
        read_derivable(reader, keys->kv_heads, KEY_KV_HEADS, MAX_HEADS, &config->kv_heads);
        /* A model whose FFNs are all experts may omit the dense FFN's width. */
        if (!config->experts.width || settings_either(reader, keys->ffn_width, KEY_FFN_WIDTH)) {
            config_read_size(reader, keys->ffn_width, KEY_FFN_WIDTH, MAX_WIDTH, &config->ffn_width);
        }
    }
    config_read_size(
        reader,
        "max_position_embeddings n_positions max_sequence_length model_max_length seq_length",
        KEY_CONTEXT, MAX_CONTEXT, &config->context);
    read_derivable(reader, keys->head_size, KEY_KEY_SIZE, MAX_HEAD_SIZE, &config->head_size);
    config->vocabulary = settings_count(reader, settings_config(reader, "vocab_size"),
                                        config->vocabulary, 1, MAX_VOCABULARY);

    const GgufKey epsilon_key = config->centered_norms ? KEY_EPSILON : KEY_RMS_EPSILON;
    const Value *epsilon = keys->epsilon ? settings_essential(reader, keys->epsilon, epsilon_key)
                                         : settings_gguf(reader, epsilon_key);
    config->epsilon = (float)settings_real(reader, epsilon, config->epsilon, 0, 1);
    config->activation = read_activation(reader, keys->activation, config->activation);
    /* GGUF shows tied embeddings by having no output matrix, so it may always lack one. */
    config->tied = reader->gguf_name ||
                   value_is_true(value_get(reader->outer, "tie_word_embeddings")) ||
                   settings_config_flag(reader, "tie_word_embeddings", config->tied);
    if (reader->gguf_name) {
        read_gguf_window(reader, config);
    }
}

void config_read_window(SettingsReader *reader, ModelConfig *config) {
    if (reader->gguf_name) {
        return;
    }
    const uint32_t usual = settings_is_null(reader, "sliding_window") ? 0 : config->window;
    config->window =
        settings_count(reader, settings_config(reader, "sliding_window"), usual, 0, MAX_CONTEXT);
    const Value *types = settings_config(reader, "layer_types");
    config->window_layer =
        config_read_layer_types(reader, types, "sliding_attention", config->window_period, config);
}

static void refuse_unsupported_window(SettingsReader *reader, const ModelConfig *config) {
    ModelConfig with_window = *config;
    config_read_window(reader, &with_window);
    const Value *item = settings_config(reader, "sliding_window");
    if (item && with_window.window != 0 && with_window.window < config->context &&
        settings_config_flag(reader, "use_sliding_window", true)) {
        settings_reject(reader, item,
                        "but this architecture has no sliding window: remove the key, or set "
                        "model_type to one that has, such as mistral");
    }
}

static void complete_heads(SettingsReader *reader, ModelConfig *config) {
    config->kv_heads = config->kv_heads ? config->kv_heads : config->heads;
    LocalAttentionConfig *local = &config->local;
    local->kv_heads = local->kv_heads ? local->kv_heads : config->kv_heads;
    const uint32_t uneven = config->heads % local->kv_heads ? local->kv_heads : config->kv_heads;
    if (config->heads % uneven != 0) {
        settings_refuse(reader,
                        "the %" PRIu32 " attention heads cannot share %" PRIu32
                        " key-value heads evenly: the model's settings are damaged",
                        config->heads, uneven);
    }
    if (config->head_size == 0) {
        config->head_size = config->width / config->heads;
        if (config->width % config->heads != 0 || config->head_size > MAX_HEAD_SIZE) {
            settings_refuse(reader,
                            "a hidden size of %" PRIu32 " does not divide into %" PRIu32
                            " heads of at most %d columns: the model's settings are damaged",
                            config->width, config->heads, MAX_HEAD_SIZE);
        }
    }
    local->head_size = local->head_size ? local->head_size : config->head_size;
    settings_require_neutral(reader, settings_gguf(reader, KEY_VALUE_SIZE), config->head_size);
    const Value *restated = settings_gguf(reader, KEY_OLLAMA_HEAD_SIZE);
    if (settings_count(reader, restated, config->head_size, 1, MAX_HEAD_SIZE) !=
        config->head_size) {
        settings_reject(reader, restated,
                        "but the other keys give heads of %" PRIu32 ": convert the model again",
                        config->head_size);
    }
}

static void complete_experts(SettingsReader *reader, ModelConfig *config) {
    ExpertsConfig *experts = &config->experts;
    experts->width = experts->width ? experts->width : config->ffn_width;
    if (experts->count > 0 && (experts->used == 0 || experts->used > experts->count)) {
        settings_refuse(reader,
                        "each token would use %" PRIu32 " of %" PRIu32
                        " experts: the model's settings are damaged",
                        experts->used, experts->count);
    }
    if (experts->count * config->layers > MAX_ALL_EXPERTS) {
        settings_refuse(reader,
                        "%" PRIu32 " layers of %" PRIu32 " experts are more than the limit of %u",
                        config->layers, experts->count, MAX_ALL_EXPERTS);
    }
}

static LayerConfig describe_layer(const ModelConfig *config, uint32_t index) {
    const bool windowed = config_has_window(config, index);
    const bool recurrent = config_is_recurrent(config, index);
    const bool dense = config->experts.count == 0 ||
                       (config->experts.dense_layer && config->experts.dense_layer[index]);
    const bool shares_kv = config_shares_kv(config, index);
    const float scale = config->attention_scale != 0 ? config->attention_scale
                                                     : 1 / sqrtf((float)config->head_size);
    const RopeSettings *rope =
        windowed && config->local.rope.layer_type ? &config->local.rope : &config->rope;
    return (LayerConfig){.mixer = recurrent ? MIXER_DELTA_NET : MIXER_ATTENTION,
                         .heads = config->heads,
                         .kv_heads = windowed ? config->local.kv_heads : config->kv_heads,
                         .head_size = windowed ? config->local.head_size : config->head_size,
                         .window = windowed ? config->window : 0,
                         .attention_scale =
                             config->scale_by_depth ? scale / (float)(index + 1) : scale,
                         .rope = config->positions == POSITIONS_ROTARY ? rope : NULL,
                         .keys_are_values = config->keys_are_values && !windowed,
                         .shares_kv = shares_kv,
                         .ffn = config->has_predictors ? FFN_NEURONS
                                : dense                ? FFN_DENSE
                                                       : FFN_EXPERTS,
                         .ffn_width = shares_kv ? config->kv_shared_ffn_width : config->ffn_width};
}

static void complete_layers(SettingsReader *reader, ModelConfig *config) {
    LayerConfig *layers = settings_alloc(reader, config->layers * sizeof *layers);
    /* The last layer with its own KV cache, among those without a window [0] and with one [1]. */
    uint32_t last_with_cache[2] = {NO_LAYER, NO_LAYER};
    for (uint32_t index = 0; layers && index < config->layers; index++) {
        LayerConfig *layer = &layers[index];
        *layer = describe_layer(config, index);
        uint32_t *last = &last_with_cache[layer->window != 0];
        *last = layer->mixer == MIXER_ATTENTION && !layer->shares_kv ? index : *last;
        layer->kv_layer = *last;
        if (layer->shares_kv && *last == NO_LAYER) {
            settings_refuse(reader,
                            "layer %" PRIu32 " shares keys and values, but no earlier layer of its "
                            "type has any: the model's settings are damaged",
                            index);
        }
    }
    config->layer = layers;
}

void config_complete(SettingsReader *reader, ModelConfig *config) {
    complete_heads(reader, config);
    config->ffn_width = config->ffn_width ? config->ffn_width : 4 * config->width;
    complete_experts(reader, config);
    if (!reader->gguf_name && !config->window_layer && !config->delta.recurrent_layer) {
        refuse_unsupported_window(reader, config);
    }
    if (config->positions == POSITIONS_ROTARY) {
        rope_read(reader, config->head_size, config->context, &config->rope);
    }
    if (config->local.rope.layer_type) {
        rope_read(reader, config->local.head_size, config->context, &config->local.rope);
    }
    if (config->positions == POSITIONS_ALIBI) {
        config->alibi_bias = (float)settings_real(reader, settings_gguf(reader, KEY_ALIBI_BIAS),
                                                  ALIBI_USUAL_BIAS, 1, MAX_ALIBI_BIAS);
    } else {
        settings_require_neutral(reader, settings_config(reader, "alibi"), 0);
    }
    complete_layers(reader, config);
}
