/* A model's weights in the homes that the plan gave them. */
#ifndef SNUG_WEIGHTS_WEIGHTS_H
#define SNUG_WEIGHTS_WEIGHTS_H

#include "weights/expert_cache.h"
#include "weights/neuron_store.h"
#include "weights/streamer.h"

typedef struct placed_matrix {
    const uint8_t *rows;          /* the resident ones */
    const uint32_t *column_order; /* or NULL */
} placed_matrix;

/* The next piece to ask the disk for. Reading runs ahead of the compute, into the next pass too. */
typedef struct read_cursor {
    uint32_t op, row;
    bool in_next_pass;
    uint32_t pass_end; /* the ops of the pass that is running */
} read_cursor;

typedef struct weights {
    ledger *book;
    const checkpoint *source;
    uint64_t version; /* weights_version, when they were loaded */
    const graph *model;
    const plan *chosen;
    pool *workers;
    placed_matrix *matrices;
    const float **vectors;
    mappings mapped;
    uint8_t *owned, *vector_memory, *staging;
    streamer *reader;
    read_cursor ahead;
    expert_cache *experts; /* or NULL */
    neuron_store *neurons; /* or NULL */
} weights;

/* Release `loaded` whether or not this succeeds. */
snug_status weights_load(weights *loaded, ledger *book, const checkpoint *source,
                         const plan *chosen, pool *workers, const snug_progress *progress,
                         snug_error *error);
void weights_release(weights *loaded);

/* Differs once a change to one of the files has been accepted. */
uint64_t weights_version(const checkpoint *source);
/* Fails if a file has changed or could not be read, since wrong bytes may have been used. */
snug_status weights_check_files(const weights *loaded, snug_error *error);

/* A pass runs ops [0, op_count), which is all of them or those before the first output op. */
void weights_begin_pass(weights *loaded, uint32_t op_count);

/* Multiplies the prepared input by a whole matrix. Matrices must come in the order of their ops.
 * `gates` is the op's in[1], or NULL. */
snug_status weights_multiply(weights *loaded, const cpu *backend, matrix_id id,
                             const matmul_input *input, const float *gates, float *out,
                             snug_error *error);

#endif
