#include "base/pool.h"

#include "base/size.h"
#include "os/thread.h"

#include <string.h>

/* Ops follow each other within microseconds, and waking a sleeper takes tens of them. So a waiting
 * thread spins, then yields to whoever shares its core, and only then sleeps. */
#define SPINS 200
#define SECONDS_BEFORE_SLEEP 300e-6

typedef struct worker {
    pool *owner;
    uint32_t index;
    os_thread thread;
} worker;

/* A word that threads wait on, alone in its cache lines. */
typedef struct signal_word {
    _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
    char padding[120];
} signal_word;

struct pool {
    /* A run ends when its tasks are done, not when every thread has seen it, so a thread that is
     * descheduled while idle holds nobody up. A claimed task keeps the fields below stable. */
    signal_word unclaimed;
    signal_word unfinished;
    pool_task *task;
    void *job;
    uint32_t count;
    bool closing;
    uint32_t threads;
    worker workers[];
};

static void wait_for_change(signal_word *word, uint32_t seen) {
    double deadline = 0;
    for (uint32_t spin = 0; atomic_load_explicit(&word->value, memory_order_acquire) == seen;) {
        if (++spin % SPINS != 0) {
            os_pause();
        } else if (spin == SPINS) {
            deadline = os_seconds() + SECONDS_BEFORE_SLEEP;
        } else if (os_seconds() < deadline) {
            os_thread_yield();
        } else {
            atomic_fetch_add(&word->sleepers, 1);
            os_sleep_on(&word->value, seen);
            atomic_fetch_sub(&word->sleepers, 1);
        }
    }
}

static void wake_sleepers(signal_word *word, uint32_t most) {
    if (atomic_load(&word->sleepers) != 0) {
        os_wake(&word->value, (uint32_t)size_min(most, POOL_MAX_THREADS));
    }
}

/* Returns false once the pool is closing. */
static bool work(pool *workers, uint32_t thread) {
    uint32_t left = atomic_load(&workers->unclaimed.value);
    while (left != 0) {
        if (!atomic_compare_exchange_weak(&workers->unclaimed.value, &left, left - 1)) {
            continue;
        }
        if (workers->closing) {
            return false;
        }
        workers->task(workers->job, workers->count - left, thread);
        if (atomic_fetch_sub(&workers->unfinished.value, 1) == 1) {
            wake_sleepers(&workers->unfinished, 1);
        }
        left = atomic_load(&workers->unclaimed.value);
    }
    return true;
}

static void *run_worker(void *argument) {
    const worker *self = argument;
    do {
        wait_for_change(&self->owner->unclaimed, 0);
    } while (work(self->owner, self->index));
    return NULL;
}

snug_status pool_create(ledger *book, uint32_t threads, pool **created, snug_error *error) {
    *created = NULL;
    pool *workers = ledger_alloc(book, sizeof *workers + threads * sizeof(worker));
    if (workers == NULL) {
        return FAIL_MEMORY(book, "the threads", error);
    }
    for (workers->threads = 1; workers->threads < threads; workers->threads++) {
        worker *added = &workers->workers[workers->threads];
        *added = (worker){.owner = workers, .index = workers->threads};
        const int code = os_thread_start(&added->thread, POOL_STACK_BYTES, run_worker, added);
        if (code != 0) {
            pool_destroy(workers);
            return FAIL(error, SNUG_FAILED, "cannot start %u threads: %s. Ask for fewer with -t",
                        threads, strerror(code));
        }
    }
    *created = workers;
    return SNUG_OK;
}

void pool_destroy(pool *workers) {
    if (workers == NULL) {
        return;
    }
    workers->closing = true;
    atomic_store(&workers->unclaimed.value, workers->threads);
    wake_sleepers(&workers->unclaimed, workers->threads);
    for (uint32_t i = 1; i < workers->threads; i++) {
        os_thread_join(workers->workers[i].thread);
    }
    ledger_free(workers);
}

uint32_t pool_threads(const pool *workers) {
    return workers->threads;
}

void pool_run(pool *workers, uint32_t count, pool_task *task, void *job) {
    if (count <= 1 || workers->threads == 1) {
        for (uint32_t i = 0; i < count; i++) {
            task(job, i, 0);
        }
        return;
    }
    workers->task = task;
    workers->job = job;
    workers->count = count;
    atomic_store(&workers->unfinished.value, count);
    atomic_store(&workers->unclaimed.value, count);
    wake_sleepers(&workers->unclaimed, count - 1);
    (void)work(workers, 0);
    for (uint32_t left; (left = atomic_load(&workers->unfinished.value)) != 0;) {
        wait_for_change(&workers->unfinished, left);
    }
}
