/* Ollama's converter wrote Llama, Gemma 3, Gemma 4, Qwen3.5 and gpt-oss with other keys and tensor
 * names than llama.cpp's. This module translates them, so other code sees only llama.cpp's. */
#include "base/size.h"
#include "format/gguf/gguf.h"

#include <stdio.h>
#include <string.h>

#define MAX_ADDED_KEYS 8
#define KEY_BYTES 96
#define GEMMA3_1B_LAYERS 26
#define GEMMA3_ROPE_FACTOR 8

typedef struct Translation {
    Checkpoint *checkpoint;
    const char *architecture; /* full_key puts this before a key that starts with a dot */
    Value *settings, *items;
    bool out_of_memory;
} Translation;

/* Notes a failed allocation, which is reported once the translation has ended. */
static bool is_allocated(Translation *translation, const void *memory) {
    translation->out_of_memory |= memory == NULL;
    return memory != NULL;
}

static const char *full_key(const Translation *translation, const char *key, char name[KEY_BYTES]) {
    (void)snprintf(name, KEY_BYTES, "%s%s", key[0] == '.' ? translation->architecture : "", key);
    return name;
}

static const Value *get(const Translation *translation, const char *key) {
    char name[KEY_BYTES];
    return value_get(translation->checkpoint->settings, full_key(translation, key, name));
}

static void drop(Translation *translation, const char *key) {
    char name[KEY_BYTES];
    full_key(translation, key, name);
    uint32_t kept = 0;
    for (uint32_t i = 0; i < translation->settings->count; i++) {
        if (strcmp(translation->items[i].key, name) != 0) {
            translation->items[kept++] = translation->items[i];
        }
    }
    translation->settings->count = kept;
}

static void set(Translation *translation, const char *key, Value item) {
    char name[KEY_BYTES];
    full_key(translation, key, name);
    item.key = arena_copy_text(&translation->checkpoint->arena, name, strlen(name));
    if (is_allocated(translation, item.key)) {
        drop(translation, key);
        translation->items[translation->settings->count++] = item;
    }
}

static void set_if_absent(Translation *translation, const char *key, Value item) {
    if (get(translation, key) == NULL) {
        set(translation, key, item);
    }
}

static void rename_key(Translation *translation, const char *from, const char *to) {
    const Value *item = get(translation, from);
    if (item != NULL) {
        set_if_absent(translation, to, *item);
        drop(translation, from);
    }
}

static Value text(const char *string) {
    return (Value){.kind = VALUE_STRING, .count = (uint32_t)strlen(string), .string = string};
}

static Value real(double number) {
    return (Value){.kind = VALUE_REAL, .real = number};
}

static int64_t integer(const Value *item) {
    int64_t number;
    return value_as_integer(item, &number) ? number : -1;
}

/* Returns ".part" for a tensor named "blk.N.part", and NULL for a tensor outside the layers. */
static const char *in_layer(const Tensor *tensor) {
    return starts_with(tensor->name, "blk.") ? strchr(tensor->name + 4, '.') : NULL;
}

static void rename_tensors(Translation *translation, const char *from, const char *to) {
    Checkpoint *checkpoint = translation->checkpoint;
    for (uint32_t i = 0; i < checkpoint->tensor_count; i++) {
        Tensor *tensor = &checkpoint->tensors[i];
        const char *part = in_layer(tensor);
        if (part != NULL && strcmp(part, from) == 0) {
            const int length = (int)(part - tensor->name);
            const char *name = arena_format(&checkpoint->arena, "%.*s%s", length, tensor->name, to);
            tensor->name = is_allocated(translation, name) ? name : tensor->name;
        }
    }
}

/* Detects an Ollama file whose RoPE dimension is width / heads, but whose head size differs. */
static bool is_llama(const Translation *translation) {
    const int64_t size = integer(get(translation, ".attention.head_dim"));
    const int64_t columns = integer(get(translation, ".rope.dimension_count"));
    const int64_t heads = integer(get(translation, ".attention.head_count"));
    return size > 0 && heads > 0 && columns != size &&
           columns == integer(get(translation, ".embedding_length")) / heads;
}

static void translate_llama(Translation *translation) {
    drop(translation, ".rope.dimension_count");
}

static bool is_gemma3(const Translation *translation) {
    return get(translation, ".rope.local.freq_base") || get(translation, ".mm.tokens_per_image") ||
           get(translation, ".vision.block_count");
}

/* As in Ollama, the layer count gives Gemma 3's size: 34, 48 and 62 mean 4B, 12B and 27B. */
static void translate_gemma3(Translation *translation) {
    rename_key(translation, ".rope.global.freq_base", ".rope.freq_base");
    rename_key(translation, ".rope.local.freq_base", ".rope.freq_base_swa");
    set_if_absent(translation, ".rope.freq_base", real(1e6));
    set_if_absent(translation, ".attention.layer_norm_rms_epsilon", real(1e-6));
    set_if_absent(translation, "tokenizer.ggml.add_space_prefix", (Value){.kind = VALUE_BOOL});
    const int64_t layers = integer(get(translation, ".block_count"));
    if (layers == GEMMA3_1B_LAYERS) {
        drop(translation, ".final_logit_softcapping");
    } else if ((layers == 34 || layers == 48 || layers == 62) &&
               !value_is_string(get(translation, ".rope.scaling.type"), "yarn")) {
        set(translation, ".rope.scaling.type", text("linear"));
        set(translation, ".rope.scaling.factor", real(GEMMA3_ROPE_FACTOR));
    }
}

static bool is_gemma4(const Translation *translation) {
    return value_is_string(get(translation, "tokenizer.ggml.model"), "llama") &&
           value_is_string(get(translation, "tokenizer.ggml.pre"), "gemma4");
}

static void translate_gemma4(Translation *translation) {
    set(translation, "tokenizer.ggml.model", text("gemma4"));
    rename_tensors(translation, ".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale");
}

static bool is_qwen3_5(const Translation *translation) {
    return value_is_true(get(translation, ".ssm.v_head_reordered")) ||
           (get(translation, ".rope.mrope_interleaved") &&
            !get(translation, ".ssm.v_head_reordered"));
}

/* Ollama lists KV heads by layer, with 0 for a recurrent layer. A list whose attention layers
 * differ is left as it is, and is refused later. */
static void translate_key_heads(Translation *translation) {
    const Value *list = get(translation, ".attention.head_count_kv");
    if (list == NULL || list->kind != VALUE_ARRAY) {
        return;
    }
    Value *items = arena_alloc(&translation->checkpoint->arena, list->count * sizeof *items);
    const Value flags = {.kind = VALUE_ARRAY, .count = list->count, .items = items};
    int64_t heads = 0;
    for (uint32_t layer = 0; is_allocated(translation, items) && layer < list->count; layer++) {
        const int64_t own = integer(&list->items[layer]);
        if (own != 0 && heads != 0 && own != heads) {
            return;
        }
        heads = own != 0 ? own : heads;
        items[layer] = (Value){.kind = VALUE_BOOL, .boolean = own == 0};
    }
    set(translation, ".attention.head_count_kv", (Value){.kind = VALUE_INTEGER, .integer = heads});
    set(translation, ".attention.recurrent_layers", flags);
}

static void translate_qwen3_5(Translation *translation) {
    static const char *const without_effect[] = {".ssm.v_head_reordered",   ".norm_top_k_prob",
                                                 ".mrope_sections",         ".rope.mrope_section",
                                                 ".rope.mrope_interleaved", ".image_token_id",
                                                 ".vision_start_token_id",  ".vision_end_token_id"};
    for (size_t i = 0; i < COUNT_OF(without_effect); i++) {
        drop(translation, without_effect[i]);
    }
    if (integer(get(translation, ".feed_forward_length")) == 0) {
        drop(translation, ".feed_forward_length");
    }
    translate_key_heads(translation);
    rename_tensors(translation, ".ssm_dt", ".ssm_dt.bias");
}

static void translate_gpt_oss(Translation *translation) {
    Arena *arena = &translation->checkpoint->arena;
    for (uint32_t i = 0; i < translation->settings->count; i++) {
        Value *item = &translation->items[i];
        if (starts_with(item->key, "gptoss.")) {
            const char *key = arena_format(arena, "gpt-oss%s", strchr(item->key, '.'));
            item->key = is_allocated(translation, key) ? key : item->key;
        }
    }
    translation->architecture = "gpt-oss";
    set(translation, "general.architecture", text(translation->architecture));
    set_if_absent(translation, ".rope.scaling.type", text("yarn"));
    set(translation, "tokenizer.ggml.pre", text("gpt-4o"));
    rename_tensors(translation, ".attn_out.weight", ".attn_output.weight");
    rename_tensors(translation, ".attn_out.bias", ".attn_output.bias");
    rename_tensors(translation, ".attn_sinks", ".attn_sinks.weight");
    rename_tensors(translation, ".ffn_norm.weight", ".post_attention_norm.weight");
}

static const struct FamilyRule {
    const char *architecture;
    bool (*detect)(const Translation *translation); /* NULL if the architecture's name suffices */
    void (*translate)(Translation *translation);
} family_rules[] = {
    {"gemma3", is_gemma3, translate_gemma3},   {"gemma4", is_gemma4, translate_gemma4},
    {"qwen35", is_qwen3_5, translate_qwen3_5}, {"qwen35moe", is_qwen3_5, translate_qwen3_5},
    {"gptoss", NULL, translate_gpt_oss},       {"llama", is_llama, translate_llama},
};

/* Ollama's first gpt-oss files interleave gate and up, under the name that llama.cpp uses for a
 * tensor with gate and up in two halves. */
static snug_status refuse_interleaved(const Checkpoint *checkpoint, snug_error *error) {
    for (uint32_t i = 0; i < checkpoint->tensor_count; i++) {
        const char *part = in_layer(&checkpoint->tensors[i]);
        if (part != NULL && strcmp(part, ".ffn_gate_up_exps.weight") == 0) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s is in Ollama's first layout for gpt-oss, which is not supported; pull "
                        "it again, or use ggml-org's GGUF",
                        checkpoint->path);
        }
    }
    return SNUG_OK;
}

static void translate(Translation *translation, const struct FamilyRule *rule) {
    Checkpoint *checkpoint = translation->checkpoint;
    const Value *stored = checkpoint->settings;
    const uint64_t capacity = (uint64_t)stored->count + MAX_ADDED_KEYS;
    Value *root = arena_alloc(&checkpoint->arena, (1 + capacity) * sizeof *root);
    if (is_allocated(translation, root)) {
        translation->items = memcpy(root + 1, stored->items, stored->count * sizeof *root);
        *root = (Value){.kind = VALUE_OBJECT, .count = stored->count, .items = translation->items};
        checkpoint->settings = translation->settings = root;
        rule->translate(translation);
        set(translation, TRANSLATED_FROM_KEY, text("ollama"));
    }
}

snug_status ollama_translate(Checkpoint *checkpoint, snug_error *error) {
    const Value *name = value_get(checkpoint->settings, "general.architecture");
    Translation translation = {.checkpoint = checkpoint, .architecture = value_as_string(name)};
    for (size_t i = 0; i < COUNT_OF(family_rules); i++) {
        if (value_is_string(name, family_rules[i].architecture) &&
            (family_rules[i].detect == NULL || family_rules[i].detect(&translation))) {
            translate(&translation, &family_rules[i]);
        }
    }
    if (translation.out_of_memory) {
        return FAIL_MEMORY(checkpoint->arena.ledger, "a checkpoint's settings", error);
    }
    return value_is_string(name, "gptoss") ? refuse_interleaved(checkpoint, error) : SNUG_OK;
}
