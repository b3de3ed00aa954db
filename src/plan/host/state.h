/* The size of what sequences remember. Attention over the whole context takes pages from a pool.
 * Sliding windows and recurrent ops keep a fixed amount for each sequence. */
#ifndef SNUG_PLAN_HOST_STATE_H
#define SNUG_PLAN_HOST_STATE_H

#include "plan/plan.h"

typedef struct op_memory {
    uint64_t pool_page_bytes; /* for each page of the pool */
    uint64_t fixed_bytes;     /* for each sequence, and again for its snapshot */
    uint32_t ring_pages;      /* that `fixed_bytes` holds, under a window */
} op_memory;

op_memory state_of_op(const op *step, cache_types types, uint32_t context, uint32_t batch);

uint64_t state_pool_pages(const plan_request *request, uint32_t context);
/* Of REGION_CACHE, for the ops of `model`. */
uint64_t state_bytes(const graph *model, const plan_request *request, uint32_t context,
                     uint32_t batch);
/* Of the tables that say whose each page is. */
uint64_t state_table_entries(const plan_request *request, uint32_t context);
uint64_t state_table_bytes(const plan_request *request, uint32_t context);

bool state_is_recurrent(const graph *model);

#endif
