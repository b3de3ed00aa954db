/* Checks that a device can run ops, and counts the memory that the runtime will allocate there. */
#ifndef SNUG_PLAN_DEVICE_NEEDS_H
#define SNUG_PLAN_DEVICE_NEEDS_H

#include "plan/device/view.h"

/* Expresses ALiBi's slopes as ggml takes them: `*factor` times the standard series for `*max_bias`.
 * Returns false if they do not have that form. */
bool alibi_as_series(const AttentionOp *attention, float *max_bias, float *factor);

/* The summed needs of the ops on one device. It starts as zeros. */
typedef struct DeviceLoad {
    uint32_t layers, op_count;
    uint64_t graph_tensors; /* the ggml tensors that the ops' graphs take */
    bool has_output;
    uint64_t weight_bytes, cache_bytes;
    uint64_t neurons, neuron_bytes; /* sparse FFN neurons; weight_bytes includes their bytes */
    uint64_t slots, masks; /* a bit for each of the DeviceView's slots and masks that is used */
    uint64_t temporary_bytes;
    uint64_t pool_bytes;           /* what a back end may allocate by itself to run an op */
    uint64_t largest_matrix_bytes; /* the largest quantised matrix */
} DeviceLoad;

typedef struct Obstacle {
    char text[280]; /* why a device cannot run an op, such as "CANN0 cannot multiply Q4_K" */
} Obstacle;

/* Adds to `*load` the needs of a layer's experts or, without `experts`, of its other ops except
 * neurons. If the device cannot run them, this fills `*obstacle` and returns false instead. */
bool needs_count_layer(const Workload *workload, const DeviceFacts *device, uint32_t index,
                       bool experts, DeviceLoad *load, Obstacle *obstacle);

/* As needs_count_layer, for those of a sparse FFN op's neurons that go to the device. */
bool needs_count_neurons(const Workload *workload, const DeviceFacts *device, const Op *op,
                         DeviceLoad *load, Obstacle *obstacle);

typedef struct DeviceUse {
    uint64_t weights, cache, scratch, masks, headroom;
    uint64_t allocated; /* the total less the headroom */
    uint64_t total;
    WireScratch layout;
    WireSlot slots[MAX_SLOTS];
} DeviceUse;

void needs_lay_out_memory(const Workload *workload, const DeviceFacts *device,
                          const DeviceLoad *load, DeviceUse *use);

#endif
