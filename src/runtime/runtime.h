/* Carries out a plan: holds the weights, the cache and the scratch, and runs forward passes. */
#ifndef SNUG_RUNTIME_RUNTIME_H
#define SNUG_RUNTIME_RUNTIME_H

#include "kv/kv_cache.h"
#include "weights/weights.h"

typedef struct Devices Devices;

/* Is shown each value that the CPU computes. Passes end after `op_count` ops. */
typedef struct PassWatcher {
    snug_status (*see)(void *user, ValueId id, const float *values, uint32_t rows,
                       snug_error *error);
    void *user;
    uint32_t op_count;
} PassWatcher;

typedef struct Runtime {
    const Plan *plan;
    CpuBackend cpu;
    Weights weights;
    KvCache cache;
    Devices *devices;           /* or NULL */
    struct Relay *relay;        /* carries the values of OP_RECEIVE and OP_SEND; or NULL */
    uint8_t *activations;       /* with accelerators, memory that is shared with their module */
    snug_error fault;           /* why a pass failed; every later pass fails the same way */
    snug_error out_of_range;    /* what last left the range of the cache, if anything has */
    const PassWatcher *watcher; /* or NULL */
} Runtime;

/* Consecutive tokens of one sequence. */
typedef struct Span {
    uint32_t sequence, position, count;
    uint32_t outputs; /* logits are wanted for this many of its last tokens */
    bool extended;    /* the sequence is longer than the graph's `extended_after` */
} Span;

/* At most the plan's batch of tokens and its output_rows of outputs. */
typedef struct TokenBatch {
    const int32_t *tokens; /* of each span in turn, all inside the vocabulary */
    const Span *spans;
    uint32_t span_count;
    MatmulPath path, output_path;
} TokenBatch;

/* Borrows all of its arguments. A plan that uses devices needs devices_start as well. */
snug_status runtime_create(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                           Pool *pool, const snug_progress *progress, Runtime **created,
                           snug_error *error);
/* Accepts NULL. */
void runtime_destroy(Runtime *runtime);

/* `*logits` has a row for each output, valid until the next pass. Allocates nothing. */
snug_status runtime_forward(Runtime *runtime, const TokenBatch *batch, const float **logits,
                            snug_error *error);

/* Bytes that the disk has delivered for weights so far, loading included. */
uint64_t runtime_read_bytes(const Runtime *runtime);
/* All zero unless experts are read on demand. */
ExpertUse runtime_expert_use(const Runtime *runtime);

#endif
