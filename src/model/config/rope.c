#include "model/config/rope.h"

#include "base/size.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define DEFAULT_BASE 10000
#define MIN_BASE 1.001
#define MAX_BASE 1e30
#define MIN_FACTOR 1e-6
#define MAX_FACTOR 1e9
#define MAX_MAGNITUDE 100
/* Magnitudes that differ by less than this count as equal, as a file may give three decimals. */
#define RESTATED_WITHIN 1e-3
/* GGUF stops a pair from rotating by dividing its frequency by this number. */
#define NO_ROTATION_DIVISOR 1e30F

static const char *const known_parameters =
    "rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings "
    "max_position_embeddings finetuned attention_factor attn_factor beta_fast beta_slow mscale "
    "mscale_all_dim truncate short_factor long_factor low_freq_factor high_freq_factor "
    "extrapolation_factor";

static const Value *first_of(const Value *preferred, const Value *other) {
    return preferred ? preferred : other;
}

static double read_factor(SettingsReader *reader, const Value *item, double fallback) {
    return settings_real(reader, item, fallback, MIN_FACTOR, MAX_FACTOR);
}

/* Reads a setting for which 0 means "not set". */
static double read_nonzero(SettingsReader *reader, const Value *item, double fallback) {
    return settings_real(reader, item, 0, 0, MAX_FACTOR) == 0 ? fallback
                                                              : read_factor(reader, item, fallback);
}

static double read_magnitude(SettingsReader *reader, const Value *item, double fallback) {
    return settings_real(reader, item, fallback, MIN_FACTOR, MAX_MAGNITUDE);
}

static const Value *required(SettingsReader *reader, const Value *parameters, const char *key) {
    const Value *item = value_get(parameters, key);
    if (!item) {
        settings_refuse(reader, "%s in config.json lacks %s", parameters->key, key);
    }
    return item;
}

static void set_pairs(SettingsReader *reader, uint32_t columns, RopeSettings *rope) {
    if (columns == 0 || columns % 2 != 0) {
        settings_refuse(reader,
                        "RoPE would rotate %" PRIu32 " columns of each head, but needs pairs: "
                        "check the head size and the number of heads",
                        columns);
    }
    rope->pairs = columns / 2;
}

static double unscaled_radians(const RopeSettings *rope, uint32_t pair) {
    return pow(rope->base, -(double)pair / rope->pairs);
}

double yarn_magnitude(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static void read_yarn(SettingsReader *reader, const Value *parameters, RopeSettings *rope) {
    rope->beta_fast = read_nonzero(reader, value_get(parameters, "beta_fast"), YARN_BETA_FAST);
    rope->beta_slow = read_nonzero(reader, value_get(parameters, "beta_slow"), YARN_BETA_SLOW);
    rope->fractional_ramp = !settings_flag(reader, value_get(parameters, "truncate"), true);
    settings_require_neutral(reader, value_get(parameters, "extrapolation_factor"), 1);

    const double above = read_nonzero(reader, value_get(parameters, "mscale"), 0);
    const double below = read_nonzero(reader, value_get(parameters, "mscale_all_dim"), 0);
    const double usual = above != 0 && below != 0 ? yarn_magnitude(rope->factor, above) /
                                                        yarn_magnitude(rope->factor, below)
                                                  : yarn_magnitude(rope->factor, 1);
    rope->magnitude = read_magnitude(reader, value_get(parameters, "attention_factor"), usual) *
                      read_magnitude(reader, value_get(parameters, "attn_factor"), 1);
}

static void read_llama3(SettingsReader *reader, const Value *parameters, RopeSettings *rope) {
    const double factor = read_factor(reader, required(reader, parameters, "factor"), 1);
    const double low = read_factor(reader, required(reader, parameters, "low_freq_factor"), 1);
    const double high =
        settings_real(reader, required(reader, parameters, "high_freq_factor"), 1, low, MAX_FACTOR);
    float *divisors = settings_alloc(reader, rope->pairs * sizeof *divisors);
    for (uint32_t pair = 0; divisors && pair < rope->pairs; pair++) {
        const double turns = rope->original_context * unscaled_radians(rope, pair) / (2 * M_PI);
        const double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
        divisors[pair] = (float)(1 / ((1 - kept) / factor + kept));
    }
    rope->divisors = divisors;
}

/* In proportional RoPE only the first pairs rotate, with the frequencies of a full rotation. */
static void read_proportional(SettingsReader *reader, const Value *parameters, RopeSettings *rope) {
    const float factor = (float)read_factor(reader, value_get(parameters, "factor"), 1);
    const uint32_t rotated_pairs = (uint32_t)(rope->share * rope->pairs);
    float *divisors = settings_alloc(reader, rope->pairs * sizeof *divisors);
    for (uint32_t pair = 0; divisors && pair < rope->pairs; pair++) {
        divisors[pair] = pair < rotated_pairs ? factor : NO_ROTATION_DIVISOR;
    }
    rope->divisors = divisors;
}

static const float *read_divisors(SettingsReader *reader, const Value *list, uint32_t pairs) {
    const Value *items = settings_list(reader, list, pairs);
    float *divisors = items ? settings_alloc(reader, pairs * sizeof *divisors) : NULL;
    for (uint32_t pair = 0; divisors && pair < pairs; pair++) {
        divisors[pair] = (float)read_factor(reader, &items[pair], 1);
    }
    return divisors;
}

static void read_longrope(SettingsReader *reader, const Value *parameters, double stretch,
                          RopeSettings *rope) {
    rope->divisors =
        read_divisors(reader, required(reader, parameters, "short_factor"), rope->pairs);
    rope->extended_divisors =
        read_divisors(reader, required(reader, parameters, "long_factor"), rope->pairs);
    const double usual = stretch <= 1 ? 1 : sqrt(1 + log(stretch) / log(rope->original_context));
    rope->magnitude = read_magnitude(reader, value_get(parameters, "attention_factor"), usual);
}

static const Value *find_type(const Value *parameters) {
    return first_of(value_get(parameters, "rope_type"), value_get(parameters, "type"));
}

static void read_scaling(SettingsReader *reader, const Value *parameters, uint32_t context,
                         RopeSettings *rope) {
    const Value *named = find_type(parameters);
    const char *type = settings_text(reader, named, "default");
    const Value *factor = value_get(parameters, "factor");
    const double stretch = read_factor(reader, factor, (double)context / rope->original_context);
    /* Early Phi-3 checkpoints call LongRoPE "su" or "yarn". */
    const bool has_lists = value_get(parameters, "long_factor") != NULL;
    if (word_listed(has_lists ? "longrope su yarn" : "longrope su", type)) {
        rope->scaling = ROPE_LONG;
        read_longrope(reader, parameters, stretch, rope);
    } else if (word_listed("yarn", type)) {
        rope->scaling = ROPE_YARN;
        rope->factor = stretch;
        read_yarn(reader, parameters, rope);
    } else if (word_listed("llama3", type)) {
        read_llama3(reader, parameters, rope);
    } else if (word_listed("proportional", type)) {
        read_proportional(reader, parameters, rope);
    } else if (word_listed("linear", type)) {
        rope->scaling = ROPE_LINEAR;
        rope->factor = read_factor(reader, required(reader, parameters, "factor"), 1);
    } else if (!word_listed("default", type)) {
        settings_refuse(
            reader,
            "%s in config.json has the RoPE type \"%.80s\", which is not supported; "
            "the supported types are default, linear, llama3, yarn, longrope and proportional",
            parameters->key, type);
    } else if (factor && !named) {
        required(reader, parameters, "rope_type");
    }
}

static bool is_local(const RopeSettings *rope) {
    return rope->layer_type && strcmp(rope->layer_type, WINDOW_LAYER) == 0;
}

/* Returns `item` if it is an object with members, or else NULL. A non-object is refused. */
static const Value *as_object(SettingsReader *reader, const Value *item) {
    if (item && item->kind != VALUE_OBJECT) {
        settings_reject(reader, item, "but must be an object");
        return NULL;
    }
    return item && item->count > 0 ? item : NULL;
}

static const Value *for_layer_type(SettingsReader *reader, const Value *all,
                                   const RopeSettings *rope) {
    if (!all || !rope->layer_type) {
        return all;
    }
    for (uint32_t i = 0; i < all->count; i++) {
        if (!word_listed(FULL_LAYER " " WINDOW_LAYER, all->items[i].key)) {
            settings_reject(reader, all, "but may hold only " FULL_LAYER " and " WINDOW_LAYER);
        }
    }
    return as_object(reader, value_get(all, rope->layer_type));
}

/* Finds the older key, rope_scaling. In Gemma 3 it applies only to the full-attention layers,
 * unless it has a member for each type of layer. */
static const Value *find_older(SettingsReader *reader, const RopeSettings *rope) {
    const Value *older = as_object(reader, settings_config(reader, "rope_scaling"));
    if (value_get(older, FULL_LAYER)) {
        return for_layer_type(reader, older, rope);
    }
    return is_local(rope) ? NULL : older;
}

static void read_pairs(SettingsReader *reader, const Value *parameters, uint32_t head_size,
                       RopeSettings *rope) {
    const Value *share = first_of(value_get(parameters, "partial_rotary_factor"),
                                  settings_config(reader, "partial_rotary_factor"));
    const bool proportional = value_is_string(find_type(parameters), "proportional");
    if (!rope->may_be_partial && !proportional) {
        settings_require_neutral(reader, share, 1);
    }
    rope->share = settings_real(reader, share, rope->share, 0, 1);
    set_pairs(reader, proportional ? head_size : (uint32_t)(head_size * rope->share), rope);
    const Value *sections = rope->sectioned ? value_get(parameters, "mrope_section") : NULL;
    const Value *items = settings_list(reader, sections, COUNT_OF(rope->sections));
    for (size_t i = 0; items && i < COUNT_OF(rope->sections); i++) {
        rope->sections[i] = settings_count(reader, &items[i], 0, 0, INT32_MAX);
    }
}

static void read_config(SettingsReader *reader, uint32_t head_size, uint32_t context,
                        RopeSettings *rope) {
    /* transformers 5 writes rope_parameters, but a non-empty rope_scaling overrides it. */
    const Value *stated = as_object(reader, settings_config(reader, "rope_parameters"));
    const Value *newer = for_layer_type(reader, first_of(stated, rope->usual), rope);
    const Value *parameters = first_of(find_older(reader, rope), newer);
    const Value *outer_base =
        settings_config(reader, is_local(rope) ? "rope_local_base_freq" : "rope_theta");
    const Value *base = first_of(value_get(parameters, "rope_theta"),
                                 first_of(outer_base, value_get(newer, "rope_theta")));
    rope->base = settings_real(reader, base, rope->base, MIN_BASE, MAX_BASE);
    read_pairs(reader, parameters, head_size, rope);

    const char *original = "original_max_position_embeddings";
    rope->original_context = settings_count(
        reader, first_of(settings_config(reader, original), value_get(parameters, original)),
        rope->original_context ? rope->original_context : context, 2, MAX_CONTEXT);
    if (!parameters) {
        return;
    }
    read_scaling(reader, parameters, context, rope);
    for (uint32_t i = 0; i < parameters->count; i++) {
        const char *key = parameters->items[i].key;
        if (!word_listed(known_parameters, key) &&
            !(rope->sectioned && word_listed("mrope_section mrope_interleaved", key))) {
            settings_require_neutral(reader, &parameters->items[i], 0);
        }
    }
}

/* llama.cpp's converter writes one GGUF key for two of config.json's: attn_factor multiplies YaRN's
 * usual magnitude, and attention_factor replaces it. Published models use attention_factor only to
 * restate the usual magnitude, so a value close to that is taken as a replacement. */
static double read_gguf_yarn_magnitude(SettingsReader *reader, double factor) {
    const double usual = yarn_magnitude(factor, 1);
    const double stated = read_magnitude(reader, settings_gguf(reader, KEY_YARN_MAGNITUDE), 1);
    return fabs(stated - usual) < RESTATED_WITHIN ? stated : usual * stated;
}

static void read_gguf(SettingsReader *reader, uint32_t head_size, uint32_t context,
                      RopeSettings *rope) {
    if (rope->sectioned) {
        settings_gguf(reader, KEY_ROPE_SECTIONS); /* read only so that the key is not refused */
    }
    const bool local = is_local(rope);
    const Value *columns = settings_gguf(reader, local ? KEY_LOCAL_ROPE_COLUMNS : KEY_ROPE_COLUMNS);
    set_pairs(reader, settings_count(reader, columns, head_size, 2, head_size), rope);
    const Value *base = settings_gguf(reader, local ? KEY_LOCAL_ROPE_BASE : KEY_ROPE_BASE);
    rope->base = settings_real(reader, base, DEFAULT_BASE, MIN_BASE, MAX_BASE);
    if (local) {
        return;
    }
    const Value *original = settings_gguf(reader, KEY_ROPE_ORIGINAL_CONTEXT);
    const uint32_t stated = settings_count(reader, original, 0, 0, MAX_CONTEXT);
    rope->original_context = stated ? stated : context;
    rope->magnitude = read_magnitude(reader, settings_gguf(reader, KEY_ROPE_MAGNITUDE), 1);

    const double old_factor = read_nonzero(reader, settings_gguf(reader, KEY_ROPE_OLD_FACTOR), 1);
    const double factor = read_nonzero(reader, settings_gguf(reader, KEY_ROPE_FACTOR), old_factor);
    const Value *named = settings_gguf(reader, KEY_ROPE_SCALING);
    const char *type = settings_text(reader, named, "linear");
    if (word_listed("yarn", type)) {
        rope->scaling = ROPE_YARN;
        rope->factor = factor;
        rope->beta_fast =
            read_nonzero(reader, settings_gguf(reader, KEY_YARN_BETA_FAST), YARN_BETA_FAST);
        rope->beta_slow =
            read_nonzero(reader, settings_gguf(reader, KEY_YARN_BETA_SLOW), YARN_BETA_SLOW);
        rope->fractional_ramp =
            !settings_flag(reader, settings_gguf(reader, KEY_YARN_TRUNCATE), true);
        rope->magnitude *= read_gguf_yarn_magnitude(reader, factor);
    } else if (word_listed("linear", type)) {
        rope->scaling = factor == 1 ? ROPE_UNSCALED : ROPE_LINEAR;
        rope->factor = factor;
    } else if (word_listed("longrope", type)) {
        rope->scaling = ROPE_LONG;
    } else if (!word_listed("none", type)) {
        settings_reject(reader, named,
                        "which is not supported; the supported types are none, linear, yarn and "
                        "longrope");
    }
}

void rope_read(SettingsReader *reader, uint32_t head_size, uint32_t context, RopeSettings *rope) {
    rope->base = rope->base != 0 ? rope->base : DEFAULT_BASE;
    rope->share = rope->share != 0 ? rope->share : 1;
    rope->factor = 1;
    rope->magnitude = 1;
    (reader->gguf_name ? read_gguf : read_config)(reader, head_size, context, rope);
}

/* Returns the fractional index of the pair that rotates `turns` times in the original context. */
static double pair_with_turns(const RopeSettings *rope, double turns) {
    return rope->pairs * log(rope->original_context / (turns * 2 * M_PI)) / log(rope->base);
}

/* Returns how much of a pair's frequency YaRN interpolates: 0 for fast pairs, 1 for slow ones. */
static double yarn_ramp(const RopeSettings *rope, uint32_t pair) {
    double low = pair_with_turns(rope, rope->beta_fast);
    double high = pair_with_turns(rope, rope->beta_slow);
    low = fmax(rope->fractional_ramp ? low : floor(low), 0);
    high = fmin(rope->fractional_ramp ? high : ceil(high), 2.0 * rope->pairs - 1);
    const double span = high == low ? 0.001 : high - low;
    return fmin(fmax((pair - low) / span, 0), 1);
}

const float *rope_radians(SettingsReader *reader, const RopeSettings *rope, const float *divisors) {
    float *radians = settings_alloc(reader, rope->pairs * sizeof *radians);
    for (uint32_t pair = 0; radians && pair < rope->pairs; pair++) {
        const double interpolated = rope->scaling == ROPE_YARN ? yarn_ramp(rope, pair) : 1;
        const double slowed = 1 - interpolated + interpolated / rope->factor;
        radians[pair] =
            (float)(unscaled_radians(rope, pair) * slowed / (divisors ? divisors[pair] : 1));
    }
    return radians;
}
