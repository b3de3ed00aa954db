/* Plans the memory of a sparse model's neurons. Ranked by how often they fire, the first may be on
 * a device, the next have slots in memory, and the rest are read when a token wants them. */
#ifndef SNUG_PLAN_HOST_NEURONS_H
#define SNUG_PLAN_HOST_NEURONS_H

#include "plan/plan.h"

/* The bytes that the cache's eviction policy keeps for each neuron or expert that is not mapped. */
#define POLICY_ENTRY_BYTES 12

/* The most buffer space that reading one neuron's rows takes, with reads aligned to `alignment`. */
uint64_t neuron_read_bytes(const GraphNeurons *layer, uint64_t alignment);

/* The sizes of all neurons of a model that are not on a device. */
typedef struct NeuronSizes {
    uint64_t mapped_bytes, owned_bytes; /* when all neurons are resident */
    uint64_t all_slot_bytes;            /* a slot for every neuron */
    uint64_t hot_bytes;   /* neurons that are more worth caching than dense matrix rows */
    uint64_t table_bytes; /* the tables of the cache's eviction policy */
    uint64_t least_read_bytes, best_read_bytes; /* sizes of the buffer for reading neurons */
    uint32_t layers;
} NeuronSizes;

void neuron_sizes_add(NeuronSizes *sizes, const Graph *graph, const Op *op);

/* How many of a layer's neurons fire on more than `rate` of the tokens, in whole blocks. */
uint32_t neurons_hotter_than(const GraphNeurons *layer, double rate);

/* Returns how many of the neurons ranked `rank` or later fire for a token, on average. */
double neurons_expected_from(const GraphNeurons *layer, uint32_t rank);

/* Fills `plan->neurons`, and returns the bytes that the slots take. The hottest neurons of all
 * layers get slots, within `room` bytes. A room of SIZE_HUGE makes all resident. */
uint64_t neurons_keep_hottest(Plan *plan, uint64_t room);

#endif
