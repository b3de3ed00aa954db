/* The governor, on scripted machines with a clock of their own. */
#include "../support/unit.h"
#include "base/size.h"
#include "engine/governor.h"
#include "engine/machine.h"

#define CAP (4 * GIB)
#define FLOOR (200 * MIB)
#define TICK_SECONDS 0.125
enum { SECOND = 8, CALM = 5 * SECOND, NEVER = 200 * SECOND }; /* in ticks */

/* A cgroup, and a process in it that takes what it is allowed, up to `wants`. */
static struct World {
    uint64_t cap, neighbour, neighbour_maps;
    uint32_t faults; /* in each tick */
    double stall_share;
    bool is_alarm;
    uint64_t wants;
    bool owns_weights;
    MachineSample sample;
} world;
static Governor governor;

static Holding holding(void) {
    const uint64_t bytes = size_max(size_min(world.wants, governor.allowed_bytes), FLOOR);
    return (Holding){.bytes = bytes,
                     .mapped_bytes = world.owns_weights ? 0 : bytes - FLOOR,
                     .needs_cushion = world.owns_weights,
                     .is_short = bytes < world.wants};
}

static MachineSample next_sample(void) {
    MachineSample *sample = &world.sample;
    sample->seconds += TICK_SECONDS;
    sample->available_bytes = world.cap - world.neighbour;
    sample->budget_bytes = machine_default_budget(sample->available_bytes, 64 * GIB);
    sample->strain.major_faults += world.faults;
    sample->strain.stalled_seconds += world.stall_share * TICK_SECONDS;
    sample->strain.others_mapped_bytes = world.neighbour_maps;
    sample->is_alarm = world.is_alarm;
    return *sample;
}

/* A `budget` of 0 is the machine's, which may rise. Returns the budget. */
static uint64_t start(uint64_t wants, uint64_t budget) {
    world = (struct World){.cap = CAP, .wants = wants, .sample.strain.major_faults = GIB};
    const MachineSample first = next_sample();
    governor = governor_start(budget != 0 ? budget : first.budget_bytes,
                              budget != 0 ? budget : SIZE_HUGE, first);
    return governor.allowed_bytes;
}

static GovernorChange tick(void) {
    const GovernorChange change = governor_update(&governor, next_sample(), holding());
    assert_in_range(governor.allowed_bytes, 0,
                    size_min(governor.ceiling_bytes, governor.highest_bytes));
    assert_in_range(holding().bytes, FLOOR, size_max(world.sample.available_bytes, FLOOR));
    return change;
}

static void expect_steady(uint32_t ticks) {
    for (uint32_t i = 0; i < ticks; i++) {
        assert_int_equal(tick(), GOVERNOR_STEADY);
    }
}

static void expect_growth_after(uint32_t ticks) {
    expect_steady(ticks - 1);
    assert_int_equal(tick(), GOVERNOR_GREW);
}

static void noise_changes_nothing(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 4; seed++) {
        uint64_t random = seed;
        const uint64_t first = start(seed % 2 ? 2 * CAP : CAP / 2, seed / 2 * (CAP - 64 * MIB));
        for (uint32_t i = 0; i < 3000; i++) {
            world.cap = CAP - 30 * MIB + unit_random(&random, 0, 60) * MIB;
            world.faults = i % 7 == 0 ? 1000 : unit_random(&random, 0, 20);
            world.stall_share = i % 7 == 0 ? 1 : 0.1;
            expect_steady(1);
            assert_int_equal(governor.allowed_bytes, first);
        }
    }
}

static void a_sudden_neighbour_costs_one_shrink_and_one_calm_spell(void **state) {
    (void)state;
    const uint64_t first = start(2 * CAP, 0);
    world.neighbour = CAP / 2;
    assert_int_equal(tick(), GOVERNOR_SHRANK);
    assert_in_range(governor.allowed_bytes, CAP / 2 * 9 / 10, CAP / 2);
    world.neighbour += 50 * MIB; /* it was not quite done */
    expect_steady(CALM - 1);
    world.neighbour = 0;
    (void)tick();
    expect_steady(1);
    for (uint32_t i = 0; i < CALM; i++) {
        (void)tick();
    }
    assert_int_equal(governor.allowed_bytes, first);
    expect_steady(NEVER);
    assert_int_equal(governor.shrinks, 1);
}

static void a_neighbour_that_fits_beside_the_holding_is_no_news(void **state) {
    (void)state;
    const uint64_t first = start(CAP / 4, 0);
    world.neighbour = CAP / 2;
    expect_steady(NEVER);
    assert_in_range(governor.allowed_bytes, CAP / 4, CAP / 2);
    world.neighbour = 0;
    expect_steady(CALM);
    assert_int_equal(governor.allowed_bytes, first);
}

static void a_slow_neighbour_is_met_in_large_steps(void **state) {
    (void)state;
    for (uint32_t seconds = 2; seconds < 1000; seconds *= 4) {
        (void)start(2 * CAP, 0);
        for (uint32_t i = 1; i <= seconds * SECOND; i++) {
            world.neighbour = CAP / 2 * i / (seconds * SECOND);
            (void)tick();
        }
        assert_in_range(governor.shrinks, 5, 16);
        assert_in_range(governor.regrowths, 0, 2);
    }
}

static void growth_needs_an_unbroken_calm_and_takes_its_least_room(void **state) {
    (void)state;
    (void)start(2 * CAP, 0);
    world.neighbour = CAP / 2;
    assert_int_equal(tick(), GOVERNOR_SHRANK);
    for (uint32_t i = 0; i < 10; i++) {
        world.neighbour = 0;
        expect_steady(CALM - 2);
        world.neighbour = CAP / 2 + 100 * MIB;
        expect_steady(1);
    }
    world.neighbour = CAP / 4;
    expect_steady(1);
    world.neighbour = 0;
    expect_growth_after(CALM - 1);
    assert_in_range(governor.allowed_bytes, CAP * 7 / 10, CAP * 3 / 4);
    expect_growth_after(CALM);
}

static void a_neighbour_that_keeps_returning_doubles_the_wait_up_to_a_limit(void **state) {
    (void)state;
    const uint64_t first = start(2 * CAP, 0);
    static const uint32_t waits[] = {5, 10, 20, 30, 30, 5};
    for (size_t i = 0; i < COUNT_OF(waits); i++) {
        expect_steady(i + 1 < COUNT_OF(waits) ? SECOND : 61 * SECOND);
        world.neighbour = CAP / 2;
        assert_int_equal(tick(), GOVERNOR_SHRANK);
        world.neighbour = 0;
        expect_growth_after(waits[i] * SECOND);
        assert_int_equal(governor.allowed_bytes, first);
    }
}

static void only_a_process_that_is_short_and_has_no_budget_takes_more(void **state) {
    (void)state;
    for (uint32_t i = 0; i < 3; i++) {
        const uint64_t first = start(i == 0 ? CAP / 2 : 4 * CAP, i == 1 ? CAP / 2 : 0);
        world.cap = 2 * CAP;
        (i == 2 ? expect_growth_after : expect_steady)(CALM);
        expect_steady(NEVER);
        assert_int_equal(governor.allowed_bytes, i == 2 ? world.sample.budget_bytes : first);
    }
}

static void at_its_floor_a_process_says_once_that_memory_is_short(void **state) {
    (void)state;
    (void)start(2 * CAP, 0);
    world.neighbour = CAP - FLOOR / 2;
    assert_int_equal(tick(), GOVERNOR_SHRANK);
    expect_steady(NEVER);
    world.neighbour = 0;
    expect_growth_after(CALM);
}

static void lasting_faults_make_room_for_the_mappings_of_others(void **state) {
    (void)state;
    const uint64_t first = start(2 * CAP, 0);
    world.neighbour_maps = CAP * 2 / 5;
    expect_steady(NEVER); /* they may be files that nobody reads */
    for (uint32_t i = 0; i < NEVER; i++) {
        world.faults = holding().bytes + world.neighbour_maps > CAP ? 500 : 0;
        (void)tick();
    }
    assert_int_equal(governor.shrinks, 2);
    assert_in_range(governor.allowed_bytes, CAP / 2, CAP - world.neighbour_maps);
    world.neighbour_maps = 0;
    expect_growth_after(CALM);
    assert_int_equal(governor.allowed_bytes, first);
}

static void faults_are_no_strain_without_mappings_or_after_a_load(void **state) {
    (void)state;
    (void)start(CAP / 2, 0);
    world.owns_weights = true;
    world.faults = 500;
    expect_steady(NEVER);
    world.owns_weights = false;
    for (uint32_t i = 0; i < NEVER; i++) {
        expect_steady(1);
        governor_excuse_faults(&governor);
    }
}

static void stalls_count_only_while_memory_is_nearly_used_up(void **state) {
    (void)state;
    (void)start(CAP / 2, 0);
    world.stall_share = 0.5;
    expect_steady(NEVER);
    world.neighbour_maps = CAP / 2;
    expect_steady(1);
    assert_int_equal(tick(), GOVERNOR_SHRANK);
    assert_int_equal(governor.allowed_bytes, CAP / 2 * 3 / 4);
}

static void owned_weights_keep_a_cushion_and_retreat_after_an_alarm(void **state) {
    (void)state;
    (void)start(2 * CAP, CAP * 7 / 8);
    world.owns_weights = true;
    expect_steady(NEVER);
    for (; world.neighbour < CAP / 2; world.neighbour += 10 * MIB) {
        (void)tick();
        /* The lookout sheds them when half of the cushion, 1/8 of the memory, is gone. */
        assert_in_range(holding().bytes, 0, world.sample.available_bytes * 15 / 16);
    }
    const uint64_t before = governor.allowed_bytes;
    world.is_alarm = true;
    assert_int_equal(tick(), GOVERNOR_SHRANK);
    assert_in_range(governor.allowed_bytes, before * 2 / 3, before - before / 4);
}

static void after_any_neighbours_the_budget_is_back_within_a_minute(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 500; seed++) {
        uint64_t random = seed;
        const uint64_t first =
            start(unit_random(&random, 1, 8) * (CAP / 4), unit_random(&random, 0, 3) * (CAP / 4));
        world.owns_weights = seed % 4 == 0 && first <= CAP * 3 / 4;
        uint32_t since_shrink = CALM;
        for (uint32_t phase = 0; phase < 12; phase++) {
            world.neighbour = unit_random(&random, 0, 1) * unit_random(&random, 0, 4000) * MIB;
            world.neighbour_maps = unit_random(&random, 0, 1) * unit_random(&random, 0, 3000) * MIB;
            world.faults = unit_random(&random, 0, 4) == 0 ? 100 : 0;
            world.is_alarm = world.owns_weights && unit_random(&random, 0, 3) == 0;
            for (uint32_t ticks = unit_random(&random, 1, 20 * SECOND); ticks > 0; ticks--) {
                const GovernorChange change = tick();
                world.is_alarm = false;
                since_shrink = change == GOVERNOR_SHRANK ? 0 : since_shrink + 1;
                assert_true(change != GOVERNOR_GREW || since_shrink >= CALM);
            }
        }
        world.neighbour = world.neighbour_maps = world.faults = 0;
        for (uint32_t i = 0; i < 60 * SECOND; i++) {
            assert_int_not_equal(tick(), GOVERNOR_SHRANK);
        }
        assert_int_equal(governor.allowed_bytes, first);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(noise_changes_nothing),
        cmocka_unit_test(a_sudden_neighbour_costs_one_shrink_and_one_calm_spell),
        cmocka_unit_test(a_neighbour_that_fits_beside_the_holding_is_no_news),
        cmocka_unit_test(a_slow_neighbour_is_met_in_large_steps),
        cmocka_unit_test(growth_needs_an_unbroken_calm_and_takes_its_least_room),
        cmocka_unit_test(a_neighbour_that_keeps_returning_doubles_the_wait_up_to_a_limit),
        cmocka_unit_test(only_a_process_that_is_short_and_has_no_budget_takes_more),
        cmocka_unit_test(at_its_floor_a_process_says_once_that_memory_is_short),
        cmocka_unit_test(lasting_faults_make_room_for_the_mappings_of_others),
        cmocka_unit_test(faults_are_no_strain_without_mappings_or_after_a_load),
        cmocka_unit_test(stalls_count_only_while_memory_is_nearly_used_up),
        cmocka_unit_test(owned_weights_keep_a_cushion_and_retreat_after_an_alarm),
        cmocka_unit_test(after_any_neighbours_the_budget_is_back_within_a_minute),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
