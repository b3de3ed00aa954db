/* The thread pool: every task runs once, and idle threads sleep. */
#include "base/pool_seats.h"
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

static void count_range(void *counts, uint64_t first, uint64_t end, uint32_t thread) {
    for (uint64_t i = first; i < end; i++) {
        ((uint32_t *)counts)[i] += thread < THREADS && first % 3 == 0;
    }
}

static void each_task_runs_once_on_unequal_threads(void **state) {
    (void)state;
    static const OsSeat seats[THREADS] = {{0, 1}, {1, 1}, {0, 3}, {1, 3}, {7, 3},
                                          {0, 6}, {1, 1}, {7, 6}, {0, 1}};
    Ledger ledger;
    ledger_init(&ledger, SIZE_HUGE);
    Pool *pool;
    assert_int_equal(pool_create_seated(&ledger, seats, THREADS, &pool, NULL), SNUG_OK);
    assert_false(pool_is_uniform(pool));
    assert_int_equal(pool_nodes(pool), 3);
    for (uint32_t run = 0; run < 4000; run++) {
        uint32_t counts[MOST_TASKS] = {0};
        pool_run(pool, run % MOST_TASKS, count_task, counts);
        pool_run_shrinking(pool, run % MOST_TASKS, 3, run % 7, count_range, counts);
        for (uint32_t task = 0; task < MOST_TASKS; task++) {
            assert_int_equal(counts[task], 2 * (task < run % MOST_TASKS));
        }
    }
    pool_destroy(pool);
    assert_int_equal(ledger.used, 0);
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
        cmocka_unit_test(each_task_runs_once_on_unequal_threads),
        cmocka_unit_test(idle_threads_sleep_and_wake_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
