/* Rotary positions: their settings in either format, and the frequencies that follow. */
#ifndef SNUG_MODEL_CONFIG_ROPE_H
#define SNUG_MODEL_CONFIG_ROPE_H

#include "model/config/settings.h"

#define MAX_CONTEXT INT32_MAX
#define YARN_BETA_FAST 32
#define YARN_BETA_SLOW 1

#define FULL_LAYER "full_attention"
#define WINDOW_LAYER "sliding_attention"

typedef enum RopeScaling {
    ROPE_UNSCALED,
    ROPE_LINEAR,
    ROPE_YARN,
    ROPE_LLAMA3,
    ROPE_LONG /* LongRoPE */
} RopeScaling;

typedef struct RopeSettings {
    bool may_be_partial;  /* the architecture honours partial_rotary_factor */
    double share;         /* its default for that; 0 is 1 */
    bool sectioned;       /* images have positions of several axes, which for text are all equal */
    uint32_t sections[3]; /* how many pairs each of those axes has */
    const char *layer_type; /* where each type of layer has its own settings; else NULL */
    const Value *usual;     /* the rope_parameters that config.json may leave out, or NULL */
    RopeScaling scaling;
    uint32_t pairs;
    double base, factor;
    double magnitude; /* multiplies cosines and sines */
    uint32_t original_context;
    double beta_fast, beta_slow; /* YaRN's ramp, in turns over the original context */
    /* From config.json, what llama3, proportional and LongRoPE divide each pair's frequency by;
     * else NULL. GGUF keeps them in tensors. The second set is for sequences past the original
     * context. */
    const float *divisors, *extended_divisors;
    bool fractional_ramp; /* YaRN's `truncate` is false */
} RopeSettings;

/* `rope` comes in with the architecture's defaults. */
void rope_read(SettingsReader *reader, uint32_t head_size, uint32_t context, RopeSettings *rope);

/* Radians a position, for each pair. `divisors` may be NULL. */
const float *rope_radians(SettingsReader *reader, const RopeSettings *rope, const float *divisors);

/* YaRN's correction of the magnitude; `weight` is 1 unless a model says otherwise. */
double yarn_magnitude(double factor, double weight);

#endif
