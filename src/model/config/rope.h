/* Reads the settings of rotary positions (RoPE), and computes their frequencies. */
#ifndef SNUG_MODEL_CONFIG_ROPE_H
#define SNUG_MODEL_CONFIG_ROPE_H

#include "model/config/settings.h"

#define MAX_CONTEXT INT32_MAX
#define YARN_BETA_FAST 32
#define YARN_BETA_SLOW 1

#define FULL_LAYER "full_attention"
#define WINDOW_LAYER "sliding_attention"

/* ROPE_LONG is LongRoPE. The "llama3" and "proportional" rope_types count as ROPE_UNSCALED. */
typedef enum RopeScaling { ROPE_UNSCALED, ROPE_LINEAR, ROPE_YARN, ROPE_LONG } RopeScaling;

typedef struct RopeSettings {
    bool may_be_partial;    /* the architecture honours partial_rotary_factor */
    double share;           /* partial_rotary_factor, or its default; 0 means 1 */
    bool sectioned;         /* M-RoPE: positions have three axes, which for text are all equal */
    uint32_t sections[3];   /* the number of pairs for each of M-RoPE's axes */
    const char *layer_type; /* FULL_LAYER or WINDOW_LAYER if the two differ in RoPE; else NULL */
    const Value *usual;     /* the default for config.json's rope_parameters, or NULL */
    RopeScaling scaling;
    uint32_t pairs;
    double base, factor;
    double magnitude; /* multiplies cosines and sines */
    uint32_t original_context;
    double beta_fast, beta_slow; /* YaRN's ramp, in turns over the original context */
    /* The llama3, proportional and LongRoPE types divide each pair's frequency by these. They are
     * NULL for other types, and for GGUF, which has tensors instead. The extended ones apply to
     * sequences longer than the original context. */
    const float *divisors, *extended_divisors;
    bool fractional_ramp; /* YaRN's `truncate` is false */
} RopeSettings;

/* Reads the RoPE settings into `*rope`, which must hold the architecture's defaults. */
void rope_read(SettingsReader *reader, uint32_t head_size, uint32_t context, RopeSettings *rope);

/* Returns each pair's angle per position, in radians. `divisors` may be NULL. */
const float *rope_radians(SettingsReader *reader, const RopeSettings *rope, const float *divisors);

/* Returns YaRN's factor for cosines and sines. `weight` is 1 unless a model sets mscale. */
double yarn_magnitude(double factor, double weight);

#endif
