/* Typed, range-checked access to config.json or GGUF metadata. The first error is kept, and later
 * calls return their fallback, so a caller checks `status` only once. */
#ifndef SNUG_MODEL_CONFIG_SETTINGS_H
#define SNUG_MODEL_CONFIG_SETTINGS_H

#include "base/arena.h"
#include "base/size.h"
#include "base/value.h"

/* The GGUF keys under "<architecture>." that Snug reads and writes. */
typedef enum GgufKey {
    KEY_LAYERS,
    KEY_CONTEXT,
    KEY_WIDTH,
    KEY_FFN_WIDTH,
    KEY_VOCABULARY,
    KEY_HEADS,
    KEY_KV_HEADS,
    KEY_KEY_SIZE,
    KEY_VALUE_SIZE,
    KEY_OLLAMA_HEAD_SIZE,
    KEY_EPSILON,
    KEY_RMS_EPSILON,
    KEY_WINDOW,
    KEY_WINDOW_PATTERN,
    KEY_ALIBI_BIAS,
    KEY_ROPE_COLUMNS,
    KEY_ROPE_BASE,
    KEY_ROPE_SCALING,
    KEY_ROPE_FACTOR,
    KEY_ROPE_OLD_FACTOR,
    KEY_ROPE_MAGNITUDE,
    KEY_ROPE_ORIGINAL_CONTEXT,
    KEY_YARN_MAGNITUDE,
    KEY_YARN_BETA_FAST,
    KEY_YARN_BETA_SLOW,
    KEY_YARN_TRUNCATE,
    KEY_EXPERTS,
    KEY_EXPERTS_USED,
    KEY_EXPERT_WIDTH,
    KEY_OLLAMA_RENORMALISED,
    KEY_SHARED_EXPERT_WIDTH,
    KEY_MTP_LAYERS,
    KEY_EMBEDDING_SCALE,
    KEY_RESIDUAL_SCALE,
    KEY_LOGIT_DIVISOR,
    KEY_ATTENTION_SCALE,
    KEY_ATTENTION_CAP,
    KEY_LOGIT_CAP,
    KEY_ROPE_FINETUNED,
    KEY_ROPE_SECTIONS,
    KEY_LOCAL_ROPE_BASE,
    KEY_LOCAL_ROPE_COLUMNS,
    KEY_LOCAL_KEY_SIZE,
    KEY_LOCAL_VALUE_SIZE,
    KEY_KV_SHARED_LAYERS,
    KEY_LAYER_INPUT_WIDTH,
    KEY_ATTENTION_PERIOD,
    KEY_RECURRENT_LAYERS,
    KEY_DELTA_TAPS,
    KEY_DELTA_KEY_SIZE,
    KEY_DELTA_KEY_HEADS,
    KEY_DELTA_VALUE_HEADS,
    KEY_DELTA_VALUE_WIDTH,
    KEY_COUNT
} GgufKey;

const char *gguf_key_name(GgufKey key);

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

/* Lookups give NULL for an absent or null item, and for the other format's keys. `spellings` are
 * separated by spaces, the first one present wins, and NULL finds nothing. */
const Value *settings_config(const SettingsReader *reader, const char *spellings);
const Value *settings_gguf(SettingsReader *reader, GgufKey key);
const Value *settings_either(SettingsReader *reader, const char *spellings, GgufKey key);
/* Like settings_either, but GGUF, which has no defaults, must have the key. */
const Value *settings_essential(SettingsReader *reader, const char *spellings, GgufKey key);
/* Whether config.json says `null`, which for some keys is not the same as saying nothing. */
bool settings_is_null(const SettingsReader *reader, const char *key);

/* Conversions give `fallback` for a NULL item, and refuse another type or a value out of range. */
uint32_t settings_count(SettingsReader *reader, const Value *item, uint32_t fallback, uint32_t min,
                        uint32_t max);
double settings_real(SettingsReader *reader, const Value *item, double fallback, double min,
                     double max);
bool settings_flag(SettingsReader *reader, const Value *item, bool fallback);
const char *settings_text(SettingsReader *reader, const Value *item, const char *fallback);
/* Returns the items of a list that must have `length` of them, or NULL. */
const Value *settings_list(SettingsReader *reader, const Value *item, uint32_t length);

/* Reads a flag of config.json that GGUF has no key for. Any value but `usual` sets beyond_gguf. */
bool settings_option(SettingsReader *reader, const char *key, bool usual);

/* Whether `word`, in any letter case, is one of the space-separated `words`. */
bool word_listed(const char *words, const char *word);

/* Settings that change the arithmetic in ways that Snug does not implement are refused, never
 * ignored. This refuses `item` unless it is NULL or equals `neutral`. False counts as 0, and so
 * does an empty list. */
void settings_require_neutral(SettingsReader *reader, const Value *item, double neutral);

/* In config.json, this refuses the keys known to be such settings, except the architecture's
 * `own_keys`. In GGUF it refuses every key of the architecture that is set and has not been read,
 * so call it after reading the whole config. */
void settings_refuse_unsupported(SettingsReader *reader, const char *own_keys);

#endif
