/* The parts of speculation that need no model: trees, suffix matches, and what is learnt. */
#include "base/size.h"
#include "engine/speculation/estimates.h"
#include "engine/speculation/suffix.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define TOKENS(...) ((Tokens){(const int32_t[]){__VA_ARGS__}, COUNT_OF(((int32_t[]){__VA_ARGS__}))})

static uint16_t add(GuessTree *tree, uint16_t parent, int32_t token, float odds) {
    const uint16_t node = tree_add(tree, parent, token, FROM_MODEL, (Odds){odds, odds, 0});
    tree->nodes[node].is_chosen = true;
    return node;
}

static void the_likeliest_branch_is_checked_last_and_stays_cached(void **state) {
    (void)state;
    static GuessTree tree;
    tree_start(&tree, 1);
    const uint16_t likely = add(&tree, 0, 10, 0.6F), side = add(&tree, 0, 20, 0.3F);
    const uint16_t after_side = add(&tree, side, 21, 0.9F), after = add(&tree, likely, 11, 0.4F);
    const uint16_t deepest = add(&tree, after_side, 22, 0.5F);
    tree_rank(&tree, true);
    assert_memory_equal(tree.order, ((uint16_t[]){0, likely, side, after_side, after, deepest}),
                        12);
    uint16_t rows[5];
    assert_int_equal(tree_flatten(&tree, 0, rows), 5);
    assert_memory_equal(rows, ((uint16_t[]){side, after_side, deepest, likely, after}),
                        sizeof rows);
    assert_true(tree.nodes[likely].stays_cached && tree.nodes[after].stays_cached);
    assert_false(tree.nodes[side].stays_cached || tree.nodes[after_side].stays_cached);
    tree_rank(&tree, false);
    assert_true(tree.nodes[after].chance > 0 && tree.nodes[side].chance < 0 &&
                tree.nodes[deepest].chance < 0);
}

static void the_longest_match_wins_and_then_the_last(void **state) {
    (void)state;
    const Tokens text = TOKENS(1, 2, 3, 50, 9, 2, 3, 60, 1, 2, 3, 70, 2, 3, 80, 1, 2, 3);
    SuffixMatch match = {0};
    assert_true(suffix_find(text, text, &match));
    assert_int_equal(match.length, 3);
    assert_int_equal(match.following.ids[0], 70);
    assert_false(suffix_find(text, TOKENS(1, 2, 3, 90), &match));
    assert_false(suffix_find(text, TOKENS(80, 1, 2, 3), &match)); /* nothing follows there */
    assert_true(suffix_find(text, TOKENS(80, 1, 2, 3, 90), &match));
    assert_int_equal(match.following.ids[0], 90);
}

static void a_prediction_is_followed_from_its_start_and_after_an_edit(void **state) {
    (void)state;
    const Tokens prediction = TOKENS(5, 6, 7, 5, 6, 8, 9);
    const struct {
        Tokens text;
        uint32_t answered;
        int32_t next;
    } cases[] = {{TOKENS(1), 0, 5}, {TOKENS(1, 5, 6), 2, 7}, {TOKENS(1, 5, 4, 4, 6, 8), 5, 9}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        SuffixMatch match = {0};
        assert_true(
            suffix_find_in_prediction(cases[i].text, cases[i].answered, prediction, &match));
        assert_int_equal(match.following.ids[0], cases[i].next);
    }
}

static void the_history_keeps_recent_answers_for_their_own_scope(void **state) {
    (void)state;
    static AnswerHistory history;
    static int32_t answer[HISTORY_TOKENS];
    for (int32_t number = 0; number < 3 * HISTORY_ANSWERS; number++) {
        const uint32_t count = number % 100 == 0 ? HISTORY_TOKENS : 3;
        answer[0] = 1000 + number;
        answer[1] = number;
        history_add(&history, (uint64_t)number % 2, (Tokens){answer, count}, count);
        SuffixMatch match = {0};
        assert_false(history_find(&history, 1 - (uint64_t)number % 2, TOKENS(answer[0]), &match));
        assert_true(history_find(&history, (uint64_t)number % 2, TOKENS(answer[0]), &match));
        assert_int_equal(match.following.ids[0], number);
    }
    assert_false(history_find(&history, 0, TOKENS(1000), &(SuffixMatch){0}));
}

/* The machine's rows cost far more than is typical, and half-way through it gets twice as slow. */
static void costs_follow_the_rows_and_the_machine(void **state) {
    (void)state;
    CostCurve curve;
    cost_curve_start(&curve);
    curve.typical = (PassCost){.dense_memory = 1, .per_row = 0.1, .sparse_share = 1};
    for (uint32_t pass = 0; pass < 200; pass++) {
        const uint32_t rows = 1 + pass * 7 % 9;
        const double stall = pass == 150 ? 100 : 1;
        cost_curve_learn(&curve, rows, (pass < 100 ? 0.01 : 0.02) * (0.7 + 0.3 * rows) * stall);
        if (pass == 99 || pass == 115 || pass == 160) {
            const double unit = pass < 100 ? 0.01 : 0.02;
            assert_true(fabs(cost_curve_seconds(&curve, 1) / unit - 1) < 0.15);
            assert_true(fabs(cost_curve_seconds(&curve, 8) / unit / 3.1 - 1) < 0.15);
        }
    }
}

static void odds_move_from_the_prior_to_the_record(void **state) {
    (void)state;
    Record record = {0};
    assert_true(record_correct(&record, 0.9F) == 0.9F);
    for (int i = 0; i < 200; i++) {
        record_add(&record, 0.9F, i % 5 == 0);
    }
    assert_true(fabsf(record_correct(&record, 0.9F) - 0.2F) < 0.08F);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_likeliest_branch_is_checked_last_and_stays_cached),
        cmocka_unit_test(the_longest_match_wins_and_then_the_last),
        cmocka_unit_test(a_prediction_is_followed_from_its_start_and_after_an_edit),
        cmocka_unit_test(the_history_keeps_recent_answers_for_their_own_scope),
        cmocka_unit_test(costs_follow_the_rows_and_the_machine),
        cmocka_unit_test(odds_move_from_the_prior_to_the_record),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
