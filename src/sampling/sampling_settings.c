#include "sampling/sampling_settings.h"

#include <math.h>

#define GGUF_PREFIX "general.sampling."

enum { TEMPERATURE, TOP_K, TOP_P, MIN_P, REPEAT_PENALTY, REPEAT_WINDOW, PRESENCE, FREQUENCY };

typedef struct Setting {
    const char *gguf_key;
    const char *json_key; /* in generation_config.json, where `gguf_key`'s last part works too */
    size_t field;         /* the offset of an int32_t or a float in snug_generate_options */
    bool is_integer;
    double low, high;
} Setting;

#define FIELD(name) offsetof(snug_generate_options, name)

static const Setting known[SAMPLING_SETTING_COUNT] = {
    [TEMPERATURE] = {GGUF_PREFIX "temp", "temperature", FIELD(temperature), false, 0, 1e6},
    [TOP_K] = {GGUF_PREFIX "top_k", "top_k", FIELD(top_k), true, -1, INT32_MAX},
    [TOP_P] = {GGUF_PREFIX "top_p", "top_p", FIELD(top_p), false, 0, 1},
    [MIN_P] = {GGUF_PREFIX "min_p", "min_p", FIELD(min_p), false, 0, 1},
    [REPEAT_PENALTY] = {GGUF_PREFIX "penalty_repeat", "repetition_penalty", FIELD(repeat_penalty),
                        false, 1e-3, 1e6},
    [REPEAT_WINDOW] = {GGUF_PREFIX "penalty_last_n", "repeat_last_n", FIELD(repeat_window), true,
                       -1, INT32_MAX},
    [PRESENCE] = {GGUF_PREFIX "penalty_present", "presence_penalty", FIELD(presence_penalty), false,
                  -2, 2},
    [FREQUENCY] = {GGUF_PREFIX "penalty_freq", "frequency_penalty", FIELD(frequency_penalty), false,
                   -2, 2},
};

static Value pair_of(const Setting *row, double number) {
    return row->is_integer
               ? (Value){.key = row->gguf_key, .kind = VALUE_INTEGER, .integer = (int64_t)number}
               : (Value){.key = row->gguf_key, .kind = VALUE_REAL, .real = number};
}

static const Value *find(const Checkpoint *checkpoint, const Setting *row) {
    if (checkpoint->format == FORMAT_GGUF) {
        return value_get(checkpoint->settings, row->gguf_key);
    }
    const Value *found = value_get(checkpoint->generation, row->json_key);
    return found != NULL
               ? found
               : value_get(checkpoint->generation, row->gguf_key + sizeof GGUF_PREFIX - 1);
}

/* In transformers, do_sample=false is greedy, and repetition_penalty covers the whole sequence. */
static void follow_transformers(const Value *generation, Value *pairs) {
    const Value *samples = value_get(generation, "do_sample");
    if (samples != NULL && samples->kind == VALUE_BOOL && !samples->boolean) {
        pairs[TEMPERATURE] = pair_of(&known[TEMPERATURE], 0);
    }
    const Value *penalty = &pairs[REPEAT_PENALTY];
    if (value_get(generation, known[REPEAT_PENALTY].json_key) != NULL &&
        penalty->kind != VALUE_NULL && penalty->real != 1 &&
        pairs[REPEAT_WINDOW].kind == VALUE_NULL) {
        pairs[REPEAT_WINDOW] = pair_of(&known[REPEAT_WINDOW], -1);
    }
}

SamplingSettings sampling_settings_read(const Checkpoint *checkpoint) {
    SamplingSettings settings = {0};
    for (size_t i = 0; i < SAMPLING_SETTING_COUNT; i++) {
        const Setting *row = &known[i];
        const Value *stated = find(checkpoint, row);
        double number;
        int64_t whole;
        if (value_as_real(stated, &number) && number >= row->low && number <= row->high &&
            (!row->is_integer || value_as_integer(stated, &whole))) {
            /* vLLM turns top-k off with -1. */
            settings.pairs[i] = pair_of(row, i == TOP_K && number < 0 ? 0 : number);
        } else if (stated != NULL) {
            settings.unusable = stated->key;
        }
    }
    follow_transformers(checkpoint->generation, settings.pairs);
    return settings;
}

void sampling_settings_apply(const SamplingSettings *settings, snug_generate_options *options) {
    for (size_t i = 0; i < SAMPLING_SETTING_COUNT; i++) {
        const Value *pair = &settings->pairs[i];
        void *field = (char *)options + known[i].field;
        if (pair->kind == VALUE_INTEGER) {
            *(int32_t *)field = (int32_t)pair->integer;
        } else if (pair->kind == VALUE_REAL) {
            *(float *)field = (float)pair->real;
        }
    }
}

const Value *suppressed_tokens_find(const Checkpoint *checkpoint) {
    const Value *list = checkpoint->format == FORMAT_GGUF
                            ? value_get(checkpoint->settings, SUPPRESSED_TOKENS_KEY)
                            : value_get(checkpoint->generation, "suppress_tokens");
    return list != NULL && list->kind == VALUE_ARRAY && list->count > 0 ? list : NULL;
}

int32_t suppressed_token_id(const Value *item, uint32_t vocabulary) {
    int64_t id;
    return value_as_integer(item, &id) && id >= 0 && id < vocabulary ? (int32_t)id : -1;
}

void suppressed_tokens_mask(const Value *list, float *logits, uint32_t vocabulary) {
    for (uint32_t i = 0; list != NULL && i < list->count; i++) {
        const int32_t id = suppressed_token_id(&list->items[i], vocabulary);
        if (id >= 0) {
            logits[id] = -INFINITY;
        }
    }
}
