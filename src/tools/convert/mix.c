/* Chooses types as llama-quantize does without an importance matrix, so that a file has the size
 * and the quality that its name promises. */
#include "tools/convert/mix.h"

#include "base/size.h"

#include <strings.h>

#define LAYERS_OF_70B 80
#define EXPERTS_OF_MIXTRAL 8

enum { MIX_F16, MIX_BF16 };
static const Mix mixes[] = {[MIX_F16] = {"F16", 1, TYPE_F16},
                            [MIX_BF16] = {"BF16", 32, TYPE_BF16},
                            {"F32", 0, TYPE_F32},
                            {"Q8_0", 7, TYPE_Q8_0},
                            {"Q4_0", 2, TYPE_Q4_0},
                            {"Q4_K_M", 15, TYPE_Q4_K}};

snug_status mix_find(const char *name, const Mix **found, snug_error *error) {
    *found = NULL;
    for (size_t i = 0; name && i < COUNT_OF(mixes); i++) {
        *found = strcasecmp(name, mixes[i].name) == 0 ? &mixes[i] : *found;
    }
    if (!*found && name && strcasecmp(name, "auto") != 0) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "cannot convert to '%s'; the types are F16, BF16, F32, Q8_0, Q4_0 and Q4_K_M",
                    name);
    }
    return SNUG_OK;
}

const Mix *mix_closest(const ModelExport *model) {
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        if (model->tensors[i].source.format.type == TYPE_BF16) {
            return &mixes[MIX_BF16];
        }
    }
    return &mixes[MIX_F16];
}

bool export_is_architecture(const ModelExport *model, const char *name) {
    return value_is_string(value_get(model->metadata, "general.architecture"), name);
}

/* Whether a layer gets more bits: the first and last eighths do, and every third between. */
static bool is_sensitive(uint32_t layer, uint32_t layers) {
    return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

static bool is_v_projection(const ExportTensor *entry) {
    return !entry->is_vector &&
           (entry->role == ROLE_VALUE || entry->role == ROLE_QKV || entry->role == ROLE_DELTA_QKV);
}

/* Applies is_sensitive to an index among the V projections, since some layers may have none. */
static bool is_sensitive_v_projection(const ModelExport *model, const ExportTensor *entry) {
    uint32_t before = 0, count = 0;
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        count += is_v_projection(&model->tensors[i]) && model->tensors[i].layer < model->layers;
        before += is_v_projection(&model->tensors[i]) && model->tensors[i].layer < entry->layer;
    }
    return is_sensitive(before, count);
}

static WeightType choose_k_type(const ModelExport *model, const ExportTensor *entry) {
    if (model->experts == EXPERTS_OF_MIXTRAL && entry->role == ROLE_ATTENTION_OUTPUT) {
        return TYPE_Q5_K;
    }
    const bool sensitive = is_sensitive(entry->layer, model->layers);
    if (entry->role == ROLE_DOWN && export_is_architecture(model, "falcon")) {
        if (entry->layer < model->layers / 16) {
            return TYPE_Q6_K;
        }
        return sensitive ? TYPE_Q5_K : TYPE_Q4_K;
    }
    const bool is_down = entry->role == ROLE_DOWN || entry->role == ROLE_EXPERT_DOWN ||
                         entry->role == ROLE_SHARED_DOWN;
    if (is_v_projection(entry) ? is_sensitive_v_projection(model, entry) : is_down && sensitive) {
        return TYPE_Q6_K;
    }
    /* A 70B model has so few KV heads that more bits for its V projections cost little. */
    const bool is_70b =
        model->layers == LAYERS_OF_70B && model->kv_heads < model->heads &&
        (export_is_architecture(model, "llama") || export_is_architecture(model, "qwen2"));
    return is_v_projection(entry) && is_70b ? TYPE_Q5_K : TYPE_Q4_K;
}

static WeightType choose_type(const Mix *mix, const ModelExport *model, const ExportTensor *entry) {
    if (entry->is_vector || entry->is_small || entry->role == ROLE_POSITION_TABLE ||
        entry->role == ROLE_ROUTER) {
        return TYPE_F32;
    }
    const WeightType stored = entry->source.format.type;
    /* These experts were trained in MXFP4, so any other type would be larger and no better. */
    if (entry->experts && stored == TYPE_MXFP4) {
        return TYPE_MXFP4;
    }
    if (entry->role == ROLE_LAYER_INPUT_PROJECTION && type_find(mix->usual)->block_values > 1) {
        return stored == TYPE_BF16 || stored == TYPE_F16 ? stored : TYPE_F32;
    }
    if (mix->usual != TYPE_Q4_0 && mix->usual != TYPE_Q4_K) {
        return mix->usual;
    }
    const bool is_table = entry->role == ROLE_TOKEN_TABLE || entry->role == ROLE_LAYER_INPUT_TABLE;
    if (model->tied ? is_table : entry->role == ROLE_HEAD) {
        return export_is_architecture(model, "falcon") ? TYPE_Q8_0 : TYPE_Q6_K;
    }
    if (model->experts == EXPERTS_OF_MIXTRAL &&
        (is_v_projection(entry) || entry->role == ROLE_KEY)) {
        return TYPE_Q8_0;
    }
    return mix->usual == TYPE_Q4_K ? choose_k_type(model, entry) : mix->usual;
}

RowFormat mix_format(const Mix *mix, const ModelExport *model, const ExportTensor *entry) {
    WeightType type = choose_type(mix, model, entry);
    RowFormat format;
    /* A row that is not whole blocks falls back to a type with blocks of 32 values, then to F16. */
    while (!row_format_make(type, entry->columns, 0, &format)) {
        const bool needs_8_bits = type == TYPE_Q5_K || type == TYPE_Q6_K;
        type = type == TYPE_Q4_K ? TYPE_Q5_0 : needs_8_bits ? TYPE_Q8_0 : TYPE_F16;
    }
    return format;
}
