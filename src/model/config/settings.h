/* Typed, range-checked access to config.json or GGUF metadata. The first error is kept, and later
 * calls still return usable values, so a caller checks `status` only once. */
#ifndef SNUG_MODEL_CONFIG_SETTINGS_H
#define SNUG_MODEL_CONFIG_SETTINGS_H

#include "base/arena.h"
#include "base/size.h"
#include "base/value.h"

/* The GGUF keys under "<architecture>." that Snug reads and writes. */
#define EACH_GGUF_KEY(X)                                                                           \
    X(KEY_LAYERS, "block_count")                                                                   \
    X(KEY_CONTEXT, "context_length")                                                               \
    X(KEY_WIDTH, "embedding_length")                                                               \
    X(KEY_OUTPUT_WIDTH, "embedding_length_out")                                                    \
    X(KEY_FFN_WIDTH, "feed_forward_length")                                                        \
    X(KEY_VOCABULARY, "vocab_size")                                                                \
    X(KEY_HEADS, "attention.head_count")                                                           \
    X(KEY_KV_HEADS, "attention.head_count_kv")                                                     \
    X(KEY_KEY_SIZE, "attention.key_length")                                                        \
    X(KEY_VALUE_SIZE, "attention.value_length")                                                    \
    X(KEY_OLLAMA_HEAD_SIZE, "attention.head_dim")                                                  \
    X(KEY_EPSILON, "attention.layer_norm_epsilon")                                                 \
    X(KEY_RMS_EPSILON, "attention.layer_norm_rms_epsilon")                                         \
    X(KEY_WINDOW, "attention.sliding_window")                                                      \
    X(KEY_WINDOW_PATTERN, "attention.sliding_window_pattern")                                      \
    X(KEY_ALIBI_BIAS, "attention.max_alibi_bias")                                                  \
    X(KEY_ROPE_COLUMNS, "rope.dimension_count")                                                    \
    X(KEY_ROPE_BASE, "rope.freq_base")                                                             \
    X(KEY_ROPE_SCALING, "rope.scaling.type")                                                       \
    X(KEY_ROPE_FACTOR, "rope.scaling.factor")                                                      \
    X(KEY_ROPE_OLD_FACTOR, "rope.scale_linear")                                                    \
    X(KEY_ROPE_MAGNITUDE, "rope.scaling.attn_factor")                                              \
    X(KEY_ROPE_ORIGINAL_CONTEXT, "rope.scaling.original_context_length")                           \
    X(KEY_YARN_MAGNITUDE, "rope.scaling.yarn_attn_factor")                                         \
    X(KEY_YARN_BETA_FAST, "rope.scaling.yarn_beta_fast")                                           \
    X(KEY_YARN_BETA_SLOW, "rope.scaling.yarn_beta_slow")                                           \
    X(KEY_YARN_TRUNCATE, "rope.scaling.yarn_truncate")                                             \
    X(KEY_EXPERTS, "expert_count")                                                                 \
    X(KEY_EXPERTS_USED, "expert_used_count")                                                       \
    X(KEY_EXPERT_WIDTH, "expert_feed_forward_length")                                              \
    X(KEY_OLLAMA_RENORMALISED, "norm_top_k_prob")                                                  \
    X(KEY_SHARED_EXPERT_WIDTH, "expert_shared_feed_forward_length")                                \
    X(KEY_MTP_LAYERS, "nextn_predict_layers")                                                      \
    X(KEY_EMBEDDING_SCALE, "embedding_scale")                                                      \
    X(KEY_RESIDUAL_SCALE, "residual_scale")                                                        \
    X(KEY_LOGIT_DIVISOR, "logit_scale")                                                            \
    X(KEY_ATTENTION_SCALE, "attention.scale")                                                      \
    X(KEY_ATTENTION_CAP, "attn_logit_softcapping")                                                 \
    X(KEY_LOGIT_CAP, "final_logit_softcapping")                                                    \
    X(KEY_ROPE_FINETUNED, "rope.scaling.finetuned")                                                \
    X(KEY_ROPE_SECTIONS, "rope.dimension_sections")                                                \
    X(KEY_LOCAL_ROPE_BASE, "rope.freq_base_swa")                                                   \
    X(KEY_LOCAL_ROPE_COLUMNS, "rope.dimension_count_swa")                                          \
    X(KEY_LOCAL_KEY_SIZE, "attention.key_length_swa")                                              \
    X(KEY_LOCAL_VALUE_SIZE, "attention.value_length_swa")                                          \
    X(KEY_KV_SHARED_LAYERS, "attention.shared_kv_layers")                                          \
    X(KEY_LAYER_INPUT_WIDTH, "embedding_length_per_layer_input")                                   \
    X(KEY_ATTENTION_PERIOD, "full_attention_interval")                                             \
    X(KEY_RECURRENT_LAYERS, "attention.recurrent_layers")                                          \
    X(KEY_DELTA_TAPS, "ssm.conv_kernel")                                                           \
    X(KEY_DELTA_KEY_SIZE, "ssm.state_size")                                                        \
    X(KEY_DELTA_KEY_HEADS, "ssm.group_count")                                                      \
    X(KEY_DELTA_VALUE_HEADS, "ssm.time_step_rank")                                                 \
    X(KEY_DELTA_VALUE_WIDTH, "ssm.inner_size")

#define GGUF_KEY_ID(id, name) id,
typedef enum GgufKey { EACH_GGUF_KEY(GGUF_KEY_ID) KEY_COUNT } GgufKey;

extern const char *const gguf_key_names[KEY_COUNT];

typedef struct SettingsReader {
    const Value *root;
    const Value *outer;    /* the whole config.json, where `root` is its text_config; else NULL */
    const char *gguf_name; /* the architecture that prefixes the keys; NULL for config.json */
    Arena *arena;
    snug_status status;
    snug_error *error;
    bool gguf_keys_read[KEY_COUNT];
    const char *beyond_gguf; /* a setting of this model that GGUF cannot store, or NULL */
} SettingsReader;

/* These build constant Values, for defaults that have the shape of config.json's objects. */
#define SETTING_REAL(name, number)                                                                 \
    { .key = (name), .kind = VALUE_REAL, .real = (number) }
#define SETTING_TEXT(name, text)                                                                   \
    { .key = (name), .kind = VALUE_STRING, .count = sizeof(text) - 1, .string = (text) }
#define SETTING_OBJECT(name, members)                                                              \
    { .key = (name), .kind = VALUE_OBJECT, .count = COUNT_OF(members), .items = (members) }

static inline bool settings_ok(const SettingsReader *reader) {
    return reader->status == SNUG_OK;
}

/* Records a SNUG_BAD_MODEL error with this message, unless an error is recorded already. */
void settings_refuse(SettingsReader *reader, const char *format, ...) PRINTF_LIKE(2);
/* Refuses with "<item> is <its value>, <complaint>". */
void settings_reject(SettingsReader *reader, const Value *item, const char *complaint, ...)
    PRINTF_LIKE(3);
void settings_out_of_memory(SettingsReader *reader);
/* Returns zeroed memory from the arena, or NULL after any error. */
void *settings_alloc(SettingsReader *reader, uint64_t bytes);

/* These lookups give NULL for an absent or null item, or a key of the format not being read.
 * `spellings` lists config.json keys, separated by spaces, or is NULL. The first present wins. */
const Value *settings_config(const SettingsReader *reader, const char *spellings);
const Value *settings_gguf(SettingsReader *reader, GgufKey key);
const Value *settings_either(SettingsReader *reader, const char *spellings, GgufKey key);
/* Like settings_either, but refuses a GGUF file that lacks the key. */
const Value *settings_essential(SettingsReader *reader, const char *spellings, GgufKey key);
/* Whether config.json says `null`, which for some keys is not the same as saying nothing. */
bool settings_is_null(const SettingsReader *reader, const char *key);

/* The next four return `fallback` for a NULL item, and refuse a wrong type or range. */
uint32_t settings_count(SettingsReader *reader, const Value *item, uint32_t fallback, uint32_t min,
                        uint32_t max);
double settings_real(SettingsReader *reader, const Value *item, double fallback, double min,
                     double max);
bool settings_flag(SettingsReader *reader, const Value *item, bool fallback);
const char *settings_text(SettingsReader *reader, const Value *item, const char *fallback);
/* Returns the items of a list that must have `length` of them, or NULL. */
const Value *settings_list(SettingsReader *reader, const Value *item, uint32_t length);

static inline bool settings_config_flag(SettingsReader *reader, const char *key, bool fallback) {
    return settings_flag(reader, settings_config(reader, key), fallback);
}

/* Reads a flag that only config.json has. Any value but `usual` sets `reader->beyond_gguf`. */
bool settings_option(SettingsReader *reader, const char *key, bool usual);

/* Whether `word`, in any letter case, is one of the space-separated `words`. */
bool word_listed(const char *words, const char *word);

/* Settings that Snug does not implement are refused, never ignored. This refuses `item` unless it
 * is NULL or equals `neutral`. False counts as 0, and so does an empty list. */
void settings_require_neutral(SettingsReader *reader, const Value *item, double neutral);

/* Refuses settings that Snug does not implement: in config.json a fixed list of keys, less
 * `own_keys` and `expert_keys`, and in GGUF any key that is set but unread. Call it last. */
void settings_refuse_unsupported(SettingsReader *reader, const char *own_keys,
                                 const char *expert_keys);

#endif
