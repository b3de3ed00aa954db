/* A thread pool: a fixed set of threads that share out numbered tasks. Idle threads sleep. */
#ifndef SNUG_BASE_POOL_H
#define SNUG_BASE_POOL_H

#include "base/ledger.h"

#define POOL_MAX_THREADS 512
/* The size of a worker's stack. A task may use half of it. */
#define POOL_STACK_BYTES 131072

typedef struct Pool Pool;

/* `thread` is below pool_threads(), and can index per-thread scratch. The caller is thread 0. */
typedef void PoolTask(void *context, uint32_t task, uint32_t thread);

snug_status pool_create(Ledger *ledger, uint32_t threads, Pool **created, snug_error *error);
void pool_destroy(Pool *pool);
uint32_t pool_threads(const Pool *pool);

/* Runs tasks 0 to count - 1, each claimed in order by whichever thread is free, and returns when
 * all are done. A single task runs on the caller. This allocates nothing, and must not nest. */
void pool_run(Pool *pool, uint32_t count, PoolTask *task, void *context);

#endif
