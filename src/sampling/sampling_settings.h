/* The sampling that a checkpoint asks for: generation_config.json, or GGUF's general.sampling.* */
#ifndef SNUG_SAMPLING_SAMPLING_SETTINGS_H
#define SNUG_SAMPLING_SAMPLING_SETTINGS_H

#include "format/checkpoint.h"

#define SAMPLING_SETTING_COUNT 8

typedef struct sampling_settings {
    value pairs[SAMPLING_SETTING_COUNT]; /* under their GGUF keys; VALUE_NULL where there is none */
    const char *unusable;                /* a key whose value is out of range, or NULL */
} sampling_settings;

sampling_settings sampling_settings_read(const checkpoint *source);
/* Overwrites the options that the checkpoint has a value for. */
void sampling_settings_apply(const sampling_settings *settings, snug_generate_options *options);

#endif
