#include "format/gguf/ollama_dialect.h"

#include "base/size.h"

#include <stdio.h>
#include <string.h>

#define MOST_ADDED_KEYS 8
#define KEY_BYTES 96
#define GEMMA3_1B_LAYERS 26
#define GEMMA3_ROPE_FACTOR 8

typedef struct translation {
    checkpoint *target;
    const char *architecture; /* which prefixes the keys that start with a dot here */
    value *settings, *items;
    bool out_of_memory;
} translation;

static void *unless_null(translation *work, void *memory) {
    work->out_of_memory |= memory == NULL;
    return memory;
}

static const char *spell(const translation *work, const char *key, char name[KEY_BYTES]) {
    (void)snprintf(name, KEY_BYTES, "%s%s", key[0] == '.' ? work->architecture : "", key);
    return name;
}

static const value *get(const translation *work, const char *key) {
    char name[KEY_BYTES];
    return value_get(work->target->settings, spell(work, key, name));
}

static void drop(translation *work, const char *key) {
    char name[KEY_BYTES];
    spell(work, key, name);
    uint32_t kept = 0;
    for (uint32_t i = 0; i < work->settings->count; i++) {
        if (strcmp(work->items[i].key, name) != 0) {
            work->items[kept++] = work->items[i];
        }
    }
    work->settings->count = kept;
}

static void set(translation *work, const char *key, value item) {
    char name[KEY_BYTES];
    spell(work, key, name);
    item.key = unless_null(work, arena_copy_text(&work->target->memory, name, strlen(name)));
    if (item.key != NULL) {
        drop(work, key);
        work->items[work->settings->count++] = item;
    }
}

static void set_if_absent(translation *work, const char *key, value item) {
    if (get(work, key) == NULL) {
        set(work, key, item);
    }
}

static void rename_key(translation *work, const char *from, const char *to) {
    const value *item = get(work, from);
    if (item != NULL) {
        set_if_absent(work, to, *item);
        drop(work, from);
    }
}

static value text(const char *string) {
    return (value){.kind = VALUE_STRING, .count = (uint32_t)strlen(string), .string = string};
}

static value real(double number) {
    return (value){.kind = VALUE_REAL, .real = number};
}

static int64_t integer(const value *item) {
    int64_t number;
    return value_as_integer(item, &number) ? number : -1;
}

/* The part of "blk.N.part" from its second dot on, or NULL. */
static const char *in_layer(const tensor *entry) {
    return strncmp(entry->name, "blk.", 4) == 0 ? strchr(entry->name + 4, '.') : NULL;
}

static void rename_tensors(translation *work, const char *from, const char *to) {
    checkpoint *target = work->target;
    for (tensor *entry = target->tensors; entry < target->tensors + target->tensor_count; entry++) {
        const char *part = in_layer(entry);
        if (part != NULL && strcmp(part, from) == 0) {
            const char *name =
                unless_null(work, arena_format(&target->memory, "%.*s%s", (int)(part - entry->name),
                                               entry->name, to));
            entry->name = name != NULL ? name : entry->name;
        }
    }
}

/* ---- The families ---- */

/* Ollama gives RoPE a head's share of the width, also where heads have a size of their own. */
static bool is_llama(const translation *work) {
    const int64_t size = integer(get(work, ".attention.head_dim"));
    const int64_t columns = integer(get(work, ".rope.dimension_count"));
    const int64_t heads = integer(get(work, ".attention.head_count"));
    return size > 0 && heads > 0 && columns != size &&
           columns == integer(get(work, ".embedding_length")) / heads;
}

static void translate_llama(translation *work) {
    drop(work, ".rope.dimension_count");
}

static bool is_gemma3(const translation *work) {
    return get(work, ".rope.local.freq_base") || get(work, ".mm.tokens_per_image") ||
           get(work, ".vision.block_count");
}

/* As in Ollama itself, the published sizes are known by their numbers of layers. */
static void translate_gemma3(translation *work) {
    rename_key(work, ".rope.global.freq_base", ".rope.freq_base");
    rename_key(work, ".rope.local.freq_base", ".rope.freq_base_swa");
    set_if_absent(work, ".rope.freq_base", real(1e6));
    set_if_absent(work, ".attention.layer_norm_rms_epsilon", real(1e-6));
    set_if_absent(work, "tokenizer.ggml.add_space_prefix", (value){.kind = VALUE_BOOL});
    const int64_t layers = integer(get(work, ".block_count"));
    if (layers == GEMMA3_1B_LAYERS) {
        drop(work, ".final_logit_softcapping");
    } else if ((layers == 34 || layers == 48 || layers == 62) &&
               !value_is_string(get(work, ".rope.scaling.type"), "yarn")) {
        set(work, ".rope.scaling.type", text("linear"));
        set(work, ".rope.scaling.factor", real(GEMMA3_ROPE_FACTOR));
    }
}

static bool is_gemma4(const translation *work) {
    return value_is_string(get(work, "tokenizer.ggml.model"), "llama") &&
           value_is_string(get(work, "tokenizer.ggml.pre"), "gemma4");
}

static void translate_gemma4(translation *work) {
    set(work, "tokenizer.ggml.model", text("gemma4"));
    rename_tensors(work, ".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale");
}

static bool is_qwen3_5(const translation *work) {
    return value_is_true(get(work, ".ssm.v_head_reordered")) ||
           (get(work, ".rope.mrope_interleaved") && !get(work, ".ssm.v_head_reordered"));
}

/* A list gives the recurrent layers no key heads. An uneven one stays, and is refused later. */
static void translate_key_heads(translation *work) {
    const value *list = get(work, ".attention.head_count_kv");
    if (list == NULL || list->kind != VALUE_ARRAY) {
        return;
    }
    value flags = {.kind = VALUE_ARRAY, .count = list->count};
    value *items =
        unless_null(work, arena_alloc(&work->target->memory, list->count * sizeof *items));
    int64_t heads = 0;
    for (uint32_t layer = 0; items != NULL && layer < list->count; layer++) {
        const int64_t own = integer(&list->items[layer]);
        if (own != 0 && heads != 0 && own != heads) {
            return;
        }
        heads = own != 0 ? own : heads;
        items[layer] = (value){.kind = VALUE_BOOL, .boolean = own == 0};
    }
    flags.items = items;
    set(work, ".attention.head_count_kv", (value){.kind = VALUE_INTEGER, .integer = heads});
    set(work, ".attention.recurrent_layers", flags);
}

static void translate_qwen3_5(translation *work) {
    static const char *const without_effect[] = {".ssm.v_head_reordered",   ".norm_top_k_prob",
                                                 ".mrope_sections",         ".rope.mrope_section",
                                                 ".rope.mrope_interleaved", ".image_token_id",
                                                 ".vision_start_token_id",  ".vision_end_token_id"};
    for (size_t i = 0; i < COUNT_OF(without_effect); i++) {
        drop(work, without_effect[i]);
    }
    if (integer(get(work, ".feed_forward_length")) == 0) {
        drop(work, ".feed_forward_length");
    }
    translate_key_heads(work);
    rename_tensors(work, ".ssm_dt", ".ssm_dt.bias");
}

static void translate_gpt_oss(translation *work) {
    const size_t length = strlen(work->architecture);
    for (value *item = work->items; item < work->items + work->settings->count; item++) {
        if (strncmp(item->key, work->architecture, length) == 0 && item->key[length] == '.') {
            const char *key = unless_null(
                work, arena_format(&work->target->memory, "gpt-oss%s", item->key + length));
            item->key = key != NULL ? key : item->key;
        }
    }
    work->architecture = "gpt-oss";
    set(work, "general.architecture", text(work->architecture));
    set_if_absent(work, ".rope.scaling.type", text("yarn"));
    set(work, "tokenizer.ggml.pre", text("gpt-4o"));
    rename_tensors(work, ".attn_out.weight", ".attn_output.weight");
    rename_tensors(work, ".attn_out.bias", ".attn_output.bias");
    rename_tensors(work, ".attn_sinks", ".attn_sinks.weight");
    rename_tensors(work, ".ffn_norm.weight", ".post_attention_norm.weight");
}

static const struct dialect {
    const char *architecture;
    bool (*is_spoken)(const translation *work); /* NULL if the name alone says so */
    void (*translate)(translation *work);
} dialects[] = {
    {"gemma3", is_gemma3, translate_gemma3},   {"gemma4", is_gemma4, translate_gemma4},
    {"qwen35", is_qwen3_5, translate_qwen3_5}, {"qwen35moe", is_qwen3_5, translate_qwen3_5},
    {"gptoss", NULL, translate_gpt_oss},       {"llama", is_llama, translate_llama},
};

/* Its first gpt-oss files interleave gate and up under the name that llama.cpp has for halves. */
static snug_status refuse_interleaved(const checkpoint *target, snug_error *error) {
    for (uint32_t i = 0; i < target->tensor_count; i++) {
        const char *part = in_layer(&target->tensors[i]);
        if (part != NULL && strcmp(part, ".ffn_gate_up_exps.weight") == 0) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s is in Ollama's first layout for gpt-oss, which is not supported; pull "
                        "it again, or use ggml-org's GGUF",
                        target->path);
        }
    }
    return SNUG_OK;
}

static snug_status translate(translation *work, const struct dialect *from, snug_error *error) {
    checkpoint *target = work->target;
    const value *stored = target->settings;
    work->settings = arena_alloc(&target->memory,
                                 ((uint64_t)stored->count + MOST_ADDED_KEYS + 1) * sizeof(value));
    if (work->settings == NULL) {
        return FAIL_MEMORY(target->memory.book, "a checkpoint's settings", error);
    }
    work->items = memcpy(work->settings + 1, stored->items, stored->count * sizeof(value));
    *work->settings = (value){.kind = VALUE_OBJECT, .count = stored->count, .items = work->items};
    target->settings = work->settings;
    from->translate(work);
    set(work, DIALECT_KEY, text("ollama"));
    if (work->out_of_memory) {
        return FAIL_MEMORY(target->memory.book, "a checkpoint's settings", error);
    }
    return from->translate == translate_gpt_oss ? refuse_interleaved(target, error) : SNUG_OK;
}

snug_status ollama_dialect_translate(checkpoint *target, snug_error *error) {
    const value *name = value_get(target->settings, "general.architecture");
    for (const struct dialect *from = dialects; from < dialects + COUNT_OF(dialects); from++) {
        translation work = {.target = target, .architecture = from->architecture};
        if (value_is_string(name, from->architecture) &&
            (from->is_spoken == NULL || from->is_spoken(&work))) {
            return translate(&work, from, error);
        }
    }
    return SNUG_OK;
}
