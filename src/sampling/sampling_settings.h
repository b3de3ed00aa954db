/* A checkpoint's default sampling settings, from generation_config.json or GGUF's general.sampling
 * keys. */
#ifndef SNUG_SAMPLING_SAMPLING_SETTINGS_H
#define SNUG_SAMPLING_SAMPLING_SETTINGS_H

#include "format/checkpoint.h"

#define SAMPLING_SETTING_COUNT 8

typedef struct SamplingSettings {
    Value pairs[SAMPLING_SETTING_COUNT]; /* under their GGUF keys; VALUE_NULL where there is none */
    const char *unusable;                /* a key whose value is out of range, or NULL */
} SamplingSettings;

SamplingSettings sampling_settings_read(const Checkpoint *checkpoint);
/* Overwrites the options that the checkpoint has a value for. */
void sampling_settings_apply(const SamplingSettings *settings, snug_generate_options *options);

#endif
