#include "base/pool.h"

#include "base/pool_seats.h"
#include "base/shares.h"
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
    OsSeat seat;
    OsThread thread;
    uint32_t peers; /* the workers in the same seat, this one included */
    int callers_cpu, avoided_cpu;
} Worker;

/* A futex that threads wait on. */
typedef struct Counter {
    _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
} Counter;

struct Pool {
    /* One cache line tells a worker that a run has begun, and what it is. `task` and `context`
     * cannot change while a claimed task is running. */
    _Alignas(APART_BYTES) Counter runs;
    PoolRangeTask *task;
    void *context;
    PoolTask *each; /* takes the place of `task` if it is set */
    atomic_bool closing;
    atomic_int caller_cpu;
    /* A run waits for tasks, not for threads, so a descheduled idle thread delays nobody. */
    _Alignas(APART_BYTES) Counter unfinished;
    _Alignas(APART_BYTES) Shares shares;
    bool is_uniform;
    uint32_t threads;
    Worker *workers;
    void *allocation;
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

static void announce_run(Pool *pool, uint32_t max_sleepers) {
    atomic_fetch_add(&pool->runs.value, 1);
    wake_sleepers(&pool->runs, max_sleepers);
}

/* Claims and runs tasks until none is left for this thread, and then reports them all at once. */
static void run_tasks(Pool *pool, uint32_t thread, uint32_t home, uint32_t slowdown) {
    uint32_t done = 0;
    for (Claim claim; shares_claim(pool->shares, home, slowdown, &claim);) {
        if (pool->each == NULL) {
            pool->task(pool->context, claim.first, claim.end, thread);
        } else {
            for (uint32_t i = claim.first; i < claim.end; i++) {
                pool->each(pool->context, i, thread);
            }
        }
        done += claim.end - claim.first;
    }
    if (done > 0 && atomic_fetch_sub(&pool->unfinished.value, done) == done) {
        wake_sleepers(&pool->unfinished, 1);
    }
}

/* Some systems wake a thread on the waker's CPU. There it hardly gets to run, so it looks idle, and
 * is left there for seconds. A worker therefore stays off that CPU, if there are enough others. */
static void avoid_caller(Worker *worker) {
    const int cpu = atomic_load_explicit(&worker->pool->caller_cpu, memory_order_relaxed);
    if (cpu != worker->callers_cpu) {
        worker->callers_cpu = cpu;
        worker->avoided_cpu = os_avoid_cpu(cpu, worker->avoided_cpu, worker->peers);
    }
}

static void *run_worker(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    if (!pool->is_uniform) {
        os_take_seat(worker->seat);
    }
    const uint32_t home = shares_find(pool->shares, worker->seat.node);
    for (;;) {
        avoid_caller(worker);
        const uint32_t seen = atomic_load(&pool->runs.value);
        if (atomic_load(&pool->closing)) {
            return NULL;
        }
        run_tasks(pool, worker->index, home, worker->seat.slowdown);
        wait_for_change(&pool->runs, seen);
    }
}

/* ---- Starting and stopping ---- */

static Pool *allocate_pool(Ledger *ledger, const OsSeat *seats, uint32_t threads) {
    const uint32_t nodes = shares_needed(seats, threads);
    void *allocation = ledger_alloc(ledger, APART_BYTES + sizeof(Pool) + nodes * sizeof(Share) +
                                                threads * sizeof(Worker));
    if (allocation == NULL) {
        return NULL;
    }
    Pool *pool = (Pool *)(uintptr_t)size_round_up((uintptr_t)allocation, APART_BYTES);
    pool->allocation = allocation;
    atomic_init(&pool->caller_cpu, os_current_cpu());
    pool->shares = (Shares){(Share *)(pool + 1), nodes};
    pool->workers = (Worker *)(pool->shares.each + nodes);
    shares_init(pool->shares, seats, threads);
    pool->is_uniform = pool->shares.each->fast_threads == threads;
    return pool;
}

snug_status pool_create_seated(Ledger *ledger, const OsSeat *seats, uint32_t threads,
                               Pool **created, snug_error *error) {
    *created = NULL;
    Pool *pool = allocate_pool(ledger, seats, threads);
    if (pool == NULL) {
        return FAIL_MEMORY(ledger, "the threads", error);
    }
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Worker *worker = &pool->workers[pool->threads];
        *worker = (Worker){pool, pool->threads, seats[pool->threads], .callers_cpu = -1,
                           .avoided_cpu = -1};
        for (uint32_t i = 1; i < threads; i++) {
            worker->peers +=
                seats[i].node == worker->seat.node && seats[i].slowdown == worker->seat.slowdown;
        }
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

snug_status pool_create(Ledger *ledger, uint32_t threads, Pool **created, snug_error *error) {
    OsSeat seats[POOL_MAX_THREADS];
    threads = (uint32_t)size_min(size_max(threads, 1), POOL_MAX_THREADS);
    os_choose_seats(seats, threads);
    return pool_create_seated(ledger, seats, threads, created, error);
}

void pool_destroy(Pool *pool) {
    if (pool == NULL) {
        return;
    }
    atomic_store(&pool->closing, true);
    announce_run(pool, pool->threads);
    for (uint32_t i = 1; i < pool->threads; i++) {
        os_thread_join(pool->workers[i].thread);
    }
    ledger_free(pool->allocation);
}

uint32_t pool_threads(const Pool *pool) {
    return pool->threads;
}

bool pool_is_uniform(const Pool *pool) {
    return pool->is_uniform;
}

uint32_t pool_nodes(const Pool *pool) {
    return pool->shares.count;
}

NodeShare pool_node_share(const Pool *pool, uint32_t index, uint64_t count) {
    return (NodeShare){shares_start(pool->shares, index, count),
                       shares_start(pool->shares, index + 1, count), pool->shares.each[index].node};
}

/* ---- Runs ---- */

static void share_out(Pool *pool, uint32_t count, uint32_t least) {
    atomic_store_explicit(&pool->unfinished.value, count, memory_order_relaxed);
    atomic_store_explicit(&pool->caller_cpu, os_current_cpu(), memory_order_relaxed);
    shares_offer(pool->shares, count, least);
    /* The system chooses which sleepers wake, and they might all be slow or far away. */
    announce_run(pool, pool->is_uniform ? count - 1 : pool->threads);
    /* The caller counts as fast wherever it is, so no task is left unclaimed. */
    run_tasks(pool, 0, pool->shares.count > 1 ? shares_find(pool->shares, os_current_node()) : 0,
              1);
    for (uint32_t left; (left = atomic_load(&pool->unfinished.value)) != 0;) {
        wait_for_change(&pool->unfinished, left);
    }
}

void pool_run(Pool *pool, uint32_t count, PoolTask *task, void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (uint32_t i = 0; i < count; i++) {
            task(context, i, 0);
        }
        return;
    }
    pool->each = task;
    pool->context = context;
    share_out(pool, count, 0);
}

typedef struct Steps {
    uint64_t count, step;
    PoolRangeTask *task;
    void *context;
} Steps;

static void run_steps(void *argument, uint64_t first, uint64_t end, uint32_t thread) {
    const Steps *steps = argument;
    steps->task(steps->context, first * steps->step, size_min(end * steps->step, steps->count),
                thread);
}

void pool_run_shrinking(Pool *pool, uint64_t count, uint32_t step, uint64_t least,
                        PoolRangeTask *task, void *context) {
    least = size_max(least, step);
    if (count <= least || pool->threads == 1) {
        task(context, 0, count, 0);
        return;
    }
    Steps steps = {count, step, task, context};
    pool->each = NULL;
    pool->task = run_steps;
    pool->context = &steps;
    share_out(pool, (uint32_t)size_div_up(count, step), (uint32_t)(least / step));
}
