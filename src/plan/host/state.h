/* The sizes of the KV cache and of its tables. Attention over the whole context takes pages as a
 * sequence grows. Sliding windows and recurrent ops keep a bounded amount for each sequence. */
#ifndef SNUG_PLAN_HOST_STATE_H
#define SNUG_PLAN_HOST_STATE_H

#include "plan/plan.h"

/* Upper bounds on the bookkeeping in kv/, which checks them when it compiles. */
#define STATE_PAGE_ENTRY_BYTES 104
#define STATE_SLOT_ENTRY_BYTES 20
#define STATE_SEQUENCE_ENTRY_BYTES 80
#define STATE_STREAM_MOST_SLOTS 16
/* The KV cache takes room from the weights for at least this many tokens at a time. */
#define STATE_STEP_TOKENS 256

/* A page has a part for every layer of one kind. */
typedef enum PageKind { PAGES_CONTEXT, PAGES_WINDOW, PAGES_RECURRENT, PAGE_KINDS } PageKind;

/* What one op needs of the KV cache. At most one of pool_page_bytes and fixed_bytes is above 0. */
typedef struct OpMemory {
    uint64_t pool_page_bytes; /* for every CACHE_PAGE_TOKENS of the context */
    uint64_t fixed_bytes;     /* for each sequence, and again for each of its snapshots */
    uint32_t ring_pages;      /* how many pages `fixed_bytes` holds, under a sliding window */
} OpMemory;

OpMemory state_of_op(const Op *op, CacheTypes types, uint32_t context, uint32_t batch);
PageKind state_kind(OpMemory sizes);
/* The op's part of a page, padded so that the disk can read and write it directly. */
uint64_t state_part_bytes(OpMemory sizes);
bool state_is_recurrent(const Graph *graph);
/* Whether every attention op's head size is a whole number of this type's blocks. */
bool state_type_works(const Graph *graph, WeightType type);

/* The floats that runtime/rewind.c needs for each token: the kept inputs of all recurrent ops, and
 * the widest result of one. */
typedef struct RewindRow {
    uint64_t input_floats, result_floats;
} RewindRow;

/* An input is kept unless `previous`, the recurrent op before this one or NULL, computes it. */
static inline bool state_rewind_keeps(const Op *op, uint32_t input, const Op *previous) {
    return op->in[input] != NO_ID && (previous == NULL || previous->out != op->in[input]);
}

RewindRow state_rewind_row(const Graph *graph);
uint32_t state_rewind_rows(const PlanRequest *request, uint32_t batch);
uint64_t state_rewind_bytes(const PlanRequest *request, uint32_t batch);

/* The KV cache of a request's own layers. */
typedef struct StateLayout {
    uint64_t page_bytes[PAGE_KINDS];  /* 0 for a kind without layers */
    uint32_t page_counts[PAGE_KINDS]; /* in memory and on the disk together */
    uint32_t window, ring_pages;      /* those of the widest sliding window */
    uint64_t segment_bytes;           /* CACHE_SEGMENT_PAGES of the largest attention layer */
    /* The memory with which the whole context runs, and the most that the cache will use. They are
     * the same without a spill folder. */
    uint64_t least_bytes, most_bytes;
    uint32_t live_states; /* of a sequence that decodes: 2 with a snapshot before its guesses */
} StateLayout;

StateLayout state_layout(const PlanRequest *request, uint32_t context, uint32_t batch);
/* What one sequence of this many tokens holds, without its snapshots. */
uint64_t state_sequence_cache_bytes(const StateLayout *layout, uint32_t tokens);
/* The room for the first tokens, beside which the weights are loaded. */
uint64_t state_opening_bytes(const StateLayout *layout, uint32_t context);
/* The size of the buffer that spilled pages are read through, if the cache has this much room. */
uint64_t state_stream_bytes(const StateLayout *layout, uint64_t room_bytes);

/* The tokens that all sequences can hold together, on the disk or in memory. */
uint32_t state_pool_tokens(const PlanRequest *request, uint32_t context);

/* The bytes of the prefix cache's records of all sequences, with their token ids. */
uint64_t state_sequence_bytes(uint32_t sequences, uint32_t context);
/* Returns the memory for the page tables, the pages' bookkeeping and the sequence records. */
uint64_t state_table_bytes(const PlanRequest *request, const StateLayout *layout, uint32_t context);

#endif
