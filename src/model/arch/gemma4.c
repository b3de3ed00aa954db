/* Gemma 4: Gemma 3 with wider heads in the layers without a window. The small models add an
 * embedding for each layer and let their last layers borrow caches; the large ones take keys for
 * values, and one has experts beside its FFN. */
#include "model/binding.h"
#include "model/blocks/blocks.h"
#include "model/config/unsupported.h"

#include <math.h>
#include <stdlib.h>

#define GLOBAL_HEAD_SIZE 512

static const value usual_full_rope[] = {SETTING_TEXT("rope_type", "proportional"),
                                        SETTING_REAL("partial_rotary_factor", 0.25)};
static const value usual_ropes[] = {SETTING_OBJECT(FULL_LAYER, usual_full_rope)};
static const value usual_rope = SETTING_OBJECT("rope_parameters", usual_ropes);

static const config_keys gemma4_keys = {LLAMA_KEYS,
                                        .activation = "hidden_activation",
                                        .experts = "num_experts",
                                        .experts_used = "top_k_experts",
                                        .expert_width =
                                            "moe_intermediate_size expert_intermediate_size",
                                        .listed_sizes = true};

/* ---- Settings ---- */

/* Takes one layer's size into `*size`, which is 0 until the first layer of that kind. */
static void agree(settings *reader, const value *source, uint32_t stated, uint32_t *size) {
    if (*size != 0 && *size != stated) {
        settings_reject(reader, source,
                        "in which layers of one type differ; that is not supported");
    }
    *size = stated;
}

/* A GGUF size that is a number, or a list in which the `special` layers have another. */
static void read_two_sizes(settings *reader, gguf_key key, uint32_t most,
                           bool (*special)(const design *, uint32_t), const design *shape,
                           uint32_t sizes[2]) {
    const value *item = settings_essential(reader, NULL, key);
    const bool listed = item && item->kind == VALUE_ARRAY;
    const value *items = listed ? settings_list(reader, item, shape->layers) : NULL;
    sizes[0] = sizes[1] = 0;
    for (uint32_t layer = 0; settings_ok(reader) && layer < shape->layers; layer++) {
        const uint32_t stated = settings_count(reader, items ? &items[layer] : item, 1, 1, most);
        agree(reader, item, stated, &sizes[special(shape, layer)]);
    }
}

static void read_gguf_sizes(settings *reader, design *shape) {
    uint32_t sizes[2];
    read_two_sizes(reader, KEY_FFN_WIDTH, MAX_WIDTH, design_borrows, shape, sizes);
    shape->ffn_width = sizes[0];
    shape->borrowing_ffn_width = sizes[1];
    read_two_sizes(reader, KEY_KV_HEADS, MAX_HEADS, design_has_window, shape, sizes);
    shape->kv_heads = sizes[0];
    shape->local.kv_heads = sizes[1];
    design_read_size(reader, NULL, KEY_LOCAL_KEY_SIZE, MAX_HEAD_SIZE, &shape->local.head_size);
    unsupported_unless(reader, settings_gguf(reader, KEY_LOCAL_VALUE_SIZE), shape->local.head_size);
    settings_essential(reader, NULL, KEY_WINDOW);
    settings_essential(reader, NULL, KEY_WINDOW_PATTERN);
    shape->keys_are_values = true;
}

/* The keys are layers' numbers, padded with zeros. */
static const value *find_overrides(settings *reader, const value *all, uint32_t layer) {
    for (uint32_t i = 0; i < all->count; i++) {
        const value *own = &all->items[i];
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

static void read_layer_overrides(settings *reader, const value *all, design *shape) {
    if (all->kind != VALUE_OBJECT || all->count > shape->layers) {
        settings_reject(reader, all,
                        "but must be an object with at most one member for each layer");
    }
    uint32_t sizes[2] = {0}, heads[2] = {0};
    for (uint32_t layer = 0; settings_ok(reader) && layer < shape->layers; layer++) {
        const value *own = find_overrides(reader, all, layer);
        const value *size = value_get(own, "head_dim"),
                    *count = value_get(own, "num_key_value_heads");
        const bool local = design_has_window(shape, layer);
        agree(reader, all, settings_count(reader, size, shape->head_size, 1, MAX_HEAD_SIZE),
              &sizes[local]);
        agree(reader, all, settings_count(reader, count, shape->kv_heads, 1, MAX_HEADS),
              &heads[local]);
    }
    shape->head_size = sizes[0];
    shape->kv_heads = heads[0];
    shape->local.head_size = sizes[1];
    shape->local.kv_heads = heads[1];
}

static void read_config_heads(settings *reader, design *shape) {
    shape->keys_are_values =
        settings_flag(reader, settings_config(reader, "attention_k_eq_v"), false);
    const value *overrides = settings_config(reader, "per_layer_config");
    if (overrides) {
        read_layer_overrides(reader, overrides, shape);
        return;
    }
    shape->local.head_size = shape->head_size;
    shape->local.kv_heads = shape->kv_heads;
    shape->head_size = settings_count(reader, settings_config(reader, "global_head_dim"),
                                      GLOBAL_HEAD_SIZE, 1, MAX_HEAD_SIZE);
    if (shape->keys_are_values) {
        const value *count = settings_config(reader, "num_global_key_value_heads");
        shape->kv_heads = settings_count(reader, count, shape->kv_heads, 1, MAX_HEADS);
    }
}

static void read_config_sizes(settings *reader, design *shape) {
    /* transformers takes the window off the last layer, whatever the settings say. */
    if (shape->window_layer) {
        shape->window_layer[shape->layers - 1] = false;
    }
    read_config_heads(reader, shape);
    const bool doubled =
        settings_flag(reader, settings_config(reader, "use_double_wide_mlp"), false);
    shape->borrowing_ffn_width = shape->ffn_width * (doubled ? 2 : 1);
    if (settings_flag(reader, settings_config(reader, "enable_moe_block"), false)) {
        design_require_experts(reader, shape);
    } else {
        shape->experts.count = 0;
    }
    const value *both_ways = settings_config(reader, "use_bidirectional_attention");
    if (!value_is_string(both_ways, "vision")) {
        unsupported_unless(reader, both_ways, 0);
    }
}

static void read_layer_inputs(settings *reader, design *shape) {
    const char *key = "hidden_size_per_layer_input";
    const uint32_t usual =
        reader->gguf_name || settings_is_null(reader, key) ? 0 : shape->layer_input_width;
    shape->layer_input_width =
        settings_count(reader, settings_either(reader, key, KEY_LAYER_INPUT_WIDTH), usual, 0,
                       MAX_WIDTH / shape->layers);
    if (reader->gguf_name || shape->layer_input_width == 0) {
        shape->layer_input_rows = shape->vocabulary;
        return;
    }
    const value *rows = settings_config(reader, "vocab_size_per_layer_input");
    shape->layer_input_rows =
        settings_count(reader, rows, (uint32_t)size_max(shape->layer_input_rows, shape->vocabulary),
                       shape->vocabulary, MAX_VOCABULARY);
    if (shape->layer_input_rows != shape->vocabulary) {
        reader->beyond_gguf = "vocab_size_per_layer_input";
    }
}

static void gemma4_read(settings *reader, design *shape) {
    gemma_read(reader, shape);
    const value *borrowing = settings_either(reader, "num_kv_shared_layers", KEY_BORROWING_LAYERS);
    shape->borrowing_layers = settings_count(reader, borrowing, 0, 0, shape->layers - 1);
    (reader->gguf_name ? read_gguf_sizes : read_config_sizes)(reader, shape);
    read_layer_inputs(reader, shape);
}

/* ---- Ops ---- */

/* Each layer's input, side by side: half from a table, and half from the token's embedding. */
static value_id layer_inputs(builder *b, value_id x) {
    const design *shape = &b->design;
    const uint32_t each = shape->layer_input_width, width = shape->layers * each;
    value_id projected = block_linear(b, x, ROLE_LAYER_INPUT_PROJECTION, width, false);
    projected = block_scale(b, projected, 1 / sqrtf((float)shape->width));
    projected = block_norm_runs(b, projected, ROLE_LAYER_INPUT_NORM, each);
    const embed_op lookup = {
        .table = bind_table(b, ROLE_LAYER_INPUT_TABLE, shape->layer_input_rows, width)};
    const value_id stored =
        builder_emit(b, (op){.kind = OP_EMBED, .embed = lookup}, NO_ID, NO_ID, NO_ID, width);
    const value_id sum = block_add(b, projected, block_scale(b, stored, sqrtf((float)each)));
    return block_scale(b, sum, sqrtf(0.5F));
}

static value_id add_layer_input(builder *b, value_id x, value_id inputs) {
    const uint32_t width = b->design.layer_input_width;
    const value_id own = block_split(b, inputs, (split_op){b->layer * width, width, width}, width);
    const value_id gate = block_linear(b, x, ROLE_LAYER_INPUT_GATE, width, false);
    const value_id gated = block_activate(b, b->design.activation, gate, own);
    const value_id change = block_linear(b, gated, ROLE_LAYER_INPUT_OUTPUT, b->design.width, false);
    return block_add_normed(b, x, change, ROLE_AFTER_LAYER_INPUT_NORM);
}

static value_id feed_forward(builder *b, value_id x) {
    const design *shape = &b->design;
    const uint32_t width =
        design_borrows(shape, b->layer) ? shape->borrowing_ffn_width : shape->ffn_width;
    value_id dense = block_gated(b, block_norm(b, x, ROLE_FFN_NORM), ROLE_GATE, width);
    if (shape->experts.count == 0) {
        return dense;
    }
    dense = block_norm(b, dense, ROLE_AFTER_DENSE_NORM);
    const value_id routed =
        block_scale(b, block_norm(b, x, ROLE_ROUTER_SCALE), 1 / sqrtf((float)shape->width));
    const value_id sparse = block_experts(b, block_norm(b, x, ROLE_EXPERTS_NORM), routed);
    return block_add_normed(b, dense, sparse, ROLE_AFTER_EXPERTS_NORM);
}

static void gemma4_build(builder *b) {
    value_id x = block_tokens(b, b->design.width);
    const value_id inputs = b->design.layer_input_width ? layer_inputs(b, x) : NO_ID;
    while (builder_next_layer(b)) {
        const value_id change = block_attention(b, block_norm(b, x, ROLE_ATTENTION_NORM));
        x = block_add_normed(b, x, change, ROLE_AFTER_ATTENTION_NORM);
        x = block_add_normed(b, x, feed_forward(b, x), ROLE_AFTER_FFN_NORM);
        x = inputs != NO_ID ? add_layer_input(b, x, inputs) : x;
        if (!builder_reads_gguf(b) || binding_exists(b, ROLE_LAYER_SCALE)) {
            x = block_scale_by(b, x, bind_vector(b, ROLE_LAYER_SCALE, 1), 1);
        }
    }
    block_head(b, block_norm(b, x, ROLE_FINAL_NORM));
}

/* llama.cpp borrows from the last two layers that have a cache, in a fixed order. */
static const char *gemma4_caveat(const design *shape) {
    const uint32_t own = shape->layers - shape->borrowing_layers;
    const bool usual =
        own >= 2 && design_has_window(shape, own - 2) && !design_has_window(shape, own - 1);
    return shape->borrowing_layers == 0 || usual
               ? NULL
               : "llama.cpp would share this model's keys and values between the wrong layers";
}

#define GEMMA4_DEFAULTS                                                                            \
    GEMMA_DEFAULTS, GEMMA_TWO_ROPES(&usual_rope),                                                  \
        .layers = 30, .vocabulary = 262144, .head_norms = true, .value_norms = true,               \
        .attention_scale = 1, .window_period = 6, .layer_input_rows = 262144,                      \
        .experts = {.renormalised = true, .scaled = true}

#define GEMMA4_PARTS                                                                               \
    .multimodal = true, .keys = &gemma4_keys,                                                      \
    .own_keys = OWN_GEMMA_KEYS " num_experts per_layer_config use_bidirectional_attention",        \
    .family_names = &llama_names, .names = &gemma_names,                                           \
    .gguf = {.name = "gemma4", .rope_divisors = true, .needs_divisors = true, .windows = true},    \
    .read = gemma4_read, .build = gemma4_build, .llama_cpp_caveat = gemma4_caveat

const architecture gemma4_architecture = {
    .name = "gemma4",
    .aliases = "gemma4_text",
    .defaults = {GEMMA4_DEFAULTS, .context = 131072, .window = 512, .layer_input_width = 256},
    GEMMA4_PARTS,
};

const architecture gemma4_unified_architecture = {
    .name = "gemma4_unified",
    .aliases = "gemma4_unified_text gemma4unified",
    .defaults = {GEMMA4_DEFAULTS, .context = 262144, .window = 1024},
    GEMMA4_PARTS,
};
