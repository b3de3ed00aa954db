/* The executor. A runtime holds one model's weight store, KV cache and scratch as a plan has sized
 * them, and runs forward passes. */
#ifndef SNUG_RUNTIME_RUNTIME_H
#define SNUG_RUNTIME_RUNTIME_H

#include "kv/page_stream.h"
#include "runtime/rewind.h"
#include "weights/store.h"

typedef struct Devices Devices;

typedef enum CopyUse {
    COPY_UNUSED,
    /* The pass also writes what the low-bit copy lacks, from the rows that it reads. With resident
     * weights it writes only a part, so that a short answer does not pay for all of it. */
    COPY_WRITE,
    /* A draft pass. Its logits mean nothing unless weight_store_has_copy holds afterwards. */
    COPY_READ
} CopyUse;

/* The input of a pass: at most the plan's `batch` tokens, and at most its `output_rows` outputs. */
typedef struct TokenBatch {
    const int32_t *tokens; /* those of each span in turn, all inside the vocabulary */
    const Span *spans;
    uint32_t span_count;
    /* Only a runtime without devices and ranks takes the next two. */
    CopyUse copy;
    const TreeRow *tree; /* one for each token; or NULL */
} TokenBatch;

/* The other ranks of a cluster, as a runtime sees them. cluster/relay.c implements this. */
typedef struct RankLink RankLink;
struct RankLink {
    uint32_t count;    /* the number of ranks, which is also the most passes in flight */
    bool is_congested; /* many KV cache edits wait to be sent with the next pass */
    /* Starts the other ranks on their layers, which come before this rank's. Copies `batch`. */
    void (*submit)(RankLink *link, const TokenBatch *batch);
    /* Runs this rank's layers for the oldest pass in flight. */
    snug_status (*complete)(RankLink *link, TokenBatch *batch, const float **logits,
                            snug_error *error);
    /* These carry out OP_RECEIVE, from the previous rank, and OP_SEND, to the next. */
    snug_status (*receive)(RankLink *link, float *values, uint64_t count, snug_error *error);
    snug_status (*send)(RankLink *link, const float *values, uint64_t count, snug_error *error);
};

/* A hook that sees each value which the CPU computes. Passes then end after `op_count` ops. */
typedef struct PassWatcher {
    snug_status (*see)(void *user, ValueId id, const float *values, uint32_t rows,
                       snug_error *error);
    void *user;
    uint32_t op_count;
} PassWatcher;

typedef struct Runtime {
    const Plan *plan;
    CpuBackend cpu;
    WeightStore weights;
    KvCache cache;
    uint8_t *activations; /* with devices, this memory is shared with their module's process */
    Rewind rewind;
    bool has_scratch;
    uint8_t *head_trails; /* each sequence's last hidden states, for a drafting head; or NULL */
    Devices *devices;     /* or NULL */
    RankLink *ranks;      /* or NULL */
    uint32_t in_flight;   /* passes that were submitted and have not completed */
    TokenBatch submitted; /* the pass in flight, without a cluster */

    /* Makes the engine load weights again that were shed, in the middle of a pass; or NULL. */
    snug_status (*reload_weights)(void *user, snug_error *error);
    void *user;
    bool is_computing;  /* a pass is between its first op and its last, so no page may move */
    bool ran_last_pass; /* if that pass failed, then only for sequences that have a lost page */

    snug_error fault;           /* why a pass failed; every later pass fails the same way */
    snug_error out_of_range;    /* the last number that was too large or small for the KV cache */
    const PassWatcher *watcher; /* or NULL */
} Runtime;

/* Borrows all of its arguments. Destroy `*created` whether or not this succeeds. It needs a
 * runtime_resize to load the weights, and then devices_start if the plan uses devices. */
snug_status runtime_create(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                           Pool *pool, Reader *reader, Runtime **created, snug_error *error);
/* Moves to a plan of the same shape with other weights resident, and keeps the KV cache. After a
 * failure no weights are loaded, and no pass may run until a later call succeeds. */
snug_status runtime_resize(Runtime *runtime, const Plan *plan, const snug_progress *progress,
                           snug_error *error);
/* Frees the activations and the kernels' scratch. No pass may run before the next runtime_resize,
 * and none at all with devices. */
void runtime_release_scratch(Runtime *runtime);
/* Accepts NULL. */
void runtime_destroy(Runtime *runtime);

/* Runs this process's ops on a batch. `*logits` has a row for each output, and is valid until the
 * next pass. The KV cache gets its pages first, and then nothing is allocated. A failure that
 * leaves `fault` unset is the cache's `trouble`, and the runtime stays usable. */
snug_status runtime_forward(Runtime *runtime, const TokenBatch *batch, const float **logits,
                            snug_error *error);

/* For head.c: runs a drafting head's ops, without its OP_RECALL and its output matrix. The KV cache
 * must be ready and the matrices resident. */
snug_status runtime_run_head(Runtime *runtime, const TokenBatch *batch, snug_error *error);

/* A pass through the whole model takes two calls, so that the ranks of a cluster can work on
 * several at once. At most runtime_depth passes may be in flight. Without a cluster that is one,
 * whose spans and tokens are borrowed, and completing it does all the work. */
void runtime_submit(Runtime *runtime, const TokenBatch *batch);
/* Ends the oldest pass, also if it fails, and sets `*batch` to its input. */
snug_status runtime_complete(Runtime *runtime, TokenBatch *batch, const float **logits,
                             snug_error *error);

static inline const Graph *runtime_graph(const Runtime *runtime) {
    return runtime->plan->request.graph;
}

static inline float *runtime_value(const Runtime *runtime, ValueId id) {
    return (float *)(runtime->activations + runtime->plan->value_offsets[id]);
}

static inline uint32_t runtime_depth(const Runtime *runtime) {
    return runtime->ranks != NULL ? runtime->ranks->count : 1;
}

/* ---- Guards for the f16 range of the KV cache. See cache_range.c. ---- */

/* Call this before an attention op. `keys` and `values` are NULL if the op shares a KV cache,
 * and `queries` if it only stores. */
void cache_range_check_inputs(Runtime *runtime, const AttentionOp *attention, float *queries,
                              float *keys, float *values, uint32_t tokens);

/* Detects values that underflowed. Call this after attention's output matmul, before its bias. */
void cache_range_check_projection(Runtime *runtime, const Weight *matrix, const float *in,
                                  float *out, uint32_t tokens);

/* Returns SNUG_BAD_MODEL, with the likely cause of logits that are not finite at `position`. */
snug_status cache_range_explain_logits(const Runtime *runtime, size_t position, snug_error *error);

#endif
