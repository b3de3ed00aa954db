#include "weights/frequency.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#define GROUPS 16

static const EvictionRule LOWEST_SCORE = {GROUPS, 1};

typedef struct Fixture {
    Ledger ledger;
    FrequencyPolicy policy;
} Fixture;

/* Gives each test a policy with two empty slots. */
static int set_up(void **state) {
    static Fixture fixture;
    ledger_init(&fixture.ledger, MIB);
    assert_true(frequency_allocate(&fixture.policy, &fixture.ledger, GROUPS));
    frequency_resize(&fixture.policy, 2);
    *state = &fixture.policy;
    return 0;
}

static int tear_down(void **state) {
    frequency_release(*state);
    return 0;
}

/* Runs a pass in which `each` of the tokens use every group in [first, end). */
static uint32_t count_misses(FrequencyPolicy *policy, uint32_t first, uint32_t end, uint32_t each,
                             uint32_t tokens) {
    uint32_t starts[GROUPS + 1] = {0};
    uint8_t pinned[GROUPS];
    for (uint32_t id = 0; id < GROUPS; id++) {
        pinned[id] = id >= first && id < end;
        starts[id + 1] = starts[id] + (pinned[id] ? each : 0);
    }
    frequency_count_batch(policy, starts, tokens);
    uint32_t misses = 0;
    for (uint32_t id = first; id < end; id++) {
        if (policy->slot_of[id] == NO_SLOT) {
            misses++;
            (void)frequency_admit(policy, id, LOWEST_SCORE, pinned);
        }
        pinned[id] = 0;
    }
    return misses;
}

static uint32_t decode(FrequencyPolicy *policy, uint32_t first, uint32_t tokens) {
    uint32_t misses = 0;
    for (uint32_t i = 0; i < tokens; i++) {
        misses += count_misses(policy, first, first + 2, 1, 1);
    }
    return misses;
}

static void a_prefill_does_not_flush_the_slots(void **state) {
    assert_int_equal(decode(*state, 3, 50), 2);
    assert_int_equal(count_misses(*state, 0, GROUPS, 128, 1024), GROUPS - 2);
    assert_int_equal(decode(*state, 3, 1), 0);
}

static void slots_follow_a_lasting_change(void **state) {
    (void)decode(*state, 0, 5000);
    assert_int_equal(decode(*state, 8, 1), 2);
    assert_int_equal(decode(*state, 0, 1), 0);
    (void)decode(*state, 8, 40);
    assert_int_equal(decode(*state, 8, 1), 0);
}

static void a_pinned_group_keeps_its_slot(void **state) {
    FrequencyPolicy *policy = *state;
    (void)decode(policy, 0, 1);
    uint8_t pinned[GROUPS] = {1, 1};
    policy->scores[5] = 100;
    assert_int_equal(frequency_admit(policy, 5, LOWEST_SCORE, pinned), NO_SLOT);
    pinned[1] = 0;
    assert_int_equal(frequency_admit(policy, 5, LOWEST_SCORE, pinned), 1);
    assert_int_equal(policy->slot_of[1], NO_SLOT);
}

static void a_margin_protects_a_similar_score(void **state) {
    FrequencyPolicy *policy = *state;
    const EvictionRule rule = {GROUPS, 1.25F};
    (void)decode(policy, 0, 1);
    policy->scores[0] = policy->scores[1] = 8;
    policy->scores[2] = 10;
    assert_int_equal(frequency_admit(policy, 2, rule, NULL), NO_SLOT);
    policy->scores[2] = 11;
    assert_int_not_equal(frequency_admit(policy, 2, rule, NULL), NO_SLOT);
}

static void shrinking_keeps_the_highest_scores(void **state) {
    FrequencyPolicy *policy = *state;
    static const float scores[GROUPS] = {3, 0, 9, 3, 0.5F, 3, 20, 0, 3, 1e-20F, 7, 7, 3, 0, 1, 50};
    frequency_resize(policy, GROUPS);
    for (uint32_t id = 0; id < GROUPS; id++) {
        policy->scores[id] = scores[id];
        assert_int_equal(frequency_admit(policy, id, LOWEST_SCORE, NULL), id);
    }
    for (int capacity = GROUPS - 1; capacity >= 0; capacity -= 3) {
        frequency_resize(policy, (uint32_t)capacity);
        int kept = 0;
        for (uint32_t id = 0; id < GROUPS; id++) {
            const uint32_t slot = policy->slot_of[id];
            if (slot != NO_SLOT) {
                assert_true(slot < policy->filled && policy->occupants[slot] == id);
                kept++;
            }
            for (uint32_t other = 0; slot == NO_SLOT && other < policy->filled; other++) {
                assert_true(scores[policy->occupants[other]] >= scores[id]);
            }
        }
        assert_int_equal(kept, capacity);
    }
}

static void filling_takes_the_highest_scores_and_breaks_ties_by_order(void **state) {
    FrequencyPolicy *policy = *state;
    uint32_t falling[GROUPS];
    for (uint32_t i = 0; i < GROUPS; i++) {
        falling[i] = GROUPS - 1 - i;
    }
    policy->scores[9] = 3;
    policy->scores[4] = 2;
    policy->scores[6] = 1;
    frequency_fill(policy, NULL);
    frequency_resize(policy, 5);
    frequency_fill(policy, falling);
    const uint32_t expected[] = {4, 9, 6, 14, 15};
    assert_int_equal(policy->filled, 5);
    assert_memory_equal(policy->occupants, expected, sizeof expected);
    for (uint32_t slot = 0; slot < policy->filled; slot++) {
        assert_int_equal(policy->slot_of[expected[slot]], slot);
    }
}

static void a_group_that_was_never_used_yields_to_the_first_miss(void **state) {
    FrequencyPolicy *policy = *state;
    frequency_fill(policy, NULL);
    assert_int_equal(count_misses(policy, 8, 10, 1, 1), 2);
    assert_int_equal(count_misses(policy, 8, 10, 1, 1), 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_prefill_does_not_flush_the_slots),
        TEST(slots_follow_a_lasting_change),
        TEST(a_pinned_group_keeps_its_slot),
        TEST(a_margin_protects_a_similar_score),
        TEST(shrinking_keeps_the_highest_scores),
        TEST(filling_takes_the_highest_scores_and_breaks_ties_by_order),
        TEST(a_group_that_was_never_used_yields_to_the_first_miss)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
