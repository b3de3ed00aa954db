#include "model/config/unsupported.h"

#include <string.h>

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
/* These say nothing about the logits, or converters write them whether they apply or not. */
static const char *const gguf_keys_harmless =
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

void unsupported_unless(SettingsReader *reader, const Value *item, double neutral) {
    if (item && item->kind != VALUE_NULL && !equals(item, neutral)) {
        settings_reject(reader, item, "which is not supported");
    }
}

static void check_config_key(SettingsReader *reader, const Value *item) {
    if (word_listed(config_keys_off, item->key) ||
        (word_listed(config_keys_off_or_one, item->key) && !equals(item, 1))) {
        unsupported_unless(reader, item, 0);
    } else if (word_listed(config_keys_one, item->key)) {
        unsupported_unless(reader, item, 1);
    }
}

static bool was_read(const SettingsReader *reader, const char *name) {
    for (GgufKey key = 0; key < KEY_COUNT; key++) {
        if (reader->gguf_keys_read[key] && strcmp(name, gguf_key_name(key)) == 0) {
            return true;
        }
    }
    return false;
}

static bool is_for_other_media(const char *name) {
    return strncmp(name, "vision.", 7) == 0 || strncmp(name, "audio.", 6) == 0 ||
           strncmp(name, "mm.", 3) == 0;
}

static void check_gguf_key(SettingsReader *reader, const Value *item) {
    const size_t prefix = strlen(reader->gguf_name);
    if (strncmp(item->key, reader->gguf_name, prefix) != 0 || item->key[prefix] != '.') {
        return;
    }
    const char *name = item->key + prefix + 1;
    if (strcmp(name, "attention.causal") == 0) {
        unsupported_unless(reader, item, 1);
    } else if (!was_read(reader, name) && !is_for_other_media(name) &&
               !word_listed(gguf_keys_harmless, name) &&
               !(word_listed(gguf_keys_off_or_one, name) && equals(item, 1))) {
        unsupported_unless(reader, item, 0);
    }
}

void unsupported_check(SettingsReader *reader, const char *own_keys) {
    for (uint32_t i = 0; i < reader->root->count && settings_ok(reader); i++) {
        const Value *item = &reader->root->items[i];
        if (reader->gguf_name) {
            check_gguf_key(reader, item);
        } else if (!word_listed(own_keys, item->key)) {
            check_config_key(reader, item);
        }
    }
}
