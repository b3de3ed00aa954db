#include "backend/device/facts.h"

#include "base/size.h"

#include <stddef.h>

const char *device_kind_name(uint32_t kind) {
    static const char *const names[DEVICE_KIND_COUNT] = {"discrete", "shared", "software"};
    return kind < DEVICE_KIND_COUNT ? names[kind] : NULL;
}

const char *device_ability_name(uint32_t ability) {
    static const char *const names[ABILITY_COUNT] = {
        [ABILITY_ARITHMETIC] = "arithmetic",
        [ABILITY_GATHER] = "gather",
        [ABILITY_RMS_NORM] = "rms_norm",
        [ABILITY_LAYER_NORM] = "layer_norm",
        [ABILITY_ROPE] = "rope",
        [ABILITY_PARTIAL_ROPE] = "partial_rope",
        [ABILITY_SILU] = "silu",
        [ABILITY_GELU] = "gelu",
        [ABILITY_GELU_TANH] = "gelu_tanh",
        [ABILITY_RELU] = "relu",
        [ABILITY_SIGMOID] = "sigmoid",
        [ABILITY_CLAMPED_SWIGLU] = "clamped_swiglu",
        [ABILITY_ATTENTION] = "attention",
        [ABILITY_SCALE] = "scale",
        [ABILITY_TANH] = "tanh",
        [ABILITY_SINKS] = "sinks",
        [ABILITY_FLASH_SINKS] = "flash_sinks",
        [ABILITY_FLASH_CAP] = "flash_cap",
        [ABILITY_ROUTE] = "route",
        [ABILITY_EXPERT_BIASES] = "expert_biases",
        [ABILITY_CONVOLVE] = "convolve",
        [ABILITY_DELTA_NET] = "delta_net",
    };
    return ability < ABILITY_COUNT ? names[ability] : NULL;
}

static uint32_t cache_type_index(WeightType type) {
    uint32_t index = 0;
    while (index + 1 < DEVICE_CACHE_TYPES && device_cache_type(index) != type) {
        index++;
    }
    return index;
}

bool device_has_flash(const DeviceFacts *device, WeightType keys, WeightType values,
                      const AttentionOp *attention) {
    const uint32_t head_size = attention->head_size;
    /* CUDA claims to cap the scores of any head, but has kernels only for these. */
    const bool caps =
        bit_is_set(device->abilities, ABILITY_FLASH_CAP) && (head_size == 128 || head_size == 256);
    return (attention->cap == 0 || caps) &&
           (!attention->has_sinks || bit_is_set(device->abilities, ABILITY_FLASH_SINKS)) &&
           head_size % DEVICE_HEAD_STEP == 0 &&
           bit_is_set(device->flash_heads[cache_type_index(keys)][cache_type_index(values)],
                      head_size / DEVICE_HEAD_STEP - 1);
}

uint64_t device_tensor_bytes(const DeviceFacts *device, WeightType type, uint64_t columns,
                             uint64_t rows) {
    const TypeTraits *traits = type_find(type);
    const uint64_t padding =
        traits->block_values > 1 ? size_round_up(columns, device->row_padding) - columns : 0;
    const uint64_t blocks =
        size_add(size_mul(columns / traits->block_values, rows), padding / traits->block_values);
    return size_round_up(size_mul(blocks, traits->block_bytes), device->alignment);
}
