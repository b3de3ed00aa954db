#include "model/export_keys.h"

#include <string.h>

typedef struct Exporter {
    Builder *builder;
    const char **caveat;
    Value *keys;
    uint32_t key_count;
} Exporter;

static void put(Exporter *exporter, GgufKey key, Value item) {
    SettingsReader *reader = &exporter->builder->settings;
    item.key = arena_format(reader->arena, "%s.%s", exporter->builder->architecture->gguf.name,
                            gguf_key_name(key));
    if (!item.key) {
        settings_out_of_memory(reader);
    }
    exporter->keys[exporter->key_count++] = item;
}

static void put_count(Exporter *exporter, GgufKey key, uint32_t count) {
    put(exporter, key, (Value){.kind = VALUE_INTEGER, .integer = count});
}

static void put_real(Exporter *exporter, GgufKey key, double real) {
    put(exporter, key, (Value){.kind = VALUE_REAL, .real = real});
}

static Value text_value(const char *key, const char *text) {
    return (Value){
        .key = key, .kind = VALUE_STRING, .count = (uint32_t)strlen(text), .string = text};
}

static void put_nonzero(Exporter *exporter, GgufKey key, double real) {
    if (real != 0) {
        put_real(exporter, key, real);
    }
}

typedef bool LayerTest(const ModelConfig *config, uint32_t layer);

/* Puts `special` for the layers that pass the test, and `usual` for the others. */
static void put_by_layer(Exporter *exporter, GgufKey key, LayerTest *test, Value usual,
                         Value special) {
    const ModelConfig *config = &exporter->builder->config;
    Value *items = settings_alloc(&exporter->builder->settings, config->layers * sizeof *items);
    for (uint32_t layer = 0; items && layer < config->layers; layer++) {
        items[layer] = test(config, layer) ? special : usual;
    }
    put(exporter, key, (Value){.kind = VALUE_ARRAY, .count = config->layers, .items = items});
}

static void put_flags(Exporter *exporter, GgufKey key, LayerTest *test) {
    put_by_layer(exporter, key, test, (Value){.kind = VALUE_BOOL},
                 (Value){.kind = VALUE_BOOL, .boolean = true});
}

static void put_two_counts(Exporter *exporter, GgufKey key, LayerTest *test, uint32_t usual,
                           uint32_t special) {
    if (special == 0 || special == usual) {
        put_count(exporter, key, usual);
    } else {
        put_by_layer(exporter, key, test, (Value){.kind = VALUE_INTEGER, .integer = usual},
                     (Value){.kind = VALUE_INTEGER, .integer = special});
    }
}

/* n if just every nth layer fails the test, or else 0. If none fails, n is past the last. */
static uint32_t find_period(const ModelConfig *config, LayerTest *test) {
    uint32_t period = 1;
    while (period <= config->layers && test(config, period - 1)) {
        period++;
    }
    for (uint32_t layer = 0; layer < config->layers; layer++) {
        if (test(config, layer) != ((layer + 1) % period != 0)) {
            return 0;
        }
    }
    return period;
}

static void put_window(Exporter *exporter) {
    const ModelConfig *config = &exporter->builder->config;
    const Architecture *architecture = exporter->builder->architecture;
    const uint32_t period = find_period(config, config_has_window);
    if (architecture->gguf.windows) {
        put_count(exporter, KEY_WINDOW, config->window);
        if (architecture->keys->listed_sizes || period == 0) {
            put_flags(exporter, KEY_WINDOW_PATTERN, config_has_window);
        } else {
            put_count(exporter, KEY_WINDOW_PATTERN, period);
        }
        if (!architecture->keys->listed_sizes && period == 0) {
            *exporter->caveat = "llama.cpp ignores which of this model's layers have the window";
        }
    } else if (period != 1) {
        put_count(exporter, KEY_WINDOW, config->window);
        if (period <= config->layers) {
            put_flags(exporter, KEY_WINDOW_PATTERN, config_has_window);
        }
        if (config->window < config->context) {
            *exporter->caveat =
                "llama.cpp ignores this model's sliding window, so its answers will "
                "differ on texts that are longer than the window";
        }
    }
}

static void put_sections(Exporter *exporter) {
    const uint32_t axes = COUNT_OF(exporter->builder->config.rope.sections);
    Value *items = settings_alloc(&exporter->builder->settings, (axes + 1) * sizeof *items);
    for (uint32_t i = 0; items && i <= axes; i++) {
        items[i] = (Value){.kind = VALUE_INTEGER,
                           .integer = i < axes ? exporter->builder->config.rope.sections[i] : 0};
    }
    put(exporter, KEY_ROPE_SECTIONS,
        (Value){.kind = VALUE_ARRAY, .count = axes + 1, .items = items});
}

static void put_rope(Exporter *exporter) {
    const RopeSettings *rope = &exporter->builder->config.rope;
    const bool yarn = rope->scaling == ROPE_YARN;
    put_count(exporter, KEY_ROPE_COLUMNS, 2 * rope->pairs);
    put_real(exporter, KEY_ROPE_BASE, rope->base);
    if (yarn || rope->scaling == ROPE_LINEAR) {
        put(exporter, KEY_ROPE_SCALING, text_value(NULL, yarn ? "yarn" : "linear"));
        put_real(exporter, KEY_ROPE_FACTOR, rope->factor);
    }
    if (yarn || exporter->builder->graph->extended_after) {
        put_count(exporter, KEY_ROPE_ORIGINAL_CONTEXT, rope->original_context);
    }
    /* Readers apply YaRN's usual magnitude themselves. */
    const double magnitude = rope->magnitude / (yarn ? yarn_magnitude(rope->factor, 1) : 1);
    if (magnitude != 1) {
        put_real(exporter, KEY_ROPE_MAGNITUDE, magnitude);
    }
    if (yarn && (rope->beta_fast != YARN_BETA_FAST || rope->beta_slow != YARN_BETA_SLOW)) {
        put_real(exporter, KEY_YARN_BETA_FAST, rope->beta_fast);
        put_real(exporter, KEY_YARN_BETA_SLOW, rope->beta_slow);
        *exporter->caveat = "llama.cpp ignores this model's YaRN betas unless it is given "
                            "--yarn-beta-fast and --yarn-beta-slow";
    }
    if (rope->fractional_ramp) {
        put(exporter, KEY_YARN_TRUNCATE, (Value){.kind = VALUE_BOOL, .boolean = false});
        *exporter->caveat =
            "llama.cpp rounds the ends of this model's YaRN ramp, so its answers will "
            "differ a little";
    }
    if (rope->sectioned) {
        put_sections(exporter);
    }
}

static void put_local(Exporter *exporter) {
    const ModelConfig *config = &exporter->builder->config;
    const RopeSettings *rope = &config->local.rope;
    if (rope->scaling != ROPE_UNSCALED || rope->divisors) {
        exporter->builder->settings.beyond_gguf = "RoPE scaling in the layers with a window";
    }
    put_real(exporter, KEY_LOCAL_ROPE_BASE, rope->base);
    if (exporter->builder->architecture->keys->listed_sizes) {
        put_count(exporter, KEY_LOCAL_ROPE_COLUMNS, 2 * rope->pairs);
        put_count(exporter, KEY_LOCAL_KEY_SIZE, config->local.head_size);
        put_count(exporter, KEY_LOCAL_VALUE_SIZE, config->local.head_size);
        put_count(exporter, KEY_BORROWING_LAYERS, config->borrowing_layers);
        put_count(exporter, KEY_LAYER_INPUT_WIDTH, config->layer_input_width);
    }
}

static void put_experts(Exporter *exporter, const ExpertsConfig *experts) {
    put_count(exporter, KEY_EXPERTS, experts->count);
    put_count(exporter, KEY_EXPERTS_USED, experts->used);
    put_count(exporter, KEY_EXPERT_WIDTH, experts->width);
    if (experts->shared_width) {
        put_count(exporter, KEY_SHARED_EXPERT_WIDTH, experts->shared_width);
    }
}

static void put_delta_net(Exporter *exporter, const DeltaNetConfig *delta) {
    put_count(exporter, KEY_DELTA_TAPS, delta->taps);
    put_count(exporter, KEY_DELTA_KEY_SIZE, delta->key_size);
    put_count(exporter, KEY_DELTA_KEY_HEADS, delta->key_heads);
    put_count(exporter, KEY_DELTA_VALUE_HEADS, delta->value_heads);
    put_count(exporter, KEY_DELTA_VALUE_WIDTH, delta->value_heads * delta->value_size);
    const uint32_t period = find_period(&exporter->builder->config, config_is_recurrent);
    if (period != 0) {
        put_count(exporter, KEY_ATTENTION_PERIOD, period);
    } else {
        put_flags(exporter, KEY_RECURRENT_LAYERS, config_is_recurrent);
    }
    if (period == 0 || delta->key_size != delta->value_size) {
        *exporter->caveat =
            "llama.cpp may not load delta nets that are unevenly spread, or whose keys "
            "and values differ in size";
    }
}

static void put_extras(Exporter *exporter) {
    const ModelConfig *config = &exporter->builder->config;
    put_nonzero(exporter, KEY_ATTENTION_CAP, config->attention_cap);
    put_nonzero(exporter, KEY_LOGIT_CAP, config->logit_cap);
    if (exporter->builder->architecture->gguf.factors) {
        put_real(exporter, KEY_EMBEDDING_SCALE, config->embedding_scale);
        put_real(exporter, KEY_RESIDUAL_SCALE, config->residual_scale);
        put_real(exporter, KEY_ATTENTION_SCALE, config->attention_scale);
        put_real(exporter, KEY_LOGIT_DIVISOR, config->logit_divisor);
    }
    if (config->local.rope.layer_type) {
        put_local(exporter);
    }
    if (config->experts.count) {
        put_experts(exporter, &config->experts);
    }
    if (config->delta.layer) {
        put_delta_net(exporter, &config->delta);
    }
}

static void put_metadata(Exporter *exporter) {
    const ModelConfig *config = &exporter->builder->config;
    exporter->keys[exporter->key_count++] =
        text_value("general.architecture", exporter->builder->architecture->gguf.name);
    put_count(exporter, KEY_LAYERS, config->layers);
    put_count(exporter, KEY_CONTEXT, config->context);
    put_count(exporter, KEY_WIDTH, config->width);
    put_two_counts(exporter, KEY_FFN_WIDTH, config_borrows, config->ffn_width,
                   config->borrowing_ffn_width);
    put_count(exporter, KEY_VOCABULARY, config->vocabulary);
    put_count(exporter, KEY_HEADS, config->heads);
    put_two_counts(exporter, KEY_KV_HEADS, config_has_window, config->kv_heads,
                   config->local.kv_heads);
    put_count(exporter, KEY_KEY_SIZE, config->head_size);
    put_count(exporter, KEY_VALUE_SIZE, config->head_size);
    put_real(exporter, config->centered_norms ? KEY_EPSILON : KEY_RMS_EPSILON, config->epsilon);
    put_window(exporter);
    if (config->positions == POSITIONS_ROTARY) {
        put_rope(exporter);
    }
    /* Also a zero: Baichuan has no other way to say which kind it is. */
    put_real(exporter, KEY_ALIBI_BIAS, config->alibi_bias);
    put_extras(exporter);
}

const Value *export_keys(Builder *builder, const char **caveat) {
    Value *object = settings_alloc(&builder->settings, sizeof *object);
    Exporter exporter = {.builder = builder, .caveat = caveat};
    exporter.keys = settings_alloc(&builder->settings, (KEY_COUNT + 1) * sizeof *exporter.keys);
    if (!object || !exporter.keys) {
        return NULL;
    }
    put_metadata(&exporter);
    *object = (Value){.kind = VALUE_OBJECT, .count = exporter.key_count, .items = exporter.keys};
    return object;
}
