/* The facts that probing a device yields: its memory, and the ops and types that it supports. The
 * planner knows nothing else of a device, so a JSON record of them gives the same plan anywhere. */
#ifndef SNUG_BACKEND_DEVICE_FACTS_H
#define SNUG_BACKEND_DEVICE_FACTS_H

#include "base/buffer.h"
#include "graph/graph.h"

#define DEVICE_MAX_COUNT 32
#define DEVICE_CACHE_TYPES 3
/* Flash attention is probed for the first 64 head sizes that are multiples of this. */
#define DEVICE_HEAD_STEP 8
/* CUDA has flash attention for heads wider than DEVICE_MAX_UNGROUPED_HEAD only where a multiple of
 * DEVICE_WIDE_HEAD_GROUP query heads share a KV head. It also accepts two, and then aborts. */
#define DEVICE_MAX_UNGROUPED_HEAD 256
#define DEVICE_WIDE_HEAD_GROUP 4
/* Routing is probed with DEVICE_MAX_EXPERTS, and delta nets with head sizes that are powers of two
 * in the range below. Snug never exceeds what was probed: CUDA would accept that, then abort. */
#define DEVICE_MAX_EXPERTS 512
#define DEVICE_MIN_DELTA_HEAD 32
#define DEVICE_MAX_DELTA_HEAD 128

typedef enum DeviceKind {
    DEVICE_DISCRETE, /* an accelerator with memory of its own */
    DEVICE_SHARED,   /* an accelerator that works in host memory */
    DEVICE_SOFTWARE, /* the CPU, behind a driver */
    DEVICE_KIND_COUNT
} DeviceKind;

/* The ops that a device may support, each with its name in records and messages. */
#define EACH_ABILITY(X)                                                                            \
    X(ABILITY_ARITHMETIC, "arithmetic") /* adding, multiplying and copying f32 */                  \
    X(ABILITY_GATHER, "gather")                                                                    \
    X(ABILITY_RMS_NORM, "rms_norm")                                                                \
    X(ABILITY_LAYER_NORM, "layer_norm")                                                            \
    X(ABILITY_ROPE, "rope")                                                                        \
    X(ABILITY_PARTIAL_ROPE, "partial_rope")                                                        \
    X(ABILITY_SILU, "silu")                                                                        \
    X(ABILITY_GELU, "gelu")                                                                        \
    X(ABILITY_GELU_TANH, "gelu_tanh")                                                              \
    X(ABILITY_RELU, "relu")                                                                        \
    X(ABILITY_SIGMOID, "sigmoid")                                                                  \
    X(ABILITY_CLAMPED_SWIGLU, "clamped_swiglu")                                                    \
    X(ABILITY_ATTENTION, "attention") /* two matmuls and a softmax, over an f16 KV cache */        \
    X(ABILITY_SCALE, "scale")                                                                      \
    X(ABILITY_TANH, "tanh")                                                                        \
    X(ABILITY_SINKS, "sinks")                                                                      \
    X(ABILITY_FLASH_SINKS, "flash_sinks")                                                          \
    X(ABILITY_FLASH_CAP, "flash_cap")                                                              \
    X(ABILITY_ROUTE, "route")                                                                      \
    X(ABILITY_EXPERT_BIASES, "expert_biases")                                                      \
    X(ABILITY_CONVOLVE, "convolve")                                                                \
    X(ABILITY_DELTA_NET, "delta_net")

#define ABILITY_ID(id, name) id,
typedef enum DeviceAbility { EACH_ABILITY(ABILITY_ID) ABILITY_COUNT } DeviceAbility;

typedef struct DeviceFacts {
    char name[32], description[128];
    char backend[16]; /* the X in the library's name, libggml-X */
    char bus_id[32];  /* the PCI address, or empty if it is unknown */
    DeviceKind kind;
    uint64_t total_bytes, free_bytes;
    uint64_t headroom_bytes; /* device memory that is left to the driver, whatever the model */
    uint64_t driver_bytes;   /* host memory that the driver takes once, for all its devices */
    uint64_t host_bytes;     /* host memory that the driver takes for this device */
    uint64_t alignment;
    uint64_t row_padding; /* a quantised tensor is padded to a multiple of this many columns */
    uint64_t max_tensor_bytes;
    uint64_t matrix_types, expert_types, cache_types; /* a bit for each supported WeightType */
    /* A KV type's bit is set if flash attention needs room after its result to copy that cache. */
    uint64_t flash_copy_types;
    uint64_t abilities; /* a bit for each DeviceAbility */
    /* The index is [type of keys][type of values]. Bit i is set if flash attention supports a head
     * size of (i + 1) × DEVICE_HEAD_STEP. */
    uint64_t flash_heads[DEVICE_CACHE_TYPES * DEVICE_CACHE_TYPES];
} DeviceFacts;

typedef struct DeviceList {
    uint32_t count;
    DeviceFacts items[DEVICE_MAX_COUNT];
    char failures[700]; /* a message about back ends whose probe failed, or empty */
} DeviceList;

static inline bool bit_is_set(uint64_t bits, uint64_t index) {
    return index < 64 && (bits >> index & 1) != 0;
}

static inline WeightType device_cache_type(uint32_t index) {
    return index == 0 ? TYPE_F16 : index == 1 ? TYPE_Q8_0 : TYPE_Q4_0;
}

/* ABILITY_SILU to ABILITY_CLAMPED_SWIGLU are in the same order as the Activation enum. */
static inline DeviceAbility device_activation_ability(Activation function) {
    return (DeviceAbility)(ABILITY_SILU + function);
}
_Static_assert(ABILITY_CLAMPED_SWIGLU - ABILITY_SILU == ACTIVATION_CLAMPED_SWIGLU, "same order");

const char *device_kind_name(uint32_t kind);
const char *device_ability_name(uint32_t ability);

bool device_has_flash(const DeviceFacts *device, WeightType keys, WeightType values,
                      const AttentionOp *attention);

/* Returns the bytes that a tensor takes on the device, with its padding and alignment. */
uint64_t device_tensor_bytes(const DeviceFacts *device, WeightType type, uint64_t columns,
                             uint64_t rows);

/* Appends the devices' facts as JSON, and a NUL. Returns false past the ledger's limit. */
bool device_record_write(const DeviceList *devices, Buffer *text);

/* Reads what device_record_write wrote. A missing or malformed file gives SNUG_BAD_USAGE. */
snug_status device_record_read(Ledger *ledger, const char *path, DeviceList *devices,
                               snug_error *error);

#endif
