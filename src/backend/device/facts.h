/* What a device answered when it was asked. The planner knows nothing else of it, so a record of
 * these answers gives the same plan on any machine. */
#ifndef SNUG_BACKEND_DEVICE_FACTS_H
#define SNUG_BACKEND_DEVICE_FACTS_H

#include "base/buffer.h"
#include "graph/graph.h"

#define DEVICE_MAX_COUNT 32
#define DEVICE_CACHE_TYPES 3
/* Flash attention is asked about for the multiples of this, up to 64 of them. */
#define DEVICE_HEAD_STEP 8
/* Routing is asked about for this many experts, and delta nets for the powers of two between these
 * sizes of head. CUDA claims the other sizes too, and then aborts. */
#define DEVICE_MAX_EXPERTS 512
#define DEVICE_MIN_DELTA_HEAD 32
#define DEVICE_MAX_DELTA_HEAD 128

typedef enum DeviceKind {
    DEVICE_DISCRETE, /* has memory of its own */
    DEVICE_SHARED,   /* an accelerator that works in host memory */
    DEVICE_SOFTWARE, /* the CPU, behind a driver */
    DEVICE_KIND_COUNT
} DeviceKind;

typedef enum DeviceAbility {
    ABILITY_ARITHMETIC, /* adding, multiplying and copying f32 */
    ABILITY_GATHER,
    ABILITY_RMS_NORM,
    ABILITY_LAYER_NORM,
    ABILITY_ROPE,
    ABILITY_PARTIAL_ROPE,
    ABILITY_SILU,
    ABILITY_GELU,
    ABILITY_GELU_TANH,
    ABILITY_RELU,
    ABILITY_SIGMOID,
    ABILITY_CLAMPED_SWIGLU,
    ABILITY_ATTENTION, /* as two products and a softmax, over an f16 cache */
    ABILITY_SCALE,
    ABILITY_TANH,
    ABILITY_SINKS,
    ABILITY_FLASH_SINKS,
    ABILITY_FLASH_CAP,
    ABILITY_ROUTE,
    ABILITY_EXPERT_BIASES,
    ABILITY_CONVOLVE,
    ABILITY_DELTA_NET,
    ABILITY_COUNT
} DeviceAbility;

typedef struct DeviceFacts {
    char name[32], description[128];
    char backend[16]; /* the X of libggml-X */
    char bus_id[32];  /* empty if it is unknown */
    DeviceKind kind;
    uint64_t total_bytes, free_bytes;
    uint64_t headroom_bytes; /* of its memory, left to the driver whatever the model */
    uint64_t driver_bytes;   /* of host memory, once for all the devices of its back end */
    uint64_t host_bytes;     /* of host memory, for this device */
    uint64_t alignment;
    uint64_t row_padding; /* a quantised tensor is padded to a multiple of this many columns */
    uint64_t max_tensor_bytes;
    uint64_t matrix_types, expert_types, cache_types; /* a bit for each weight_type */
    /* The cache types for which flash attention writes working copies behind its result. */
    uint64_t flash_copy_types;
    uint64_t abilities; /* a bit for each device_ability */
    /* For each type of keys and of values, bit i stands for heads of (i + 1) steps. */
    uint64_t flash_heads[DEVICE_CACHE_TYPES][DEVICE_CACHE_TYPES];
} DeviceFacts;

typedef struct DeviceList {
    uint32_t count;
    DeviceFacts items[DEVICE_MAX_COUNT];
    char trouble[700]; /* the back ends that failed when they were asked; or empty */
} DeviceList;

static inline bool bit_is_set(uint64_t bits, uint64_t index) {
    return index < 64 && (bits >> index & 1) != 0;
}

static inline WeightType device_cache_type(uint32_t index) {
    return index == 0 ? TYPE_F16 : index == 1 ? TYPE_Q8_0 : TYPE_Q4_0;
}

/* The abilities from ABILITY_SILU on are in the order of the activations. */
static inline DeviceAbility device_activation_ability(Activation function) {
    return (DeviceAbility)(ABILITY_SILU + function);
}
_Static_assert(ABILITY_CLAMPED_SWIGLU - ABILITY_SILU == ACTIVATION_CLAMPED_SWIGLU, "see above");

const char *device_kind_name(uint32_t kind);
const char *device_ability_name(uint32_t ability);

bool device_has_flash(const DeviceFacts *device, WeightType keys, WeightType values,
                      const AttentionOp *attention);

/* What a tensor takes in the device's memory. */
uint64_t device_tensor_bytes(const DeviceFacts *device, WeightType type, uint64_t columns,
                             uint64_t rows);

/* Appends the text and a NUL. False past the ledger's limit. */
bool record_write(const DeviceList *devices, Buffer *text);

/* A file that is missing or wrong is SNUG_BAD_USAGE. */
snug_status record_read(Ledger *ledger, const char *path, DeviceList *devices, snug_error *error);

#endif
