#include "sampling/sampler.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define TOKENS 6
#define DRAWS 40000

static const double chances[TOKENS] = {0.05, 0.4, 0, 0.1, 0.3, 0.15};
static const snug_generate_options plain = {
    .temperature = 1, .top_p = 1, .repeat_penalty = 1, .repeat_window = -1, .seed = 7};

typedef struct Fixture {
    Sampler sampler;
    uint64_t scratch[TOKENS];
} Fixture;

static snug_status start(Fixture *made, snug_generate_options settings) {
    assert_true(sampler_scratch_bytes(TOKENS) <= sizeof made->scratch);
    made->sampler = sampler_start(&settings, TOKENS, made->scratch);
    return sampler_check(&settings, TOKENS, NULL);
}

/* Each token's share must be within four standard deviations of its share of `weights`. */
static void expect_shares(snug_generate_options settings, const double weights[TOKENS]) {
    Fixture made;
    float logits[TOKENS];
    double counts[TOKENS] = {0}, total = 0;
    for (int i = 0; i < TOKENS; i++) {
        logits[i] = (float)log(chances[i]) + 3;
        total += weights[i];
    }
    assert_int_equal(start(&made, settings), SNUG_OK);
    for (int i = 0; i < DRAWS; i++) {
        counts[sampler_pick(&made.sampler, logits, NULL, (size_t)i)]++;
    }
    for (int i = 0; i < TOKENS; i++) {
        const double share = weights[i] / total;
        assert_true(fabs(counts[i] / DRAWS - share) <= 4 * sqrt(share * (1 - share) / DRAWS));
    }
}

static void each_filter_keeps_its_tokens(void **state) {
    (void)state;
    snug_generate_options top_k = plain, top_p = plain, min_p = plain, only_best = plain;
    top_k.top_k = 2;
    top_p.top_p = 0.75f;
    min_p.min_p = 0.2f;
    only_best.top_p = 0;
    expect_shares(plain, chances);
    expect_shares(top_k, (double[]){0, 4, 0, 0, 3, 0});
    expect_shares(top_p, (double[]){0, 40, 0, 0, 30, 15});
    expect_shares(min_p, (double[]){0, 40, 0, 10, 30, 15});
    expect_shares(only_best, (double[]){0, 1, 0, 0, 0, 0});
}

static void top_p_sees_top_k_but_not_min_p_or_temperature(void **state) {
    (void)state;
    snug_generate_options after_k = plain, before_others = plain;
    after_k.top_k = 3;
    after_k.top_p = before_others.top_p = 0.8f;
    before_others.min_p = 0.3f;
    before_others.temperature = 0.5f;
    expect_shares(after_k, (double[]){0, 4, 0, 0, 3, 0});
    expect_shares(before_others, (double[]){0, 40 * 40, 0, 0, 30 * 30, 15 * 15});
}

static int32_t greedy(const float logits[TOKENS], float penalty, int32_t window) {
    static const int32_t history[] = {1, 0, 0, 99, -1};
    snug_generate_options settings = plain;
    settings.temperature = 0;
    settings.repeat_penalty = penalty;
    settings.repeat_window = window;
    Fixture made;
    assert_int_equal(start(&made, settings), SNUG_OK);
    return sampler_pick(&made.sampler, logits, history, 5);
}

static void penalty_applies_once_inside_its_window(void **state) {
    (void)state;
    assert_int_equal(greedy((float[]){8, 7, 3, 0, 0, 0}, 2, -1), 0);
    assert_int_equal(greedy((float[]){8, 7, 3, 0, 0, 0}, 2, 4), 1);
    assert_int_equal(greedy((float[]){8, 7, 5, 0, 0, 0}, 2, 64), 2);
    assert_int_equal(greedy((float[]){8, 7, 5, 0, 0, 0}, 2, 0), 0);
    assert_int_equal(greedy((float[]){-2, -2, -3, -9, -9, -9}, 2, -1), 2);
}

static void presence_counts_once_frequency_each_time_and_biases_add(void **state) {
    (void)state;
    static const float logits[TOKENS] = {8, -1, 3, 0, 2, 5};
    static const int32_t written[] = {0, 1, 0, 4, 0};
    static const snug_logit_bias biases[] = {{4, 10}, {3, -2}, {3, -1}, {5, -INFINITY}};
    const struct {
        float presence, frequency;
        size_t bias_count;
        float expected[TOKENS];
    } cases[] = {
        {1.5f, 0, 0, {6.5f, -2.5f, 3, 0, 0.5f, 5}},
        {0, 0.25f, 0, {7.25f, -1.25f, 3, 0, 1.75f, 5}},
        {0, 0, 4, {8, -1, 3, -3, 12, -INFINITY}},
        {-1, 2, 1, {3, -2, 3, 0, 11, 5}},
    };
    Fixture made;
    assert_int_equal(start(&made, plain), SNUG_OK);
    assert_false(sampler_adjusts(&made.sampler));
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        snug_generate_options settings = plain;
        settings.presence_penalty = cases[i].presence;
        settings.frequency_penalty = cases[i].frequency;
        settings.biases = biases;
        settings.bias_count = cases[i].bias_count;
        float adjusted[TOKENS];
        assert_int_equal(start(&made, settings), SNUG_OK);
        assert_true(sampler_adjusts(&made.sampler));
        sampler_adjust(&made.sampler, logits, written, 5, adjusted);
        assert_memory_equal(adjusted, cases[i].expected, sizeof adjusted);
    }
}

static void adjustments_out_of_range_are_refused(void **state) {
    (void)state;
    static const snug_logit_bias biases[] = {{TOKENS, 1}, {-1, 1}, {0, NAN}, {0, INFINITY}};
    snug_generate_options wrong[] = {plain, plain, plain, plain, plain, plain};
    wrong[4].presence_penalty = NAN;
    wrong[5].frequency_penalty = -INFINITY;
    for (size_t i = 0; i < sizeof biases / sizeof *biases; i++) {
        wrong[i].biases = &biases[i];
        wrong[i].bias_count = 1;
    }
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        Fixture made;
        assert_int_equal(start(&made, wrong[i]), SNUG_BAD_USAGE);
    }
}

static void ties_and_broken_logits(void **state) {
    (void)state;
    const float none = -INFINITY;
    assert_int_equal(greedy((float[]){0, 0, 5, 5, 0, 0}, 1, 0), 2);
    assert_int_equal(greedy((float[]){0, 0, 5, NAN, 0, 0}, 1, 0), -1);
    assert_int_equal(greedy((float[]){0, 0, 5, INFINITY, 0, 0}, 1, 0), -1);
    assert_int_equal(greedy((float[]){none, none, none, none, none, none}, 1, 0), -1);
}

static uint64_t fingerprint(uint64_t seed) {
    snug_generate_options settings = plain;
    settings.seed = seed;
    Fixture made;
    uint64_t picks = 0;
    assert_int_equal(start(&made, settings), SNUG_OK);
    for (int i = 0; i < 20; i++) {
        picks = picks * TOKENS +
                (uint64_t)sampler_pick(&made.sampler, (float[TOKENS]){0}, NULL, (size_t)i);
    }
    return picks;
}

/* A penalty without a history changes nothing, but takes the way that copies every logit. */
static void scanning_picks_what_copying_picks(void **state) {
    (void)state;
    static const float choices[] = {0, 0, 1, 1, 2, -1, 0.5F, -INFINITY};
    uint64_t random = 1;
    for (int trial = 0; trial < 2000; trial++) {
        float logits[TOKENS];
        for (int i = 0; i < TOKENS; i++) {
            random = random * 6364136223846793005U + 1442695040888963407U;
            logits[i] = trial % 50 == i ? NAN : choices[random >> 61];
        }
        snug_generate_options settings = plain;
        settings.seed = random;
        settings.top_k = trial % 7;
        settings.temperature = (float)(trial % 3);
        Fixture scanning, copying;
        assert_int_equal(start(&scanning, settings), SNUG_OK);
        settings.repeat_penalty = 2;
        assert_int_equal(start(&copying, settings), SNUG_OK);
        assert_int_equal(sampler_pick(&scanning.sampler, logits, NULL, 0),
                         sampler_pick(&copying.sampler, logits, NULL, 0));
    }
}

static void the_seed_decides(void **state) {
    (void)state;
    assert_int_equal(fingerprint(0), fingerprint(0));
    assert_int_not_equal(fingerprint(0), fingerprint(1));
}

static void settings_out_of_range_are_refused(void **state) {
    (void)state;
    snug_generate_options wrong[] = {plain, plain, plain, plain, plain, plain, plain};
    wrong[0].temperature = -1;
    wrong[1].temperature = NAN;
    wrong[2].top_k = -1;
    wrong[3].top_p = 1.5f;
    wrong[4].min_p = NAN;
    wrong[5].repeat_penalty = 0;
    wrong[6].repeat_window = -2;
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        Fixture made;
        assert_int_equal(start(&made, wrong[i]), SNUG_BAD_USAGE);
    }
}

/* With noise of their own, these two would agree on 28% of the positions. */
static void near_logits_give_the_same_samples(void **state) {
    (void)state;
    const float target[TOKENS] = {0, 2, -1, 0.7F, 1.8F, 1},
                draft[TOKENS] = {0.1F, 1.9F, -1, 0.7F, 1.9F, 1};
    Fixture made;
    assert_int_equal(start(&made, plain), SNUG_OK);
    int first = 0, first_two = 0;
    for (size_t position = 0; position < DRAWS; position++) {
        Candidate ranked[2];
        const int32_t picked = sampler_pick(&made.sampler, target, NULL, position);
        assert_int_equal(sampler_rank(&made.sampler, draft, NULL, position, ranked, 2), 2);
        assert_int_equal(ranked[0].id, sampler_pick(&made.sampler, draft, NULL, position));
        assert_true(ranked[0].logit >= ranked[1].logit);
        first += ranked[0].id == picked;
        first_two += ranked[0].id == picked || ranked[1].id == picked;
    }
    assert_true(first > 0.93 * DRAWS && first_two > 0.995 * DRAWS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_filter_keeps_its_tokens),
        cmocka_unit_test(top_p_sees_top_k_but_not_min_p_or_temperature),
        cmocka_unit_test(penalty_applies_once_inside_its_window),
        cmocka_unit_test(presence_counts_once_frequency_each_time_and_biases_add),
        cmocka_unit_test(adjustments_out_of_range_are_refused),
        cmocka_unit_test(ties_and_broken_logits),
        cmocka_unit_test(scanning_picks_what_copying_picks),
        cmocka_unit_test(the_seed_decides),
        cmocka_unit_test(near_logits_give_the_same_samples),
        cmocka_unit_test(settings_out_of_range_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
