/* The size of what sequences remember. Attention over the whole context takes pages from a pool.
 * Sliding windows and recurrent ops keep a fixed amount for each sequence. */
#ifndef SNUG_PLAN_HOST_STATE_H
#define SNUG_PLAN_HOST_STATE_H

#include "plan/plan.h"

typedef struct OpMemory {
    uint64_t pool_page_bytes; /* for each page of the pool */
    uint64_t fixed_bytes;     /* for each sequence, and again for its snapshot */
    uint32_t ring_pages;      /* that `fixed_bytes` holds, under a window */
} OpMemory;

OpMemory state_of_op(const Op *op, CacheTypes types, uint32_t context, uint32_t batch);

uint64_t state_pool_pages(const PlanRequest *request, uint32_t context);
/* Of REGION_CACHE, for the ops of `graph`. */
uint64_t state_bytes(const Graph *graph, const PlanRequest *request, uint32_t context,
                     uint32_t batch);
/* Of the tables that say whose each page is. */
uint64_t state_table_entries(const PlanRequest *request, uint32_t context);
uint64_t state_table_bytes(const PlanRequest *request, uint32_t context);

bool state_is_recurrent(const Graph *graph);

#endif
