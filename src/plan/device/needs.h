/* What ops need of a device. The planner counts these, and the runtime asks for the same. */
#ifndef SNUG_PLAN_DEVICE_NEEDS_H
#define SNUG_PLAN_DEVICE_NEEDS_H

#include "plan/device/view.h"

/* ALiBi's slopes in ggml's terms: `*factor` times the usual series for `*max_bias`. */
bool alibi_as_series(const AttentionOp *attention, float *max_bias, float *factor);

/* The sum of some stages' needs. Start from zeros. */
typedef struct DeviceLoad {
    uint32_t layers, op_count;
    uint64_t graph_tensors; /* that the module makes of its ops */
    bool has_output;
    uint64_t weight_bytes, cache_bytes;
    uint64_t neurons, neuron_bytes; /* the latter are among the weights */
    uint64_t slots, masks;          /* a bit for each */
    uint64_t temporary_bytes;
    uint64_t pool_bytes;           /* what a back end may allocate by itself to run an op */
    uint64_t largest_matrix_bytes; /* of the quantised ones */
} DeviceLoad;

typedef struct Obstacle {
    char text[200]; /* follows the device's name: "cannot multiply Q4_K" */
} Obstacle;

/* Adds a stage's experts, or all of it but them and its neurons. False, with `*why` and a spoilt
 * `*load`, if the device cannot run that. */
bool load_add_layer(const Workload *workload, const DeviceFacts *device, uint32_t index,
                    bool experts, DeviceLoad *load, Obstacle *obstacle);

/* The same for the hot neurons of an op. */
bool load_add_neurons(const Workload *workload, const DeviceFacts *device, const Op *op,
                      DeviceLoad *load, Obstacle *obstacle);

typedef struct DeviceUse {
    uint64_t weights, cache, scratch, masks, headroom;
    uint64_t allocated; /* all but the headroom */
    uint64_t total;
    WireScratch layout;
    WireSlot slots[MAX_SLOTS];
} DeviceUse;

void load_measure(const Workload *workload, const DeviceFacts *device, const DeviceLoad *load,
                  DeviceUse *use);

#endif
