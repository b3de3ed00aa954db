/* Sizes the memory of a sparse model's neurons. Ranked by how often they fire, the first may be on
 * a device, the next have slots in memory, and the rest are read when a token wants them. */
#ifndef SNUG_PLAN_HOST_NEURONS_H
#define SNUG_PLAN_HOST_NEURONS_H

#include "plan/plan.h"

/* What the runtime keeps for each neuron of a layer that is not mapped. */
#define NEURON_TABLE_BYTES 10
/* And once, for its list of reads. */
#define NEURON_READER_BYTES (UINT64_C(64) << 10)

static inline const GraphNeurons *neurons_of(const Graph *graph, const Op *op) {
    return &graph->neurons[op->neurons.layer];
}

/* One neuron's rows, back to back. */
uint64_t neuron_slot_bytes(const GraphNeurons *layer);
/* The most of REGION_NEURON_READS that one neuron's rows take at a time. */
uint64_t neuron_read_bytes(const GraphNeurons *layer, uint64_t alignment);

/* All neurons of a model that are not on a device. */
typedef struct NeuronSizes {
    uint64_t mapped_bytes, owned_bytes; /* when all are resident */
    uint64_t all_slot_bytes;
    uint64_t hot_bytes; /* of the slots that save more time than a matrix of their size would */
    uint64_t table_bytes;
    uint64_t least_read_bytes, best_read_bytes; /* for REGION_NEURON_READS */
    uint32_t layers;
} NeuronSizes;

void neuron_sizes_add(NeuronSizes *sizes, const Graph *graph, const Op *op);

/* How many of a layer's neurons fire more often than `rate`: whole blocks, or all. */
uint32_t neurons_hotter_than(const GraphNeurons *layer, double rate);

/* How many of the neurons from `rank` on a token wants, on average. */
double neurons_expected_from(const GraphNeurons *layer, uint32_t rank);

/* Both fill `made->neurons`. The second gives slots to the hottest neurons of all layers, for up to
 * `room` bytes, and returns the bytes that they take. */
void neurons_keep_all(Plan *plan);
uint64_t neurons_keep_hottest(Plan *plan, uint64_t room);

#endif
