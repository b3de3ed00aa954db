#include "sampling/sampling_settings.h"

#define GGUF_PREFIX "general.sampling."

enum { TEMPERATURE, TOP_K, TOP_P, MIN_P, REPEAT_PENALTY, REPEAT_WINDOW, PRESENCE, FREQUENCY };

typedef struct Setting {
    const char *gguf_key;
    const char *json_key; /* the GGUF key's last part works too, as in llama.cpp's converter */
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

static Value pair_of(const Setting *setting, double number) {
    return setting->is_integer
               ? (Value){.key = setting->gguf_key,
                         .kind = VALUE_INTEGER,
                         .integer = (int64_t)number}
               : (Value){.key = setting->gguf_key, .kind = VALUE_REAL, .real = number};
}

static const Value *find(const Checkpoint *checkpoint, const Setting *setting) {
    if (checkpoint->format == FORMAT_GGUF) {
        return value_get(checkpoint->settings, setting->gguf_key);
    }
    const Value *found = value_get(checkpoint->generation, setting->json_key);
    return found != NULL
               ? found
               : value_get(checkpoint->generation, setting->gguf_key + sizeof GGUF_PREFIX - 1);
}

/* Follows transformers: do_sample=false means greedy, and repetition_penalty covers the whole
 * sequence. */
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
        const Setting *setting = &known[i];
        const Value *stated = find(checkpoint, setting);
        double number;
        int64_t whole;
        if (value_as_real(stated, &number) && number >= setting->low && number <= setting->high &&
            (!setting->is_integer || value_as_integer(stated, &whole))) {
            /* vLLM turns top-k off with -1. */
            settings.pairs[i] = pair_of(setting, i == TOP_K && number < 0 ? 0 : number);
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
