/* Probes a back end's devices for their memory and for the ops and types that they support. */
#include "backend/device/ggml/module.h"
#include "base/size.h"
#include "os/limits.h"

#include <stdio.h>
#include <string.h>

#define WIDTH 512
#define HEAD 64
#define HEADS 4
#define TOKENS 16
#define CAPPED_HEAD 128
#define EXPERTS 8
#define MAX_TENSORS 64
#define SOFTWARE_HEADROOM_BYTES MIB

/* A probe builds sample nodes, which have no memory, and asks if the device supports them. */
typedef struct OpProbe {
    ggml_backend_dev_t device;
    struct ggml_context *context;
} OpProbe;

static Node *floats(const OpProbe *probe, int64_t columns, int64_t rows) {
    return ggml_new_tensor_2d(probe->context, GGML_TYPE_F32, columns, rows);
}

static Node *ids(const OpProbe *probe, enum ggml_type type) {
    return ggml_new_tensor_1d(probe->context, type, TOKENS);
}

/* Returns whether the device supports every node made since the last call, and discards them. */
static bool supports_nodes(const OpProbe *probe) {
    bool all = true;
    for (Node *node = ggml_get_first_tensor(probe->context); node != NULL;
         node = ggml_get_next_tensor(probe->context, node)) {
        all &= node->op == GGML_OP_NONE || ggml_backend_dev_supports_op(probe->device, node);
    }
    ggml_reset(probe->context);
    return all;
}

static Node *make_rope(const OpProbe *probe, int rotated) {
    Node *heads = ggml_new_tensor_3d(probe->context, GGML_TYPE_F32, HEAD, HEADS, TOKENS);
    Node *positions = ids(probe, GGML_TYPE_I32), *periods = floats(probe, HEAD, 1);
    (void)lower_rotation(probe->context, heads, positions, periods, rotated, false, 1);
    return lower_rotation(probe->context, heads, positions, periods, rotated, true, 1);
}

static Node *make_attention(const OpProbe *probe, bool sinks) {
    struct ggml_context *context = probe->context;
    Node *cache = ggml_new_tensor_2d(context, GGML_TYPE_F16, HEAD, WIRE_CELL_STEP);
    Node *mask = ggml_new_tensor_2d(context, GGML_TYPE_F16, WIRE_CELL_STEP, TOKENS);
    Node *scores = ggml_mul_mat(context, cache, floats(probe, HEAD, TOKENS));
    Node *weights = ggml_soft_max_ext(context, scores, mask, 1, 8);
    ggml_soft_max_add_sinks(weights, sinks ? floats(probe, 1, 1) : NULL);
    return ggml_mul_mat(context, ggml_cont(context, ggml_transpose(context, cache)), weights);
}

/* Makes flash attention nodes. Returns whether the back end wants extra room after them. */
static bool make_flash(const OpProbe *probe, WeightType key, WeightType value_type, int64_t size,
                       float cap, bool sinks) {
    struct ggml_context *context = probe->context;
    ggml_backend_buffer_type_t memory = ggml_backend_dev_buffer_type(probe->device);
    const int64_t kv_heads =
        HEADS / (size > DEVICE_MAX_UNGROUPED_HEAD ? DEVICE_WIDE_HEAD_GROUP : 1);
    bool copies = false;
    for (int64_t tokens = 1; tokens <= TOKENS * TOKENS; tokens *= TOKENS) {
        Node *mixed = ggml_flash_attn_ext(
            context, ggml_new_tensor_3d(context, GGML_TYPE_F32, size, tokens, HEADS),
            ggml_new_tensor_3d(context, (enum ggml_type)key, size, WIRE_CELL_STEP, kv_heads),
            ggml_new_tensor_3d(context, (enum ggml_type)value_type, size, WIRE_CELL_STEP, kv_heads),
            ggml_new_tensor_2d(context, GGML_TYPE_F16, WIRE_CELL_STEP, tokens), 1, 0, cap);
        ggml_flash_attn_ext_add_sinks(mixed, sinks ? floats(probe, HEADS, 1) : NULL);
        copies |= ggml_backend_dev_supports_op(probe->device, mixed) &&
                  ggml_backend_buft_get_alloc_size(memory, mixed) > ggml_nbytes(mixed);
    }
    return copies;
}

/* A clamped SwiGLU always has a gate and a sigmoid never does. The rest are probed both ways. */
static Node *make_activation(const OpProbe *probe, Activation function, Node *x) {
    Node *gate = floats(probe, WIDTH, TOKENS);
    if (function != ACTIVATION_CLAMPED_SWIGLU) {
        (void)lower_activation(probe->context, function, x, NULL);
    }
    return function == ACTIVATION_SIGMOID ? x : lower_activation(probe->context, function, x, gate);
}

/* Makes a sample route, with two expert ids for each token. */
static Node *chosen_experts(const OpProbe *probe, int64_t tokens) {
    return ggml_new_tensor_2d(probe->context, GGML_TYPE_I32, 2, tokens);
}

static Node *make_route(const OpProbe *probe) {
    struct ggml_context *context = probe->context;
    Node *scores = ggml_soft_max(context, floats(probe, DEVICE_MAX_EXPERTS, TOKENS));
    Node *scales = ggml_repeat_4d(context, floats(probe, 1, EXPERTS), 1, EXPERTS, TOKENS, 1);
    (void)ggml_argsort(context, scores, GGML_SORT_ORDER_DESC);
    return ggml_get_rows(context, scales, chosen_experts(probe, TOKENS));
}

static Node *make_delta_nets(const OpProbe *probe) {
    struct ggml_context *context = probe->context;
    Node *gates = ggml_new_tensor_3d(context, GGML_TYPE_F32, 1, HEADS, TOKENS);
    Node *net = NULL;
    for (int64_t size = DEVICE_MIN_DELTA_HEAD; size <= DEVICE_MAX_DELTA_HEAD; size *= 2) {
        Node *x = ggml_repeat_4d(context, floats(probe, size, 1), size, HEADS, TOKENS, 1);
        x = ggml_scale(context, ggml_rms_norm(context, x, 1e-5F), 2);
        net = lower_delta_rule(context, (Node *[]){x, x, x}, ggml_softplus(context, gates),
                               ggml_sigmoid(context, gates), floats(probe, size * size * HEADS, 1));
    }
    return net;
}

/* Makes the nodes that an ability stands for. Returns NULL if this ggml lacks one of the ops. */
static Node *make_ability(const OpProbe *probe, DeviceAbility ability) {
    struct ggml_context *context = probe->context;
    Node *x = floats(probe, WIDTH, TOKENS);
    switch (ability) {
    case ABILITY_ARITHMETIC:
        (void)ggml_cont(context, ggml_transpose(context, ggml_add(context, x, x)));
        return ggml_mul(context, x, floats(probe, WIDTH, 1));
    case ABILITY_GATHER:
        return ggml_get_rows(context, x, ids(probe, GGML_TYPE_I32));
    case ABILITY_RMS_NORM:
        return ggml_rms_norm(context, x, 1e-5F);
    case ABILITY_LAYER_NORM:
        return ggml_norm(context, x, 1e-5F);
    case ABILITY_ROPE:
    case ABILITY_PARTIAL_ROPE:
        return make_rope(probe, ability == ABILITY_ROPE ? HEAD : HEAD / 2);
    case ABILITY_SILU:
    case ABILITY_GELU:
    case ABILITY_GELU_TANH:
    case ABILITY_RELU:
    case ABILITY_SIGMOID:
    case ABILITY_CLAMPED_SWIGLU:
        return make_activation(probe, (Activation)(ability - ABILITY_SILU), x);
    case ABILITY_ATTENTION:
    case ABILITY_SINKS:
        return make_attention(probe, ability == ABILITY_SINKS);
    case ABILITY_SCALE:
        return ggml_scale(context, x, 2);
    case ABILITY_TANH:
        return ggml_tanh(context, x);
    case ABILITY_FLASH_SINKS:
        (void)make_flash(probe, TYPE_F16, TYPE_F16, HEAD, 0, true);
        break;
    case ABILITY_FLASH_CAP:
        (void)make_flash(probe, TYPE_F16, TYPE_F16, CAPPED_HEAD, 30, false);
        break;
    case ABILITY_ROUTE:
        return make_route(probe);
    case ABILITY_EXPERT_BIASES:
        return ggml_add_id(context, ggml_reshape_3d(context, x, WIDTH, 2, TOKENS / 2),
                           floats(probe, WIDTH, EXPERTS), chosen_experts(probe, TOKENS / 2));
    case ABILITY_CONVOLVE:
        x = ggml_concat(context, floats(probe, 3, WIDTH), ggml_transpose(context, x), 0);
        return ggml_silu(context, ggml_ssm_conv(context, x, floats(probe, 4, WIDTH)));
    case ABILITY_DELTA_NET:
    case ABILITY_COUNT:
        return make_delta_nets(probe);
    }
    return x;
}

static bool multiplies(const OpProbe *probe, WeightType type, bool stacked) {
    const TypeTraits *ours = type_find(type);
    const enum ggml_type theirs = (enum ggml_type)type;
    if (ours == NULL || ours->unpack == NULL || type == TYPE_F64 || theirs >= GGML_TYPE_COUNT ||
        ggml_blck_size(theirs) != ours->block_values ||
        ggml_type_size(theirs) != ours->block_bytes) {
        return false;
    }
    struct ggml_context *context = probe->context;
    Node *matrix = ggml_new_tensor_3d(context, theirs, WIDTH, WIDTH, stacked ? EXPERTS : 1);
    for (int64_t tokens = 1; tokens <= WIDTH; tokens *= WIDTH) {
        Node *x = floats(probe, WIDTH, tokens);
        (void)(stacked
                   ? ggml_mul_mat_id(context, matrix, ggml_reshape_3d(context, x, WIDTH, 1, tokens),
                                     chosen_experts(probe, tokens))
                   : ggml_mul_mat(context, matrix, x));
    }
    return supports_nodes(probe);
}

/* Probes flash attention for one pair of KV types, with each head size that is whole blocks. */
static void probe_flash(const OpProbe *probe, uint32_t pair, DeviceFacts *facts) {
    const WeightType key = device_cache_type(pair / DEVICE_CACHE_TYPES);
    const WeightType value = device_cache_type(pair % DEVICE_CACHE_TYPES);
    for (uint32_t bit = 0; bit < 64; bit++) {
        const int64_t size = (bit + 1) * DEVICE_HEAD_STEP;
        if (size % type_find(key)->block_values == 0 &&
            size % type_find(value)->block_values == 0) {
            const uint64_t copies = make_flash(probe, key, value, size, 0, false);
            facts->flash_copy_types |= copies << (key != TYPE_F16 ? key : value);
            facts->flash_heads[pair] |= (uint64_t)supports_nodes(probe) << bit;
        }
    }
}

static void probe_ops(const OpProbe *probe, DeviceFacts *facts) {
    for (uint32_t ability = 0; ability < ABILITY_COUNT; ability++) {
        const bool exists = make_ability(probe, ability) != NULL;
        facts->abilities |= (uint64_t)(supports_nodes(probe) && exists) << ability;
    }
    for (uint32_t type = 0; type < TYPE_GGUF_LIMIT; type++) {
        facts->matrix_types |= (uint64_t)multiplies(probe, type, false) << type;
        facts->expert_types |= (uint64_t)multiplies(probe, type, true) << type;
    }
    for (uint32_t k = 0; k < DEVICE_CACHE_TYPES; k++) {
        const WeightType key = device_cache_type(k);
        (void)ggml_set_rows(probe->context,
                            ggml_new_tensor_2d(probe->context, (enum ggml_type)key, WIDTH, WIDTH),
                            floats(probe, WIDTH, TOKENS), ids(probe, GGML_TYPE_I64));
        facts->cache_types |= (uint64_t)supports_nodes(probe) << key;
        for (uint32_t v = 0; v < DEVICE_CACHE_TYPES; v++) {
            probe_flash(probe, k * DEVICE_CACHE_TYPES + v, facts);
        }
    }
}

/* Vulkan shows its limit on a tensor's size only by refusing ops, so this bisects for it. */
static uint64_t largest_tensor(const OpProbe *probe) {
    uint64_t fitting = 1;
    for (uint64_t most = 64 * GIB / (WIDTH * sizeof(float)); fitting < most;) {
        const uint64_t rows = (fitting + most + 1) / 2;
        (void)ggml_add(probe->context, floats(probe, WIDTH, (int64_t)rows),
                       floats(probe, WIDTH, 1));
        if (supports_nodes(probe)) {
            fitting = rows;
        } else {
            most = rows - 1;
        }
    }
    return fitting * WIDTH * sizeof(float);
}

static DeviceKind kind_of(const struct ggml_backend_dev_props *props, const char *backend) {
    /* ggml reports Vulkan's software drivers as discrete cards, and Apple's unified memory too. */
    static const char *const software[] = {"llvmpipe", "lavapipe", "SwiftShader"};
    bool is_software = props->type == GGML_BACKEND_DEVICE_TYPE_CPU;
    for (size_t i = 0; i < COUNT_OF(software); i++) {
        is_software |= strcasestr(props->description, software[i]) != NULL;
    }
    if (is_software) {
        return DEVICE_SOFTWARE;
    }
    /* ggml's CUDA back end calls every device discrete, even those of Jetson and DGX Spark. */
    static const char *const integrated[] = {"Tegra", "Xavier", "Orin", "Thor", "GB10"};
    bool is_shared = props->type != GGML_BACKEND_DEVICE_TYPE_GPU || strcmp(backend, "metal") == 0;
    for (size_t i = 0; i < COUNT_OF(integrated); i++) {
        is_shared |= strstr(props->description, integrated[i]) != NULL;
    }
    return is_shared ? DEVICE_SHARED : DEVICE_DISCRETE;
}

/* Resident memory varies from run to run with the page cache, and rounding alone would turn that
 * into jumps of 16 MiB. `least` lies well above the usual figure, so that plans are repeatable. */
static uint64_t stable_host_bytes(uint64_t resident_bytes, uint64_t least) {
    return size_round_up(size_max(resident_bytes, least), 16 * MIB);
}

static void probe_device(const OpProbe *probe, const BackendTraits *traits, DeviceFacts *facts) {
    const uint64_t before = os_peak_resident_bytes();
    ggml_backend_buffer_type_t memory = ggml_backend_dev_buffer_type(probe->device);
    facts->alignment = ggml_backend_buft_get_alignment(memory);
    const int64_t block = ggml_blck_size(GGML_TYPE_Q8_0);
    const size_t padded = ggml_backend_buft_get_alloc_size(
        memory, ggml_new_tensor_1d(probe->context, GGML_TYPE_Q8_0, block));
    facts->row_padding = padded / ggml_type_size(GGML_TYPE_Q8_0) * (uint64_t)block;
    facts->max_tensor_bytes = largest_tensor(probe);
    probe_ops(probe, facts);
    struct ggml_backend_dev_props props = {0};
    ggml_backend_dev_get_props(probe->device, &props);
    (void)snprintf(facts->name, sizeof facts->name, "%s", backend_device_name(probe->device));
    (void)snprintf(facts->description, sizeof facts->description, "%s", props.description);
    (void)snprintf(facts->backend, sizeof facts->backend, "%s", traits->name);
    (void)snprintf(facts->bus_id, sizeof facts->bus_id, "%s",
                   props.device_id != NULL ? props.device_id : "");
    facts->kind = kind_of(&props, traits->name);
    facts->total_bytes = props.memory_total;
    facts->free_bytes = size_min(props.memory_free, props.memory_total);
    facts->headroom_bytes =
        facts->kind == DEVICE_SOFTWARE ? SOFTWARE_HEADROOM_BYTES : traits->headroom_bytes;
    const uint64_t growth = size_sub(os_peak_resident_bytes(), before);
    facts->host_bytes =
        stable_host_bytes(growth, traits->least_driver_bytes / 4) + traits->host_headroom_bytes;
}

snug_status backend_probe(const char *backend, DeviceFacts facts[DEVICE_MAX_COUNT], size_t *bytes,
                          snug_error *error) {
    LoadedBackend loaded;
    TRY(backend_load(backend, &loaded, error));
    const size_t count = size_min(loaded.device_count, DEVICE_MAX_COUNT);
    *bytes = count * sizeof *facts;
    const uint64_t driver_bytes =
        stable_host_bytes(os_peak_resident_bytes(), loaded.traits->least_driver_bytes);
    OpProbe probe = {.context = ggml_init((struct ggml_init_params){
                         .mem_size = MAX_TENSORS * ggml_tensor_overhead(), .no_alloc = true})};
    for (uint32_t i = 0; i < count; i++) {
        probe.device = ggml_backend_reg_dev_get(loaded.registry, i);
        facts[i] = (DeviceFacts){.driver_bytes = driver_bytes};
        probe_device(&probe, loaded.traits, &facts[i]);
    }
    ggml_free(probe.context);
    return SNUG_OK;
}
