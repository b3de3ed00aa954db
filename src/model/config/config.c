#include "model/config/config.h"

#include "base/size.h"
#include "model/config/unsupported.h"

#include <inttypes.h>

#define MOST_ALIBI_BIAS 64

static const char *const activation_names[] = {
    [ACTIVATION_SILU] = "silu swish",
    [ACTIVATION_GELU] = "gelu gelu_python",
    [ACTIVATION_GELU_TANH] = "gelu_new gelu_fast gelu_pytorch_tanh gelu_python_tanh gelu_accurate",
    [ACTIVATION_RELU] = "relu",
};

static activation read_activation(settings *reader, const char *key, activation usual) {
    const value *item = settings_config(reader, key);
    const char *name = settings_text(reader, item, NULL);
    if (!name) {
        return usual;
    }
    for (activation function = 0; function < COUNT_OF(activation_names); function++) {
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

void design_read_size(settings *reader, const char *spellings, gguf_key key, uint32_t most,
                      uint32_t *size) {
    *size = settings_count(reader, settings_essential(reader, spellings, key), *size, 1, most);
}

/* A size that follows from the others where GGUF is silent or config.json says null. */
static void read_derivable(settings *reader, const char *spelling, gguf_key key, uint32_t most,
                           uint32_t *size) {
    const uint32_t fallback = reader->gguf_name || settings_is_null(reader, spelling) ? 0 : *size;
    *size = settings_count(reader, settings_either(reader, spelling, key), fallback, 1, most);
}

static bool layer_is(settings *reader, const value *type, const char *special) {
    if (reader->gguf_name) {
        return settings_flag(reader, type, false);
    }
    const char *name = settings_text(reader, type, "");
    if (!word_listed("full_attention attention", name) && !word_listed(special, name)) {
        settings_reject(reader, type, "but only full_attention and %s are supported", special);
    }
    return word_listed(special, name);
}

bool *design_read_layer_types(settings *reader, const value *types, const char *special,
                              uint32_t period, const design *shape) {
    const value *items = settings_list(reader, types, shape->layers + shape->draft_layers);
    bool *flags = settings_alloc(reader, shape->layers * sizeof *flags);
    for (uint32_t layer = 0; flags && layer < shape->layers; layer++) {
        flags[layer] = items ? layer_is(reader, &items[layer], special)
                             : period == 0 || (layer + 1) % period != 0;
    }
    return flags;
}

/* The pattern is a flag for each layer, or n where every nth layer sees everything. */
static void read_gguf_window(settings *reader, design *shape) {
    shape->window = settings_count(reader, settings_gguf(reader, KEY_WINDOW), 0, 0, MAX_CONTEXT);
    const value *pattern = settings_gguf(reader, KEY_WINDOW_PATTERN);
    if (pattern && pattern->kind == VALUE_INTEGER) {
        shape->window_period = settings_count(reader, pattern, 0, 0, MAX_LAYERS);
        pattern = NULL;
    }
    shape->window_layer =
        design_read_layer_types(reader, pattern, NULL, shape->window_period, shape);
}

void design_read_experts(settings *reader, const config_keys *keys, experts_design *experts) {
    const value *count = settings_either(reader, keys->experts, KEY_EXPERTS);
    experts->count =
        settings_count(reader, count, reader->gguf_name ? 0 : experts->count, 0, MAX_EXPERTS);
    if (experts->count > 0) {
        design_read_size(reader, keys->experts_used, KEY_EXPERTS_USED, MAX_EXPERTS_USED,
                         &experts->used);
        read_derivable(reader, keys->expert_width, KEY_EXPERT_WIDTH, MAX_WIDTH, &experts->width);
    }
}

void design_require_experts(settings *reader, const design *shape) {
    if (shape->experts.count == 0) {
        settings_refuse(reader,
                        "the settings give this mixture of experts no experts: they are damaged");
    }
}

/* llama.cpp counts the layers for multi-token prediction among the blocks. */
static void read_layers(settings *reader, design *shape) {
    design_read_size(reader, "num_hidden_layers n_layer", KEY_LAYERS, MAX_LAYERS, &shape->layers);
    if (shape->delta.taps) {
        shape->draft_layers = settings_count(reader, settings_gguf(reader, KEY_DRAFT_LAYERS), 0, 0,
                                             shape->layers - 1);
        shape->layers -= shape->draft_layers;
    }
}

void design_read(settings *reader, const config_keys *keys, design *shape) {
    read_layers(reader, shape);
    design_read_size(reader, "hidden_size n_embd n_embed", KEY_WIDTH, MAX_WIDTH, &shape->width);
    design_read_size(reader, "num_attention_heads n_head", KEY_HEADS, MAX_HEADS, &shape->heads);
    if (keys->experts) {
        design_read_experts(reader, keys, &shape->experts);
    }
    if (!reader->gguf_name || !keys->listed_sizes) {
        read_derivable(reader, keys->kv_heads, KEY_KV_HEADS, MAX_HEADS, &shape->kv_heads);
        /* Files of models with only experts may leave the plain FFN's width out. */
        if (!shape->experts.width || settings_either(reader, keys->ffn_width, KEY_FFN_WIDTH)) {
            design_read_size(reader, keys->ffn_width, KEY_FFN_WIDTH, MAX_WIDTH, &shape->ffn_width);
        }
    }
    design_read_size(
        reader,
        "max_position_embeddings n_positions max_sequence_length model_max_length seq_length",
        KEY_CONTEXT, MAX_CONTEXT, &shape->context);
    read_derivable(reader, keys->head_size, KEY_KEY_SIZE, MAX_HEAD_SIZE, &shape->head_size);
    shape->vocabulary = settings_count(reader, settings_config(reader, "vocab_size"),
                                       shape->vocabulary, 1, MAX_VOCABULARY);

    const gguf_key epsilon_key = shape->centered_norms ? KEY_EPSILON : KEY_RMS_EPSILON;
    const value *epsilon = keys->epsilon ? settings_essential(reader, keys->epsilon, epsilon_key)
                                         : settings_gguf(reader, epsilon_key);
    shape->epsilon = (float)settings_real(reader, epsilon, shape->epsilon, 0, 1);
    shape->activation = read_activation(reader, keys->activation, shape->activation);
    /* GGUF says that the head is tied by having none. */
    shape->tied =
        reader->gguf_name || value_is_true(value_get(reader->outer, "tie_word_embeddings")) ||
        settings_flag(reader, settings_config(reader, "tie_word_embeddings"), shape->tied);
    if (reader->gguf_name) {
        read_gguf_window(reader, shape);
    }
}

void design_read_window(settings *reader, uint32_t first_layer, design *shape) {
    if (reader->gguf_name) {
        return;
    }
    const uint32_t usual = settings_is_null(reader, "sliding_window") ? 0 : shape->window;
    shape->window =
        settings_count(reader, settings_config(reader, "sliding_window"), usual, 0, MAX_CONTEXT);
    const value *types = settings_config(reader, "layer_types");
    bool *windowed =
        design_read_layer_types(reader, types, "sliding_attention", shape->window_period, shape);
    for (uint32_t layer = 0; windowed && !types && layer < size_min(first_layer, shape->layers);
         layer++) {
        windowed[layer] = false;
    }
    shape->window_layer = windowed;
}

/* For an architecture without windows, whose config.json asks for one all the same. */
static void refuse_stray_window(settings *reader, const design *shape) {
    design stray = *shape;
    design_read_window(reader, 0, &stray);
    const value *item = settings_config(reader, "sliding_window");
    if (item && stray.window != 0 && stray.window < shape->context &&
        settings_flag(reader, settings_config(reader, "use_sliding_window"), true)) {
        settings_reject(reader, item,
                        "but this architecture has no sliding window: remove the key, or set "
                        "model_type to one that has, such as mistral");
    }
}

static void complete_heads(settings *reader, design *shape) {
    if (shape->kv_heads == 0) {
        shape->kv_heads = shape->heads;
    }
    local_design *local = &shape->local;
    local->kv_heads = local->kv_heads ? local->kv_heads : shape->kv_heads;
    const uint32_t uneven = shape->heads % local->kv_heads ? local->kv_heads : shape->kv_heads;
    if (shape->heads % uneven != 0) {
        settings_refuse(reader,
                        "the %" PRIu32 " attention heads cannot share %" PRIu32
                        " key-value heads evenly: the model's settings are damaged",
                        shape->heads, uneven);
    }
    if (shape->head_size == 0) {
        shape->head_size = shape->width / shape->heads;
        if (shape->width % shape->heads != 0 || shape->head_size > MAX_HEAD_SIZE) {
            settings_refuse(reader,
                            "a hidden size of %" PRIu32 " does not divide into %" PRIu32
                            " heads of at most %d columns: the model's settings are damaged",
                            shape->width, shape->heads, MAX_HEAD_SIZE);
        }
    }
    local->head_size = local->head_size ? local->head_size : shape->head_size;
    unsupported_unless(reader, settings_gguf(reader, KEY_VALUE_SIZE), shape->head_size);
    const value *restated = settings_gguf(reader, KEY_OLLAMA_HEAD_SIZE);
    if (settings_count(reader, restated, shape->head_size, 1, MAX_HEAD_SIZE) != shape->head_size) {
        settings_reject(reader, restated,
                        "but the other keys give heads of %" PRIu32 ": convert the model again",
                        shape->head_size);
    }
}

static void complete_experts(settings *reader, design *shape) {
    experts_design *experts = &shape->experts;
    if (experts->width == 0) {
        experts->width = shape->ffn_width;
    }
    if (experts->count > 0 && (experts->used == 0 || experts->used > experts->count)) {
        settings_refuse(reader,
                        "each token would use %" PRIu32 " of %" PRIu32
                        " experts: the model's settings are damaged",
                        experts->used, experts->count);
    }
    if (experts->count * shape->layers > MAX_ALL_EXPERTS) {
        settings_refuse(reader,
                        "%" PRIu32 " layers of %" PRIu32 " experts are more than the limit of %u",
                        shape->layers, experts->count, MAX_ALL_EXPERTS);
    }
}

void design_complete(settings *reader, design *shape) {
    complete_heads(reader, shape);
    if (shape->ffn_width == 0) {
        shape->ffn_width = 4 * shape->width;
    }
    complete_experts(reader, shape);
    if (!reader->gguf_name && !shape->window_layer && !shape->delta.layer) {
        refuse_stray_window(reader, shape);
    }
    if (shape->positions == POSITIONS_ROTARY) {
        rope_read(reader, shape->head_size, shape->context, &shape->rope);
    }
    if (shape->local.rope.layer_type) {
        rope_read(reader, shape->local.head_size, shape->context, &shape->local.rope);
    }
    if (shape->positions == POSITIONS_ALIBI) {
        shape->alibi_bias = (float)settings_real(reader, settings_gguf(reader, KEY_ALIBI_BIAS),
                                                 ALIBI_USUAL_BIAS, 1, MOST_ALIBI_BIAS);
    } else {
        unsupported_unless(reader, settings_config(reader, "alibi"), 0);
    }
}
