/* Dividing a lease between weights and the KV cache, for seeded random sizes. */
#include "../support/unit.h"
#include "plan/host/rows.h"
#include "plan/lease.h"

enum { CASES = 20000, WALKS = 2000 };

typedef struct Case {
    LeaseRange range;
    uint64_t bytes, limit;
    CacheDemand demand;
    uint64_t weights_now;
} Case;

/* A size from `low` to `high`. Each end comes up often. */
static uint64_t between(uint64_t *random, uint64_t low, uint64_t high) {
    const uint64_t share = size_min(size_sub(unit_random(random, 0, 1200), 100), 1000);
    return low + (high - low) * share / 1000;
}

static Case random_case(uint64_t seed) {
    uint64_t *random = &seed;
    const uint64_t scale = MIB << unit_random(random, 4, 14);
    LeaseRange range = {.least_weights = between(random, MIB, scale / 8)};
    range.full_weights = between(random, range.least_weights, scale);
    range.step_bytes = between(random, 64 * KIB, scale / 64);
    range.most_cache = between(random, range.step_bytes, 2 * scale);
    const bool spills = unit_random(random, 0, 3) > 0;
    range.least_cache =
        spills ? size_min(between(random, range.step_bytes, 4 * range.step_bytes), range.most_cache)
               : range.most_cache;
    Case task = {.range = range};
    task.bytes = between(random, range.least_weights + range.least_cache,
                         (range.full_weights + range.most_cache) * 9 / 8);
    task.limit = unit_random(random, 0, 1) ? SIZE_HUGE : between(random, 0, range.most_cache);
    task.demand.wanted_bytes = between(random, 0, range.most_cache * 5 / 4);
    task.demand.kept_bytes = between(random, task.demand.wanted_bytes, 2 * range.most_cache);
    task.demand.least_bytes =
        unit_random(random, 0, 3) ? 0 : between(random, 0, task.demand.kept_bytes);
    task.weights_now =
        unit_random(random, 0, 2) ? between(random, range.least_weights, range.full_weights) : 0;
    return task;
}

static LeaseSplit divide(Case task) {
    return lease_divide(&task.range, task.bytes, task.limit, task.demand, task.weights_now);
}

static uint64_t allowed_cache(const Case *task) {
    return size_min(size_max(task->limit, task->range.least_cache), task->range.most_cache);
}

static void a_split_stays_within_its_bytes_and_lets_the_pass_run(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < CASES; seed++) {
        const Case task = random_case(seed);
        const LeaseRange *range = &task.range;
        const LeaseSplit split = divide(task);
        const uint64_t most = size_min(range->most_cache, task.bytes - range->least_weights);
        const uint64_t least = size_min(task.demand.least_bytes, most);
        assert_in_range(split.weights + split.cache, 0, task.bytes);
        assert_in_range(split.weights, range->least_weights, range->full_weights);
        assert_in_range(split.cache,
                        size_max(least, size_min(task.demand.wanted_bytes, range->least_cache)),
                        size_max(least, allowed_cache(&task)));
    }
}

static void cached_prefixes_give_way_first_then_weights_and_then_pages_in_use(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < CASES; seed++) {
        Case task = random_case(seed);
        task.demand.least_bytes = 0;
        const LeaseRange *range = &task.range;
        const LeaseSplit split = divide(task);
        const uint64_t wanted = size_min(task.demand.wanted_bytes, allowed_cache(&task));
        const uint64_t lean =
            size_min((task.bytes - range->least_weights) / 3, 3 * AMPLE_RING_BYTES);
        /* Weights that are loaded may keep one step, since moving them costs more. */
        const uint64_t slack = task.weights_now != 0 ? range->step_bytes : 0;
        assert_true(split.cache + slack >= wanted ||
                    split.weights <= range->least_weights + lean + slack);
        if (task.bytes >= range->full_weights + wanted + size_max(wanted / 8, range->step_bytes)) {
            assert_int_equal(split.weights, range->full_weights);
        }
        /* Cached prefixes get what is left, and nothing else. */
        assert_int_equal(split.cache,
                         size_min(size_min(task.demand.kept_bytes, allowed_cache(&task)),
                                  task.bytes - split.weights));
        task.demand.kept_bytes = task.demand.wanted_bytes;
        assert_int_equal(divide(task).weights, split.weights);
    }
}

static void dividing_again_changes_nothing(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < CASES; seed++) {
        Case task = random_case(seed);
        const LeaseSplit first = divide(task);
        task.weights_now = first.weights;
        const LeaseSplit second = divide(task);
        assert_memory_equal(&first, &second, sizeof first);
    }
}

static void weights_yield_to_a_growing_cache_in_few_steps_and_come_back(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < WALKS; seed++) {
        Case task = random_case(seed);
        task.demand = (CacheDemand){0};
        task.weights_now = 0;
        const uint64_t opening = task.weights_now = divide(task).weights;
        uint32_t moves = 0;
        for (uint32_t i = 1; i <= 1000; i++) {
            task.demand.kept_bytes = task.demand.wanted_bytes = task.range.most_cache * i / 1000;
            const uint64_t weights = divide(task).weights;
            assert_in_range(weights, 0, task.weights_now);
            moves += weights != task.weights_now;
            task.weights_now = weights;
        }
        /* Each move leaves an eighth more than is needed, and 1.125^52 is 457. */
        assert_in_range(moves, 0, 52);
        task.demand.wanted_bytes = 0;
        const uint64_t step =
            size_max(task.range.step_bytes, (task.range.full_weights - task.weights_now) / 16);
        assert_in_range(divide(task).weights,
                        opening == task.range.full_weights ? opening : size_sub(opening, step),
                        opening);
    }
}

/* The lease follows other allocations, and the cache's limit follows the machine. */
static void jitter_of_the_room_moves_weights_at_most_twice(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < WALKS; seed++) {
        Case steady = random_case(seed);
        uint64_t random = seed;
        const uint64_t jitter = steady.range.step_bytes / 8;
        steady.demand.least_bytes = 0;
        if (seed % 2 == 0) { /* here all weights only just fit */
            steady.bytes = steady.range.full_weights +
                           size_max(size_min(steady.demand.wanted_bytes, allowed_cache(&steady)),
                                    steady.range.least_cache);
        }
        steady.bytes =
            size_max(steady.bytes, steady.range.least_weights + steady.range.least_cache +
                                       2 * steady.range.step_bytes);
        if (allowed_cache(&steady) < steady.range.least_cache + 2 * steady.range.step_bytes) {
            /* A cache that is full at its floor has nothing to yield, so weights must follow. */
            steady.demand.wanted_bytes =
                size_min(steady.demand.wanted_bytes,
                         size_sub(steady.range.least_cache, steady.range.step_bytes));
        }
        steady.weights_now = divide(steady).weights;
        uint32_t moves = 0;
        for (uint32_t i = 0; i < 200; i++) {
            Case task = steady;
            task.bytes += between(&random, 0, 2 * jitter) - jitter;
            task.limit = size_sub(task.limit, between(&random, 0, jitter));
            steady.weights_now = divide(task).weights;
            moves += steady.weights_now != task.weights_now;
        }
        assert_in_range(moves, 0, 2);
    }
}

static void a_neighbour_finds_half_of_the_memory_free_to_take(void **state) {
    (void)state;
    for (uint64_t available = 32 * MIB; available < 1024 * GIB; available = available * 3 / 2) {
        const uint64_t fixed = available / 8;
        assert_in_range(lease_cache_limit(available, fixed) + fixed, available / 3, available / 2);
        assert_int_equal(lease_cache_limit(available, available / 2), 0);
        assert_in_range(lease_cushion_bytes(available), 4 * MIB,
                        size_min(available / 8, 512 * MIB));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_split_stays_within_its_bytes_and_lets_the_pass_run),
        cmocka_unit_test(cached_prefixes_give_way_first_then_weights_and_then_pages_in_use),
        cmocka_unit_test(dividing_again_changes_nothing),
        cmocka_unit_test(weights_yield_to_a_growing_cache_in_few_steps_and_come_back),
        cmocka_unit_test(jitter_of_the_room_moves_weights_at_most_twice),
        cmocka_unit_test(a_neighbour_finds_half_of_the_memory_free_to_take),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
