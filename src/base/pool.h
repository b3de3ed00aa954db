/* A fixed set of threads that share out numbered tasks. Idle threads sleep. */
#ifndef SNUG_BASE_POOL_H
#define SNUG_BASE_POOL_H

#include "base/ledger.h"

#define POOL_MAX_THREADS 512
/* A task may use half of this. */
#define POOL_STACK_BYTES 131072

typedef struct pool pool;

/* `thread` is below pool_threads() and owns that thread's scratch; the caller is thread 0. */
typedef void pool_task(void *job, uint32_t task, uint32_t thread);

snug_status pool_create(ledger *book, uint32_t threads, pool **created, snug_error *error);
void pool_destroy(pool *workers);
uint32_t pool_threads(const pool *workers);

/* Runs tasks 0 to count - 1, each claimed in order by whichever thread is free, and returns when
 * all are done. A single task runs on the caller. Allocates nothing; not re-entrant. */
void pool_run(pool *workers, uint32_t count, pool_task *task, void *job);

#endif
