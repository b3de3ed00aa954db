#include "device/facts.h"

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
        [ABILITY_ATTENTION] = "attention",
    };
    return ability < ABILITY_COUNT ? names[ability] : NULL;
}

static uint32_t cache_type_index(weight_type type) {
    uint32_t index = 0;
    while (index + 1 < DEVICE_CACHE_TYPES && device_cache_type(index) != type) {
        index++;
    }
    return index;
}

bool device_has_flash(const device_facts *device, weight_type keys, weight_type values,
                      uint32_t head_size) {
    return head_size % DEVICE_HEAD_STEP == 0 &&
           bit_is_set(device->flash_heads[cache_type_index(keys)][cache_type_index(values)],
                      head_size / DEVICE_HEAD_STEP - 1);
}

uint64_t device_tensor_bytes(const device_facts *device, weight_type type, uint64_t columns,
                             uint64_t rows) {
    const type_traits *traits = type_find(type);
    const uint64_t padding =
        traits->block_values > 1 ? size_round_up(columns, device->row_padding) - columns : 0;
    const uint64_t blocks =
        size_add(size_mul(columns / traits->block_values, rows), padding / traits->block_values);
    return size_round_up(size_mul(blocks, traits->block_bytes), device->alignment);
}
