#include "weights/expert_policy.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#define EXPERTS 16

/* A pass in which `each` of the tokens use each expert from `first` to before `end`. */
static uint32_t count_misses(ExpertPolicy *policy, uint32_t first, uint32_t end, uint32_t each,
                             uint32_t tokens) {
    uint32_t starts[EXPERTS + 1] = {0};
    for (uint32_t id = 0; id < EXPERTS; id++) {
        starts[id + 1] = starts[id] + (id >= first && id < end ? each : 0);
    }
    expert_policy_note(policy, starts, tokens);
    uint32_t misses = 0;
    for (uint32_t id = first; id < end; id++) {
        if (policy->experts[id].slot == NO_SLOT) {
            misses++;
            (void)expert_policy_admit(policy, id);
        }
        policy->experts[id].wanted = false;
    }
    return misses;
}

static uint32_t decode(ExpertPolicy *policy, uint32_t first, uint32_t tokens) {
    uint32_t misses = 0;
    for (uint32_t i = 0; i < tokens; i++) {
        misses += count_misses(policy, first, first + 2, 1, 1);
    }
    return misses;
}

static void a_prompt_does_not_flush_the_slots(void **unused) {
    (void)unused;
    ExpertStanding standings[EXPERTS];
    ExpertPolicy policy = expert_policy_make(standings, EXPERTS, 2);
    assert_int_equal(decode(&policy, 3, 50), 2);
    assert_int_equal(count_misses(&policy, 0, EXPERTS, 128, 1024), EXPERTS - 2);
    assert_int_equal(decode(&policy, 3, 1), 0);
}

static void slots_follow_a_lasting_change(void **unused) {
    (void)unused;
    ExpertStanding standings[EXPERTS];
    ExpertPolicy policy = expert_policy_make(standings, EXPERTS, 2);
    (void)decode(&policy, 0, 5000);
    assert_int_equal(decode(&policy, 8, 1), 2);
    assert_int_equal(decode(&policy, 0, 1), 0);
    (void)decode(&policy, 8, 40);
    assert_int_equal(decode(&policy, 8, 1), 0);
}

static void an_expert_in_use_keeps_its_slot(void **unused) {
    (void)unused;
    ExpertStanding standings[EXPERTS];
    ExpertPolicy policy = expert_policy_make(standings, EXPERTS, 2);
    (void)decode(&policy, 0, 1);
    standings[0].wanted = standings[1].loading = true;
    standings[5].score = 100;
    assert_int_equal(expert_policy_admit(&policy, 5), NO_SLOT);
    standings[1].loading = false;
    assert_int_equal(expert_policy_admit(&policy, 5), 1);
    assert_int_equal(standings[1].slot, NO_SLOT);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_prompt_does_not_flush_the_slots),
                                       cmocka_unit_test(slots_follow_a_lasting_change),
                                       cmocka_unit_test(an_expert_in_use_keeps_its_slot)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
