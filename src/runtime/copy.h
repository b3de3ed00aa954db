/* Writes a matrix's low-bit copy from the rows that a pass reads anyway.
 *
 * A few input columns carry far larger values than the rest, and rounding their weights costs most.
 * So, as in AWQ, the copy has each column's weights times a scale that grows with its inputs, and a
 * draft divides the inputs by it. The inputs are sampled from the passes before the copy is
 * written. */
#ifndef SNUG_RUNTIME_COPY_H
#define SNUG_RUNTIME_COPY_H

#include "weights/store.h"

/* Whether the plan has a copy of the matrix that is not written yet. */
static inline bool copy_is_due(const WeightStore *store, MatrixId id) {
    return store->matrices[id].copy_scales != NULL && !store->matrices[id].is_copied;
}

/* Notes how large the last few of `count` rows of a matrix's input are. */
void copy_sample_inputs(WeightStore *store, MatrixId id, const float *rows, uint32_t count);

/* Call copy_write for each group of the matrix's rows, between the other two. Afterwards its
 * `copy_scales` are what a draft must multiply the inputs by. */
void copy_begin(WeightStore *store, MatrixId id);
void copy_write(const WeightStore *store, const CpuBackend *cpu, const MatrixScan *scan);
void copy_end(WeightStore *store, MatrixId id);

#endif
