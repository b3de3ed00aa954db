/* A model's weights in the homes that the plan gave them. */
#ifndef SNUG_WEIGHTS_WEIGHTS_H
#define SNUG_WEIGHTS_WEIGHTS_H

#include "weights/expert_cache.h"
#include "weights/neuron_store.h"
#include "weights/streamer.h"

typedef struct PlacedMatrix {
    const uint8_t *rows;          /* the resident ones */
    const uint32_t *column_order; /* or NULL */
} PlacedMatrix;

/* The next piece to ask the disk for. Reading runs ahead of the compute, into the next pass too. */
typedef struct ReadCursor {
    uint32_t op, row;
    bool in_next_pass;
    uint32_t pass_end; /* the ops of the pass that is running */
} ReadCursor;

typedef struct Weights {
    Ledger *ledger;
    const Checkpoint *checkpoint;
    uint64_t version; /* weights_version, when they were loaded */
    const Graph *graph;
    const Plan *plan;
    Pool *pool;
    PlacedMatrix *matrices;
    const float **vectors;
    Mappings mapped;
    uint8_t *owned, *vector_memory, *staging;
    Streamer *streamer;
    ReadCursor ahead;
    ExpertCache *experts; /* or NULL */
    NeuronStore *neurons; /* or NULL */
} Weights;

/* Release `weights` whether or not this succeeds. */
snug_status weights_load(Weights *weights, Ledger *ledger, const Checkpoint *checkpoint,
                         const Plan *plan, Pool *pool, const snug_progress *progress,
                         snug_error *error);
void weights_release(Weights *weights);

/* Differs once a change to one of the files has been accepted. */
uint64_t weights_version(const Checkpoint *checkpoint);
/* Fails if a file has changed or could not be read, since wrong bytes may have been used. */
snug_status weights_check_files(const Weights *weights, snug_error *error);

/* A pass runs ops [0, op_count), which is all of them or those before the first output op. */
void weights_begin_pass(Weights *weights, uint32_t op_count);

/* Multiplies the prepared input by a whole matrix. Matrices must come in the order of their ops.
 * `gates` is the op's in[1], or NULL. */
snug_status weights_multiply(Weights *weights, const CpuBackend *cpu, MatrixId id,
                             const MatmulInput *input, const float *gates, float *out,
                             snug_error *error);

#endif
