/* How a run is shared out, with threads that are simulated on a made-up clock. */
#include "base/shares.h"
#include "base/size.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

enum { MOST_THREADS = 32, MOST_ITEMS = 4096, ITEM_TICKS = 10 };

typedef struct Machine {
    OsSeat seats[MOST_THREADS];
    uint32_t ticks[MOST_THREADS]; /* what an item really takes each thread */
    uint32_t threads;
} Machine;

static void add(Machine *machine, uint32_t threads, OsSeat seat, uint32_t ticks) {
    for (uint32_t i = 0; i < threads; i++, machine->threads++) {
        machine->seats[machine->threads] = seat;
        machine->ticks[machine->threads] = ticks;
    }
}

typedef struct Outcome {
    uint32_t ticks, stolen, by_slow;
} Outcome;

/* Of the threads that are free at once, the last claims first: the worst case, as it is slowest. */
static Outcome simulate(const Machine *machine, uint32_t count, uint32_t least) {
    Share each[4] = {0};
    const Shares shares = {each, shares_needed(machine->seats, machine->threads)};
    shares_init(shares, machine->seats, machine->threads);
    shares_offer(shares, count, least);
    uint32_t free_at[MOST_THREADS] = {0};
    uint8_t runs[MOST_ITEMS] = {0};
    Outcome outcome = {0};
    for (uint32_t working = machine->threads; working > 0;) {
        uint32_t thread = 0;
        for (uint32_t i = 0; i < machine->threads; i++) {
            thread = free_at[i] <= free_at[thread] ? i : thread;
        }
        const OsSeat seat = machine->seats[thread];
        const uint32_t home = shares_find(shares, seat.node);
        Claim claim;
        if (!shares_claim(shares, home, seat.slowdown, &claim)) {
            free_at[thread] = UINT32_MAX;
            working--;
            continue;
        }
        for (uint32_t item = claim.first; item < claim.end; item++) {
            runs[item]++;
            outcome.by_slow += seat.slowdown > 1;
            outcome.stolen += item < shares_start(shares, home, count) ||
                              item >= shares_start(shares, home + 1, count);
        }
        free_at[thread] += (claim.end - claim.first) * machine->ticks[thread];
        outcome.ticks = (uint32_t)size_max(outcome.ticks, free_at[thread]);
    }
    for (uint32_t item = 0; item < MOST_ITEMS; item++) {
        assert_int_equal(runs[item], item < count);
    }
    return outcome;
}

static void slow_threads_never_lengthen_a_run_of_equal_tasks(void **state) {
    (void)state;
    for (uint32_t fast = 1; fast <= 8; fast *= 2) {
        for (uint32_t ticks = ITEM_TICKS; ticks <= 3 * ITEM_TICKS; ticks += 5) {
            Machine machine = {0};
            add(&machine, fast, (OsSeat){0, 1}, ITEM_TICKS);
            add(&machine, 8, (OsSeat){0, 3}, ticks);
            add(&machine, 2, (OsSeat){0, 6}, 2 * ticks);
            for (uint32_t count = 0; count < 100; count++) {
                const Outcome outcome = simulate(&machine, count, 0);
                assert_in_range(outcome.ticks, 0, size_div_up(count, fast) * ITEM_TICKS);
                assert_int_equal(outcome.by_slow > 0, count > 2 * fast);
            }
        }
    }
}

static void slow_threads_add_their_speed_to_shrinking_ranges(void **state) {
    (void)state;
    for (uint32_t ticks = 3 * ITEM_TICKS / 2; ticks <= 4 * ITEM_TICKS; ticks += 5) {
        Machine machine = {0};
        add(&machine, 8, (OsSeat){0, 1}, ITEM_TICKS);
        add(&machine, 8, (OsSeat){0, 3}, ticks);
        const double ideal = MOST_ITEMS / (8.0 / ITEM_TICKS + 8.0 / ticks);
        assert_in_range(simulate(&machine, MOST_ITEMS, 16).ticks, ideal, 1.1 * ideal);
    }
}

static void equal_threads_stay_within_their_nodes_shares(void **state) {
    (void)state;
    Machine machine = {0};
    add(&machine, 4, (OsSeat){5, 1}, ITEM_TICKS);
    add(&machine, 2, (OsSeat){0, 1}, ITEM_TICKS);
    add(&machine, 2, (OsSeat){2, 1}, ITEM_TICKS);
    assert_int_equal(simulate(&machine, 64, 0).stolen, 0);
    assert_in_range(simulate(&machine, MOST_ITEMS, 32).stolen, 0, MOST_ITEMS / 50);
}

static void a_busy_node_gets_help(void **state) {
    (void)state;
    Machine machine = {0};
    add(&machine, 4, (OsSeat){0, 1}, ITEM_TICKS);
    add(&machine, 4, (OsSeat){1, 1}, 2 * ITEM_TICKS);
    const Outcome outcome = simulate(&machine, MOST_ITEMS, 32);
    assert_true(outcome.stolen > 0);
    assert_in_range(outcome.ticks, 0, 1.1 * MOST_ITEMS * ITEM_TICKS / 6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(slow_threads_never_lengthen_a_run_of_equal_tasks),
        cmocka_unit_test(slow_threads_add_their_speed_to_shrinking_ranges),
        cmocka_unit_test(equal_threads_stay_within_their_nodes_shares),
        cmocka_unit_test(a_busy_node_gets_help),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
