/* The thread pool: every task runs once, and idle threads sleep. */
#include "base/pool.h"
#include "base/size.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <time.h>

#include <cmocka.h>

enum { THREADS = 9, MOST_TASKS = 40 };

static void count_task(void *counts, uint32_t task, uint32_t thread) {
    ((uint32_t *)counts)[task] += thread < THREADS;
}

static Pool *start_pool(Ledger *ledger) {
    Pool *pool;
    ledger_init(ledger, SIZE_HUGE);
    assert_int_equal(pool_create(ledger, THREADS, &pool, NULL), SNUG_OK);
    return pool;
}

static void each_task_runs_once_with_more_threads_than_cores(void **state) {
    (void)state;
    Ledger ledger;
    Pool *pool = start_pool(&ledger);
    for (uint32_t run = 0; run < 4000; run++) {
        uint32_t counts[MOST_TASKS] = {0};
        pool_run(pool, run % MOST_TASKS, count_task, counts);
        for (uint32_t task = 0; task < MOST_TASKS; task++) {
            assert_int_equal(counts[task], task < run % MOST_TASKS);
        }
    }
    pool_destroy(pool);
}

/* Counts the processor time of the process, which other load does not add to. */
static void idle_threads_sleep_and_wake_again(void **state) {
    (void)state;
    Ledger ledger;
    Pool *pool = start_pool(&ledger);
    uint32_t counts[MOST_TASKS] = {0};
    pool_run(pool, MOST_TASKS, count_task, counts);
    const clock_t before = clock();
    assert_int_equal(nanosleep(&(struct timespec){.tv_nsec = 400000000}, NULL), 0);
    assert_true(clock() - before < CLOCKS_PER_SEC / 20);
    pool_run(pool, MOST_TASKS, count_task, counts);
    assert_int_equal(counts[MOST_TASKS - 1], 2);
    pool_destroy(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_runs_once_with_more_threads_than_cores),
        cmocka_unit_test(idle_threads_sleep_and_wake_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
