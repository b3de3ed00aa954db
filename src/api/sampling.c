#include "base/sized_struct.h"
#include "engine/model.h"
#include "sampling/sampling_settings.h"

const char *snug_model_sampling(const snug_model *model, snug_generate_options *options) {
    const SamplingSettings settings = sampling_settings_read(model->checkpoint);
    snug_generate_options whole = SNUG_GENERATE_OPTIONS_INIT;
    copy_shared_fields(&whole, options);
    sampling_settings_apply(&settings, &whole);
    copy_shared_fields(options, &whole);
    return settings.unusable;
}
