/* Checks a checkpoint's quantisation settings, and finds what the tensors' shapes cannot show. */
#include "base/size.h"
#include "base/text_view.h"
#include "format/packed/packed.h"
#include "quant/grouped.h"

#include <stdio.h>

static const char *text_setting(const Value *settings, const char *key) {
    return value_as_string(value_get(settings, key));
}

static bool is_filled(const Value *item) {
    if (!item || item->kind == VALUE_BOOL) {
        return value_is_true(item);
    }
    return item->kind == VALUE_INTEGER || item->kind == VALUE_REAL || item->count > 0;
}

/* Fails unless the setting `key` is absent or is in `allowed`, a STRING_LIST. */
static snug_status check_choice(const Value *settings, const char *key, const char *const *allowed,
                                snug_error *error) {
    const Value *item = value_get(settings, key);
    if (!item) {
        return SNUG_OK;
    }
    if (item->kind != VALUE_STRING) {
        return FAIL(error, SNUG_BAD_MODEL, "the quantisation setting %s must be a string", key);
    }
    if (matches_any(item->string, same_caseless, allowed)) {
        return SNUG_OK;
    }
    return FAIL(error, SNUG_BAD_MODEL,
                "the quantisation's %s is \"%.60s\", which is not supported; " PACKING_ADVICE, key,
                item->string);
}

static snug_status check_unset(const Value *settings, const char *key, const char *effect,
                               snug_error *error) {
    if (is_filled(value_get(settings, key))) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "the quantisation sets %s (%s), which is not supported; " PACKING_ADVICE, key,
                    effect);
    }
    return SNUG_OK;
}

static snug_status check_awq(const Value *settings, snug_error *error) {
    TRY(check_choice(settings, "version", STRING_LIST("gemm"), error));
    TRY(check_choice(settings, "format", STRING_LIST("gemm"), error));
    TRY(check_choice(settings, "checkpoint_format", STRING_LIST("gemm"), error));
    const bool is_llm_awq = same_caseless(text_setting(settings, "backend"), "llm-awq");
    return is_llm_awq ? check_unset(settings, "backend", "llm-awq", error) : SNUG_OK;
}

static snug_status check_gptq(const Value *settings, snug_error *error) {
    TRY(check_choice(settings, "checkpoint_format", STRING_LIST("gptq", "gptq_v2"), error));
    TRY(check_choice(settings, "format", STRING_LIST("gptq", "gptq_v2"), error));
    return check_unset(settings, "is_marlin_format", "the Marlin layout", error);
}

static Value object_setting(const Value *settings, const char *key) {
    const Value *item = value_get(settings, key);
    return item && item->kind == VALUE_OBJECT ? *item : (Value){.kind = VALUE_OBJECT};
}

static snug_status check_compressed(const Value *settings, snug_error *error) {
    const char *const *formats = STRING_LIST("pack-quantized", "float-quantized", "naive-quantized",
                                             "mixed-precision", "dense");
    TRY(check_choice(settings, "format", formats, error));
    TRY(check_choice(value_get(settings, "sparsity_config"), "format", STRING_LIST("dense"),
                     error));
    TRY(check_unset(settings, "transform_config", "rotated activations", error));
    const Value schemes = object_setting(settings, "config_groups");
    for (uint32_t i = 0; i < schemes.count; i++) {
        TRY(check_choice(&schemes.items[i], "format", formats, error));
        /* FP8 activations only speed up GPUs, and leave the weights alone, so they are ignored. */
        if (!same_caseless(text_setting(value_get(&schemes.items[i], "input_activations"), "type"),
                           "float")) {
            TRY(check_unset(&schemes.items[i], "input_activations", "integer activations", error));
        }
    }
    return SNUG_OK;
}

snug_status packing_check(const Value *settings, snug_error *error) {
    TRY(check_choice(settings, "quant_method",
                     STRING_LIST("gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8"), error));
    TRY(check_choice(settings, "pack_dtype", STRING_LIST("int32", "torch.int32"), error));
    TRY(check_unset(settings, "adapter", "a low-rank correction", error));
    TRY(check_unset(settings, "rotation", "rotated activations", error));
    const char *method = text_setting(settings, "quant_method");
    if (packing_is_awq(settings)) {
        return check_awq(settings, error);
    }
    if (same_caseless(method, "compressed-tensors")) {
        return check_compressed(settings, error);
    }
    return !method || same_caseless(method, "gptq") ? check_gptq(settings, error) : SNUG_OK;
}

bool packing_is_awq(const Value *settings) {
    const char *method = text_setting(settings, "quant_method");
    /* AutoAWQ's first quant_config.json names no method. */
    return method ? same_caseless(method, "awq") : value_get(settings, "w_bit") != NULL;
}

static const char *stated_format(const Value *settings) {
    const char *format = text_setting(settings, "checkpoint_format");
    return format ? format : text_setting(settings, "format");
}

static bool is_asymmetric(const Value *weights) {
    return !value_flag(weights, "symmetric", true);
}

static bool is_reordered(const Value *weights) {
    const Value *order = value_get(weights, "actorder");
    return value_is_true(order) || same_caseless(value_as_string(order), "group") ||
           same_caseless(value_as_string(order), "dynamic");
}

static bool every_scheme(const Value *settings, bool (*holds)(const Value *weights)) {
    const Value schemes = object_setting(settings, "config_groups");
    for (uint32_t i = 0; i < schemes.count; i++) {
        if (!holds(value_get(&schemes.items[i], "weights"))) {
            return false;
        }
    }
    return schemes.count > 0;
}

bool packing_needs_zeros(const Value *settings) {
    return every_scheme(settings, is_asymmetric);
}

bool packing_needs_order(const Value *settings) {
    return every_scheme(settings, is_reordered);
}

/* Returns the group size that `object` declares, or 0 unless that size yields `groups` groups. */
static uint32_t own_group_size(const Value *object, GroupAxis axis, uint32_t length,
                               uint64_t groups) {
    static const char *const keys[] = {"group_size", "q_group_size", "weight_block_size",
                                       "block_structure"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const Value *item = value_get(object, keys[i]);
        if (item && item->kind == VALUE_ARRAY) {
            item = item->count == 2 ? &item->items[axis] : NULL;
        } else if (axis == AXIS_ROWS) {
            continue;
        }
        int64_t size;
        if (value_as_integer(item, &size) && size > 0 && size < length &&
            size_div_up(length, (uint64_t)size) == groups) {
            return (uint32_t)size;
        }
    }
    return 0;
}

uint32_t packing_group_size(const Value *settings, GroupAxis axis, uint32_t length,
                            uint64_t groups) {
    uint32_t size = own_group_size(settings, axis, length, groups);
    const Value overrides = object_setting(settings, "dynamic");
    for (uint32_t i = 0; i < overrides.count && size == 0; i++) {
        size = own_group_size(&overrides.items[i], axis, length, groups);
    }
    const Value schemes = object_setting(settings, "config_groups");
    for (uint32_t i = 0; i < schemes.count && size == 0; i++) {
        size = own_group_size(value_get(&schemes.items[i], "weights"), axis, length, groups);
    }
    return size;
}

uint32_t packed_bits(uint64_t codes, uint64_t words) {
    static const uint32_t widths[] = {4, 8, 2, 3};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        if (words == size_div_up(codes * widths[i], 32)) {
            return widths[i];
        }
    }
    return 0;
}

/* ---- GPTQ's two conventions for zero points ---- */

#define SAMPLE_BYTES 16384
/* The sample covers more than a layer, as GPTQ's `dynamic` option can make modules asymmetric. */
#define MAX_SAMPLED_TENSORS 12

/* Returns the number of outputs of the module of `zeros`, or 0 if its scales do not show that. */
static uint64_t count_outputs(const Checkpoint *checkpoint, const Tensor *zeros) {
    char module[MAX_TENSOR_NAME];
    (void)snprintf(module, sizeof module, "%.*s", (int)(strlen(zeros->name) - strlen(".qzeros")),
                   zeros->name);
    const Tensor *scales = checkpoint_find_part(checkpoint, module, ".scales");
    return scales && scales->rank == 2 && scales->shape[1] <= UINT32_MAX ? scales->shape[1] : 0;
}

/* If the sampled zero points all equal the middle of the codes' range (GPTQ version 2), or all are
 * one below it (version 1), sets `*decided` to true and `*gptq_v2` to match. */
static snug_status sample_zeros(const Checkpoint *checkpoint, const Tensor *zeros, bool *decided,
                                bool *gptq_v2, snug_error *error) {
    const uint64_t outputs = count_outputs(checkpoint, zeros);
    const uint32_t bits = packed_bits(outputs, zeros->shape[1]);
    if (outputs == 0 || bits == 0) {
        return SNUG_OK; /* binding the weight will report what is wrong */
    }
    uint8_t sample[SAMPLE_BYTES];
    const uint64_t bytes = size_min(zeros->bytes, sizeof sample);
    TRY(file_read(checkpoint->files[zeros->file], zeros->offset, sample, bytes, error));
    const uint32_t first = bit_field_at(sample, 0, bits), middle = 1U << (bits - 1);
    for (uint64_t line = 0; line < bytes; line += zeros->shape[1] * sizeof(int32_t)) {
        const uint64_t fields = size_min(outputs, (bytes - line) * 8 / bits);
        for (uint64_t i = 0; i < fields; i++) {
            if (bit_field_at(sample + line, i, bits) != first) {
                return SNUG_OK;
            }
        }
    }
    *decided = first == middle || first == middle - 1;
    *gptq_v2 = *decided ? first == middle : *gptq_v2;
    return SNUG_OK;
}

snug_status gptq_detect_version(Checkpoint *checkpoint, const Value *own_file, snug_error *error) {
    const Value *labelled = stated_format(checkpoint->packing) ? checkpoint->packing : own_file;
    checkpoint->gptq_v2 = same_caseless(stated_format(labelled), "gptq_v2");
    bool decided =
        packing_is_awq(checkpoint->packing) || !value_flag(checkpoint->packing, "sym", true);
    uint32_t sampled = 0;
    for (uint32_t i = 0; i < checkpoint->tensor_count && !decided; i++) {
        const Tensor *tensor = &checkpoint->tensors[i];
        if (ends_caseless(tensor->name, ".qzeros") && tensor->type == TYPE_I32 &&
            tensor->rank == 2 && tensor->bytes > 0 && tensor_is_dense(tensor) &&
            sampled++ < MAX_SAMPLED_TENSORS) {
            TRY(sample_zeros(checkpoint, tensor, &decided, &checkpoint->gptq_v2, error));
        }
    }
    return SNUG_OK;
}
