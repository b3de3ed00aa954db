/* The tensors that an op keeps on a device: its weights, and what it remembers of each sequence. */
#ifndef SNUG_PLAN_DEVICE_TENSORS_H
#define SNUG_PLAN_DEVICE_TENSORS_H

#include "backend/cpu/cpu.h"
#include "plan/device/stages.h"

/* A model at one context and batch. */
typedef struct workload {
    const outline *cut;
    uint32_t context, batch, output_rows, sequences, snapshots;
    cache_types cache;
    bool symmetric;       /* see recode_is_symmetric */
    uint32_t *hot_counts; /* for each layer of neurons, how many are on its device */
} workload;

static inline uint32_t workload_hot_count(const workload *work, const op *step) {
    return work->hot_counts[step->neurons.layer];
}

/* Of one sequence, for an attention op. */
uint32_t device_cache_cells(const workload *work, const attention_op *attention);

/* Fills the places of wire_op's `held`. An unused one has no rows. */
void op_held_tensors(const workload *work, const device_facts *device, const op *step,
                     wire_tensor held[WIRE_MAX_HELD]);

/* The vector that fills a place, or NO_ID. */
vector_id op_held_vector(const outline *cut, const op *step, int place);

/* The matrices that fill a place, one above the other; NULL past the last. */
const weight *op_held_matrix(const graph *model, const op *step, int place, uint32_t index);

#endif
