/* Carries out a plan: holds the weights, the cache and the scratch, and runs forward passes. */
#ifndef SNUG_RUNTIME_RUNTIME_H
#define SNUG_RUNTIME_RUNTIME_H

#include "kv/kv_cache.h"
#include "weights/weights.h"

typedef struct devices devices;

/* Is shown each value that the CPU computes. Passes end after `op_count` ops. */
typedef struct pass_watcher {
    snug_status (*see)(void *user, value_id id, const float *values, uint32_t rows,
                       snug_error *error);
    void *user;
    uint32_t op_count;
} pass_watcher;

typedef struct runtime {
    const plan *chosen;
    cpu backend;
    weights loaded;
    kv_cache cache;
    devices *accelerators;       /* or NULL */
    struct relay *pipe;          /* carries the values of OP_RECEIVE and OP_SEND; or NULL */
    uint8_t *activations;        /* with accelerators, memory that is shared with their module */
    snug_error fault;            /* why a pass failed; every later pass fails the same way */
    snug_error out_of_range;     /* what last left the range of the cache, if anything has */
    const pass_watcher *watcher; /* or NULL */
} runtime;

/* Consecutive tokens of one sequence. */
typedef struct span {
    uint32_t sequence, position, count;
    uint32_t outputs; /* logits are wanted for this many of its last tokens */
    bool extended;    /* the sequence is longer than the graph's `extended_after` */
} span;

/* At most the plan's batch of tokens and its output_rows of outputs. */
typedef struct token_batch {
    const int32_t *tokens; /* of each span in turn, all inside the vocabulary */
    const span *spans;
    uint32_t span_count;
    matmul_path path, output_path;
} token_batch;

/* Borrows all of its arguments. A plan that uses devices needs devices_start as well. */
snug_status runtime_create(ledger *book, const checkpoint *source, const plan *chosen,
                           pool *workers, const snug_progress *progress, runtime **created,
                           snug_error *error);
/* Accepts NULL. */
void runtime_destroy(runtime *machine);

/* `*logits` has a row for each output, valid until the next pass. Allocates nothing. */
snug_status runtime_forward(runtime *machine, const token_batch *work, const float **logits,
                            snug_error *error);

/* Bytes that the disk has delivered for weights so far, loading included. */
uint64_t runtime_read_bytes(const runtime *machine);
/* All zero unless experts are read on demand. */
expert_use runtime_expert_use(const runtime *machine);

#endif
