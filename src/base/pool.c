#include "base/pool.h"

#include "base/size.h"
#include "os/thread.h"

#include <string.h>

/* Calls of pool_run come microseconds apart, and waking a thread takes tens of microseconds. So a
 * waiting thread spins, then yields its core, and only then sleeps. */
#define SPINS 200
#define SECONDS_BEFORE_SLEEP 300e-6

typedef struct Worker {
    Pool *pool;
    uint32_t index;
    OsThread thread;
} Worker;

/* A futex that threads wait on, padded so that two counters never share a cache line. */
typedef struct Counter {
    _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
    char padding[120];
} Counter;

struct Pool {
    /* pool_run waits for tasks, not for threads, so a descheduled idle thread delays nobody.
     * `task`, `context` and `count` cannot change while a claimed task is running. */
    Counter unclaimed;
    Counter unfinished;
    PoolTask *task;
    void *context;
    uint32_t count;
    bool closing;
    uint32_t threads;
    Worker workers[];
};

static void wait_for_change(Counter *counter, uint32_t seen) {
    double deadline = 0;
    for (uint32_t spin = 0; atomic_load_explicit(&counter->value, memory_order_acquire) == seen;) {
        if (++spin % SPINS != 0) {
            os_pause();
        } else if (spin == SPINS) {
            deadline = os_seconds() + SECONDS_BEFORE_SLEEP;
        } else if (os_seconds() < deadline) {
            os_thread_yield();
        } else {
            atomic_fetch_add(&counter->sleepers, 1);
            os_futex_wait(&counter->value, seen);
            atomic_fetch_sub(&counter->sleepers, 1);
        }
    }
}

static void wake_sleepers(Counter *counter, uint32_t max_sleepers) {
    if (atomic_load(&counter->sleepers) != 0) {
        os_futex_wake(&counter->value, (uint32_t)size_min(max_sleepers, POOL_MAX_THREADS));
    }
}

/* Claims and runs tasks until none is left. Returns false once the pool is closing. */
static bool run_tasks(Pool *pool, uint32_t thread) {
    uint32_t left = atomic_load(&pool->unclaimed.value);
    while (left != 0) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed.value, &left, left - 1)) {
            continue;
        }
        if (pool->closing) {
            return false;
        }
        pool->task(pool->context, pool->count - left, thread);
        if (atomic_fetch_sub(&pool->unfinished.value, 1) == 1) {
            wake_sleepers(&pool->unfinished, 1);
        }
        left = atomic_load(&pool->unclaimed.value);
    }
    return true;
}

static void *run_worker(void *argument) {
    const Worker *worker = argument;
    do {
        wait_for_change(&worker->pool->unclaimed, 0);
    } while (run_tasks(worker->pool, worker->index));
    return NULL;
}

snug_status pool_create(Ledger *ledger, uint32_t threads, Pool **created, snug_error *error) {
    *created = NULL;
    Pool *pool = ledger_alloc(ledger, sizeof *pool + threads * sizeof(Worker));
    if (pool == NULL) {
        return FAIL_MEMORY(ledger, "the threads", error);
    }
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Worker *worker = &pool->workers[pool->threads];
        *worker = (Worker){.pool = pool, .index = pool->threads};
        const int code = os_thread_start(&worker->thread, POOL_STACK_BYTES, run_worker, worker);
        if (code != 0) {
            pool_destroy(pool);
            return FAIL(error, SNUG_FAILED, "cannot start %u threads: %s. Ask for fewer with -t",
                        threads, strerror(code));
        }
    }
    *created = pool;
    return SNUG_OK;
}

void pool_destroy(Pool *pool) {
    if (pool == NULL) {
        return;
    }
    pool->closing = true;
    atomic_store(&pool->unclaimed.value, pool->threads);
    wake_sleepers(&pool->unclaimed, pool->threads);
    for (uint32_t i = 1; i < pool->threads; i++) {
        os_thread_join(pool->workers[i].thread);
    }
    ledger_free(pool);
}

uint32_t pool_threads(const Pool *pool) {
    return pool->threads;
}

void pool_run(Pool *pool, uint32_t count, PoolTask *task, void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (uint32_t i = 0; i < count; i++) {
            task(context, i, 0);
        }
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->count = count;
    atomic_store(&pool->unfinished.value, count);
    atomic_store(&pool->unclaimed.value, count);
    wake_sleepers(&pool->unclaimed, count - 1);
    (void)run_tasks(pool, 0);
    for (uint32_t left; (left = atomic_load(&pool->unfinished.value)) != 0;) {
        wait_for_change(&pool->unfinished, left);
    }
}
