/* The sizes of the KV cache and of its tables. Attention over the whole context takes pages from a
 * shared pool. Sliding windows and recurrent ops keep a fixed amount for each sequence. */
#ifndef SNUG_PLAN_HOST_STATE_H
#define SNUG_PLAN_HOST_STATE_H

#include "plan/plan.h"

/* Upper bounds on the bookkeeping in kv/, which checks them when it compiles. */
#define STATE_PAGE_ENTRY_BYTES 44
#define STATE_SEQUENCE_ENTRY_BYTES 80

/* What one op needs of the KV cache. At most one of pool_page_bytes and fixed_bytes is above 0. */
typedef struct OpMemory {
    uint64_t pool_page_bytes; /* for each page of the pool */
    uint64_t fixed_bytes;     /* for each sequence, and again for each of its snapshots */
    uint32_t ring_pages;      /* how many pages `fixed_bytes` holds, under a sliding window */
} OpMemory;

OpMemory state_of_op(const Op *op, CacheTypes types, uint32_t context, uint32_t batch);
bool state_is_recurrent(const Graph *graph);
/* Whether every attention op's head size is a whole number of this type's blocks. */
bool state_type_works(const Graph *graph, WeightType type);

uint64_t state_pool_pages(const PlanRequest *request, uint32_t context);
uint32_t state_pool_tokens(const PlanRequest *request, uint32_t context);
/* The bytes of KV cache and recurrent state for the ops of `graph`. */
uint64_t state_bytes(const Graph *graph, const PlanRequest *request, uint32_t context,
                     uint32_t batch);

uint64_t state_page_table_bytes(const PlanRequest *request, uint32_t context);
/* The bytes of the prefix cache's records of all sequences, with their token ids. */
uint64_t state_sequence_bytes(uint32_t sequences, uint32_t context);
/* Returns the memory for the page tables, the pages' bookkeeping and the sequence records. */
uint64_t state_table_bytes(const PlanRequest *request, uint32_t context);

#endif
