/* The calls of a pool that matter where its threads differ, in speed or in NUMA node. There
 * pool_run claims tasks in order only within each node's share, as base/shares.h describes. */
#ifndef SNUG_BASE_POOL_SEATS_H
#define SNUG_BASE_POOL_SEATS_H

#include "base/pool.h"
#include "os/cores.h"

/* Like pool_create, which chooses the seats itself. The first is the caller's, and must be fast.
 * The caller's thread is never confined to it. */
snug_status pool_create_seated(Ledger *ledger, const OsSeat *seats, uint32_t threads,
                               Pool **created, snug_error *error);

/* Whether all threads are equally fast and on one node. */
bool pool_is_uniform(const Pool *pool);
uint32_t pool_nodes(const Pool *pool);

/* The part [first, end) of `count` rows or bytes that the threads of one node take first. */
typedef struct NodeShare {
    uint64_t first, end;
    uint32_t node; /* the system's number for it */
} NodeShare;

/* `index` is below pool_nodes(). */
NodeShare pool_node_share(const Pool *pool, uint32_t index, uint64_t count);

/* Like pool_run, but cuts [0, count) into ranges that suit each thread's speed, and that shrink to
 * about `least` items towards the end of a share. Each starts at a multiple of `step`. */
typedef void PoolRangeTask(void *context, uint64_t first, uint64_t end, uint32_t thread);
void pool_run_shrinking(Pool *pool, uint64_t count, uint32_t step, uint64_t least,
                        PoolRangeTask *task, void *context);

#endif
