#include "model/config/settings.h"

#include "base/text_view.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define KEY_BYTES 96

#define GGUF_KEY_NAME(id, name) name,
const char *const gguf_key_names[KEY_COUNT] = {EACH_GGUF_KEY(GGUF_KEY_NAME)};

void settings_refuse(SettingsReader *reader, const char *format, ...) {
    if (!settings_ok(reader)) {
        return;
    }
    char message[sizeof reader->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    reader->status = FAIL(reader->error, SNUG_BAD_MODEL, "%s", message);
}

static void show_value(const Value *item, char *text, size_t capacity) {
    switch (item->kind) {
    case VALUE_NULL:
    case VALUE_OBJECT:
        snprintf(text, capacity, "%s", item->kind == VALUE_NULL ? "null" : "an object");
        break;
    case VALUE_BOOL:
        snprintf(text, capacity, "%s", item->boolean ? "true" : "false");
        break;
    case VALUE_INTEGER:
        snprintf(text, capacity, "%" PRId64, item->integer);
        break;
    case VALUE_REAL:
        snprintf(text, capacity, "%g", item->real);
        break;
    case VALUE_STRING:
        snprintf(text, capacity, "\"%.80s\"", item->string);
        break;
    case VALUE_ARRAY:
    case VALUE_STORED_ARRAY:
        snprintf(text, capacity, "a list of %" PRIu32, item->count);
        break;
    }
}

void settings_reject(SettingsReader *reader, const Value *item, const char *complaint, ...) {
    char shown[KEY_BYTES], reason[400];
    show_value(item, shown, sizeof shown);
    va_list arguments;
    va_start(arguments, complaint);
    vsnprintf(reason, sizeof reason, complaint, arguments);
    va_end(arguments);
    settings_refuse(reader, "%.200s in %s is %s, %s", item->key,
                    reader->gguf_name ? "the GGUF metadata" : "config.json", shown, reason);
}

void settings_out_of_memory(SettingsReader *reader) {
    if (settings_ok(reader)) {
        reader->status =
            FAIL_MEMORY(reader->arena->ledger, "the model's description", reader->error);
    }
}

void *settings_alloc(SettingsReader *reader, uint64_t bytes) {
    void *memory = settings_ok(reader) ? arena_alloc(reader->arena, bytes) : NULL;
    if (!memory) {
        settings_out_of_memory(reader);
    }
    return memory;
}

/* Copies the first word of `*words` and steps past it. */
static bool next_word(const char **words, char word[KEY_BYTES]) {
    if (!*words || !**words) {
        return false;
    }
    const size_t length = strcspn(*words, " ");
    snprintf(word, KEY_BYTES, "%.*s", (int)length, *words);
    *words += length + strspn(*words + length, " ");
    return true;
}

bool word_listed(const char *words, const char *word) {
    char listed[KEY_BYTES];
    while (next_word(&words, listed)) {
        if (strcasecmp(listed, word) == 0) {
            return true;
        }
    }
    return false;
}

const Value *settings_config(const SettingsReader *reader, const char *spellings) {
    char key[KEY_BYTES];
    while (!reader->gguf_name && next_word(&spellings, key)) {
        const Value *item = value_get(reader->root, key);
        if (item) {
            return item;
        }
    }
    return NULL;
}

const Value *settings_gguf(SettingsReader *reader, GgufKey key) {
    if (!reader->gguf_name) {
        return NULL;
    }
    char name[KEY_BYTES];
    snprintf(name, sizeof name, "%s.%s", reader->gguf_name, gguf_key_names[key]);
    reader->gguf_keys_read[key] = true;
    return value_get(reader->root, name);
}

const Value *settings_either(SettingsReader *reader, const char *spellings, GgufKey key) {
    return reader->gguf_name ? settings_gguf(reader, key) : settings_config(reader, spellings);
}

const Value *settings_essential(SettingsReader *reader, const char *spellings, GgufKey key) {
    const Value *item = settings_either(reader, spellings, key);
    if (!item && reader->gguf_name) {
        settings_refuse(reader, "the GGUF metadata lacks %s.%s: convert the model again",
                        reader->gguf_name, gguf_key_names[key]);
    }
    return item;
}

bool settings_is_null(const SettingsReader *reader, const char *key) {
    if (!key || value_get(reader->root, key)) {
        return false;
    }
    for (uint32_t i = 0; i < reader->root->count; i++) {
        if (strcmp(reader->root->items[i].key, key) == 0) {
            return true;
        }
    }
    return false;
}

uint32_t settings_count(SettingsReader *reader, const Value *item, uint32_t fallback, uint32_t min,
                        uint32_t max) {
    int64_t number;
    if (value_as_integer(item, &number) && number >= min && number <= max) {
        return (uint32_t)number;
    }
    if (item) {
        settings_reject(reader, item, "but must be a whole number from %" PRIu32 " to %" PRIu32,
                        min, max);
    }
    return fallback;
}

double settings_real(SettingsReader *reader, const Value *item, double fallback, double min,
                     double max) {
    double number;
    if (value_as_real(item, &number) && number >= min && number <= max) {
        return number;
    }
    if (item) {
        settings_reject(reader, item, "but must be a number from %g to %g", min, max);
    }
    return fallback;
}

bool settings_flag(SettingsReader *reader, const Value *item, bool fallback) {
    if (!item) {
        return fallback;
    }
    if (item->kind == VALUE_BOOL) {
        return item->boolean;
    }
    if (item->kind == VALUE_INTEGER && (item->integer == 0 || item->integer == 1)) {
        return item->integer == 1;
    }
    settings_reject(reader, item, "but must be true or false");
    return fallback;
}

const char *settings_text(SettingsReader *reader, const Value *item, const char *fallback) {
    const char *text = value_as_string(item);
    if (item && !text) {
        settings_reject(reader, item, "but must be a string");
    }
    return text ? text : fallback;
}

const Value *settings_list(SettingsReader *reader, const Value *item, uint32_t length) {
    if (item && (item->kind != VALUE_ARRAY || item->count != length)) {
        settings_reject(reader, item, "but must be a list of %" PRIu32, length);
        return NULL;
    }
    /* Each item is copied and given the list's key, so that a message about it names the list. */
    Value *items = item ? settings_alloc(reader, length * sizeof *items) : NULL;
    for (uint32_t i = 0; items && i < length; i++) {
        items[i] = item->items[i];
        items[i].key = item->key;
    }
    return items;
}

bool settings_option(SettingsReader *reader, const char *key, bool usual) {
    const bool chosen = settings_config_flag(reader, key, usual);
    if (chosen != usual) {
        reader->beyond_gguf = key;
    }
    return chosen;
}

/* ---- Settings that Snug does not implement ---- */

static const char *const config_keys_off =
    "attn_logit_softcapping final_logit_softcapping clip_qkv add_cross_attention "
    "is_encoder_decoder use_bidirectional_attention pruned_heads per_layer_config rope_interleaved "
    "no_rope_layers attention_chunk_size llama_4_scaling use_qk_norm qk_layernorm "
    "attention_multiplier query_pre_attn_scalar scale_depth";
static const char *const config_keys_off_or_one = "num_experts num_local_experts n_routed_experts";
static const char *const config_keys_one =
    "is_causal embedding_multiplier residual_multiplier logits_scaling logit_scale scale_emb";

static const char *const gguf_keys_off_or_one =
    "logit_scale embedding_scale residual_scale rope.scaling.yarn_ext_factor";
/* These keys do not affect the logits, or converters write them whether or not they apply. */
static const char *const gguf_keys_ignorable =
    "vocab_size tensor_data_layout pooling_type rope.scaling.finetuned rope.dimension_count "
    "rope.freq_base attention.layer_norm_epsilon attention.layer_norm_rms_epsilon "
    "expert_used_count expert_feed_forward_length";

static bool equals(const Value *item, double expected) {
    double number;
    if (value_as_real(item, &number)) {
        return number == expected;
    }
    if (item->kind == VALUE_BOOL) {
        return item->boolean == (expected != 0);
    }
    return item->count == 0 && expected == 0;
}

void settings_require_neutral(SettingsReader *reader, const Value *item, double neutral) {
    if (item && item->kind != VALUE_NULL && !equals(item, neutral)) {
        settings_reject(reader, item, "which is not supported");
    }
}

static void check_config_key(SettingsReader *reader, const Value *item) {
    if (word_listed(config_keys_off, item->key) ||
        (word_listed(config_keys_off_or_one, item->key) && !equals(item, 1))) {
        settings_require_neutral(reader, item, 0);
    } else if (word_listed(config_keys_one, item->key)) {
        settings_require_neutral(reader, item, 1);
    }
}

static bool was_read(const SettingsReader *reader, const char *name) {
    for (GgufKey key = 0; key < KEY_COUNT; key++) {
        if (reader->gguf_keys_read[key] && strcmp(name, gguf_key_names[key]) == 0) {
            return true;
        }
    }
    return false;
}

static void check_gguf_key(SettingsReader *reader, const Value *item) {
    const size_t prefix = strlen(reader->gguf_name);
    if (strncmp(item->key, reader->gguf_name, prefix) != 0 || item->key[prefix] != '.') {
        return;
    }
    const char *name = item->key + prefix + 1;
    const bool for_other_media =
        starts_with(name, "vision.") || starts_with(name, "audio.") || starts_with(name, "mm.");
    if (strcmp(name, "attention.causal") == 0) {
        settings_require_neutral(reader, item, 1);
    } else if (!was_read(reader, name) && !for_other_media &&
               !word_listed(gguf_keys_ignorable, name) &&
               !(word_listed(gguf_keys_off_or_one, name) && equals(item, 1))) {
        settings_require_neutral(reader, item, 0);
    }
}

void settings_refuse_unsupported(SettingsReader *reader, const char *own_keys,
                                 const char *expert_keys) {
    for (uint32_t i = 0; i < reader->root->count && settings_ok(reader); i++) {
        const Value *item = &reader->root->items[i];
        if (reader->gguf_name) {
            check_gguf_key(reader, item);
        } else if (!word_listed(own_keys, item->key) && !word_listed(expert_keys, item->key)) {
            check_config_key(reader, item);
        }
    }
}
