/* The tensors that an op keeps on a device: its weights, and what it remembers of each sequence. */
#ifndef SNUG_PLAN_DEVICE_TENSORS_H
#define SNUG_PLAN_DEVICE_TENSORS_H

#include "backend/cpu/cpu.h"
#include "plan/device/stages.h"

/* A model at one context and batch. */
typedef struct Workload {
    const Outline *cut;
    uint32_t context, batch, output_rows, sequences, snapshots;
    CacheTypes cache;
    bool symmetric;       /* see recode_is_symmetric */
    uint32_t *hot_counts; /* for each layer of neurons, how many are on its device */
} Workload;

static inline uint32_t workload_hot_count(const Workload *workload, const Op *op) {
    return workload->hot_counts[op->layer];
}

/* Of one sequence, for an attention op. */
uint32_t device_cache_cells(const Workload *workload, const AttentionOp *attention);

/* Fills the places of wire_op's `held`. An unused one has no rows. */
void op_held_tensors(const Workload *workload, const DeviceFacts *device, const Op *op,
                     WireTensor held[WIRE_MAX_HELD]);

/* The vector that fills a place, or NO_ID. */
VectorId op_held_vector(const Outline *cut, const Op *op, int place);

/* The matrices that fill a place, one above the other; NULL past the last. */
const Weight *op_held_matrix(const Graph *graph, const Op *op, int place, uint32_t index);

#endif
