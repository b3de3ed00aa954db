/* The weight store holds one model's weights where a plan has placed them, and delivers them to a
 * forward pass in groups of rows. The executor acquires a group, computes on it and releases it.
 * Two policies decide which rows stay resident:
 *
 * - Pinning (matrices.c). A pass scans the dense matrices cyclically, so the plan pins the first
 *   rows of each, and the other rows are read ahead of the compute on every pass.
 * - Frequency (frequency.c, for experts.c and neurons.c). The plan gives each layer a number of
 *   slots, a resize fills them with the most used experts or neurons, and the others are read on
 *   demand.
 *
 * A pass allocates nothing. After a pass has failed, the store must be resized or unloaded. */
#ifndef SNUG_WEIGHTS_STORE_H
#define SNUG_WEIGHTS_STORE_H

#include "os/fault_guard.h"
#include "os/thread.h"
#include "plan/host/experts.h"
#include "weights/frequency.h"
#include "weights/reader.h"

#define LAYER_BUFFERS 3
/* One call delivers at most this many resident experts. */
#define MAX_HITS_AT_ONCE 64

typedef struct ResidentMatrix {
    uint32_t loaded_rows; /* how many rows of the matrix's buffer hold weights */
    float *copy_scales;   /* for each column; runtime/copy.c says what. NULL without a copy */
    uint32_t copy_samples;
    bool is_copied;               /* its low-bit copy has been written */
    const uint32_t *column_order; /* for a GPTQ matrix with reordered columns; otherwise NULL */
} ResidentMatrix;

/* The experts or neurons of one op. They are either all mapped, or cached in slots. A slot has a
 * part in each buffer: a neuron has a row in each, and an expert lies wholly in the first. */
typedef struct CachedLayer {
    const Op *op;
    RowBuffer *buffers; /* LAYER_BUFFERS of the store's buffers */
    uint64_t slot_bytes[LAYER_BUFFERS];
    FileRange ranges[LAYER_BUFFERS]; /* what each buffer maps in a mapped layer; may be empty */
    bool mapped;
    bool repacks;           /* experts arrive in the ring, and are repacked from there */
    uint64_t repack_offset; /* where in its ring slot an uncached expert is repacked to */
    FrequencyPolicy policy; /* has no tables in a mapped layer of neurons */
    uint64_t missing_bytes; /* what the current resize has to load */
    uint32_t passes;
} CachedLayer;

/* The next row group to request. Read-ahead continues into the next pass. */
typedef struct ReadCursor {
    uint32_t op, row;
    bool in_next_pass;
    uint32_t pass_op_count; /* how many ops the current pass runs */
} ReadCursor;

/* Running totals. An expert counts once in a pass, however many tokens use it, and only while
 * experts are read on demand. A prefetched expert counts as a miss. */
typedef struct WeightUse {
    uint64_t read_bytes; /* read past the page cache, for passes and for loading */
    uint64_t expert_hits, expert_misses;
} WeightUse;

/* A store points into itself, so it must not be moved. */
typedef struct WeightStore {
    Ledger *ledger;
    Pool *pool;
    const Checkpoint *checkpoint;
    uint64_t version; /* the files' checkpoint_version when the store was made */
    ReadSource source;
    WeightUse use;
    OsMutex shed_lock; /* guards `resizing`, writes to `shed`, shedding and unloading */
    bool resizing;     /* a resize is changing the buffers */
    atomic_bool shed;
    /* If set, a resize calls this after each small step. It may call weight_store_shed. */
    void (*on_load_step)(void *user);
    void *user;

    /* The fields from here on are all zeros while the store is unloaded. */
    const Plan *plan;
    const Graph *graph;
    const snug_progress *progress; /* where the current resize reports its progress */
    uint64_t loaded_bytes, bytes_to_load;
    const float **vectors;
    uint8_t *vector_memory;
    uint8_t *staging; /* REGION_STAGING, which the executor may use between calls */
    uint64_t staging_bytes;

    RowBuffer *buffers; /* the matrices', their copies', the copies' scales, and the layers' */
    uint32_t buffer_count;

    ResidentMatrix *matrices;
    ReadRing stream;
    ReadCursor read_ahead;

    CachedLayer *layers;
    uint32_t layer_count;
    ReadRing transit;                      /* experts on their way from the disk */
    CachedLayer *transit_layer;            /* the layer that those belong to */
    uint8_t expert_flags[CPU_MAX_EXPERTS]; /* for the current layer; any flag bars eviction */
    ScatterRead scatter;                   /* neurons on their way from the disk */

    OsMapping *mappings; /* for each buffer, its pages if it is mapped */
    OsFaultGuard guard;  /* turns SIGBUS in those pages into an error */
} WeightStore;

/* Borrows its arguments. The store starts unloaded. */
void weight_store_init(WeightStore *store, Ledger *ledger, Reader *reader, Pool *pool,
                       const Checkpoint *checkpoint);

/* Loads the weights for `plan`, or moves to another plan for the same graph between passes or ops.
 * Memory is given back before more is taken, so the peak stays within the larger of the two plans.
 * The old plan is not read, and the new one is borrowed. On failure the store is unloaded.
 *
 * Rows that stay resident are kept, unless they must change form: experts or neurons that move
 * between slots and a mapping, and matrices held by columns, are read again. */
snug_status weight_store_resize(WeightStore *store, const Plan *plan, const snug_progress *progress,
                                snug_error *error);

/* Frees everything, to destroy the store or to make room while its model is idle. A later resize
 * loads the weights again. Accepts a store that is all zeros. */
void weight_store_unload(WeightStore *store);

/* Gives the pages of all owned rows, expert slots and neuron slots back to the system at once. Any
 * thread may call this at any time. A running op reads zeros and ends normally, so the executor
 * must check weight_store_was_shed after each op that reads weights, resize, and repeat the op. A
 * resize that is under way soon fails with SNUG_NO_FIT instead, which unloads the store. */
void weight_store_shed(WeightStore *store);
/* True from before the first page is dropped until the next resize starts. That resize keeps the
 * mapped rows and the frequency scores, and reads the owned rows again. */
static inline bool weight_store_was_shed(const WeightStore *store) {
    return atomic_load(&store->shed);
}

/* Fails if a file has changed or could not be read, since a pass may then have used wrong bytes. */
snug_status weight_store_check_files(const WeightStore *store, snug_error *error);

/* ---- Dense matrices ---- */

/* Starts the read-ahead for a pass over ops [first_op, op_count). A pass ends with the last op or
 * before the first output op, and starts at 0 unless it resumes after a resize. It must scan each
 * streamed matrix once, in the order of the ops. */
void weight_store_begin_pass(WeightStore *store, uint32_t first_op, uint32_t op_count);

/* A scan of a matrix starts as {.matrix = id}, and ends when `done` reaches the number of rows.
 * Groups come in no fixed order. */
typedef struct MatrixScan {
    MatrixId matrix;
    uint32_t done, resident_done; /* rows released: all, and the resident ones among them */
    /* The acquired group, which is valid until it is released. */
    const uint8_t *rows;
    uint32_t first, count;
    bool by_columns;
} MatrixScan;

snug_status weight_store_acquire_rows(WeightStore *store, MatrixScan *scan, snug_error *error);
void weight_store_release_rows(WeightStore *store, MatrixScan *scan);

/* A resize only makes room for a matrix's low-bit copy, and a later pass writes it. */
static inline RowBuffer *weight_store_copy(const WeightStore *store, MatrixId id) {
    return &store->buffers[store->graph->matrix_count + (uint32_t)id];
}

/* Whether the plan has a low-bit copy, and all of it is written. */
bool weight_store_has_copy(const WeightStore *store);

/* An embedding table need not be resident, since a token uses only one of its rows. Prefetching
 * lets the disk start on a row. An acquired row is valid until the next call on the store. */
void weight_store_prefetch_row(const WeightStore *store, MatrixId table, uint32_t row);
snug_status weight_store_acquire_row(const WeightStore *store, MatrixId table, uint32_t row,
                                     const uint8_t **data, snug_error *error);

/* ---- Experts ---- */

/* Delivers the experts that an ExpertsRun has chosen. Each missing expert is read once, while the
 * caller computes on the others. */
typedef struct ExpertScan {
    CachedLayer *layer;
    const ExpertsRun *run;
    uint32_t next_miss, next_hit; /* indices into run->chosen */
    uint32_t arrived;             /* ring entries that the next release frees */
    /* The acquired experts. All are in the run's current wave, and there may be none. */
    ExpertRows experts[MAX_HITS_AT_ONCE + RING_MAX_SLOTS];
    uint32_t count;
} ExpertScan;

/* Starts to read an expert that a single token will probably use in `op`, which must be the next
 * OP_EXPERTS to run. `ids` has the likeliest first. A wrong guess costs only time. */
void weight_store_prefetch_experts(WeightStore *store, const Op *op, const float *ids,
                                   uint32_t count);
/* Call this after cpu_experts_begin. Then acquire and release until each wave is complete. */
void weight_store_begin_experts(WeightStore *store, const Op *op, const ExpertsRun *run,
                                ExpertScan *scan);
snug_status weight_store_acquire_experts(WeightStore *store, ExpertScan *scan, snug_error *error);
void weight_store_release_experts(WeightStore *store, ExpertScan *scan);
/* Waits for any expert that was prefetched in vain. */
snug_status weight_store_end_experts(WeightStore *store, const ExpertScan *scan, snug_error *error);

/* ---- Neurons ---- */

/* Delivers the neurons that a NeuronsRun wants, in waves. A scan starts as {.op = op, .run = run},
 * after cpu_neurons_begin, and ends when `next` reaches the number of neurons. */
typedef struct NeuronScan {
    const Op *op;
    NeuronsRun *run;
    uint32_t next;    /* the first neuron after the current wave */
    uint32_t missing; /* neurons of the current wave that are not resident */
} NeuronScan;

/* Starts the next wave: sets the run's `ids`, `wave_count` and gate rows. */
snug_status weight_store_acquire_gates(WeightStore *store, NeuronScan *scan, snug_error *error);
/* Sets the up and down rows of the wave's neurons that fire. */
snug_status weight_store_acquire_firing(WeightStore *store, NeuronScan *scan, snug_error *error);
void weight_store_release_neurons(WeightStore *store, const NeuronScan *scan);

#endif
