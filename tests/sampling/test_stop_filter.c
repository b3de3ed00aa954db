#include "sampling/stop_filter.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static const char *const stops[] = {"aab", "User:", "ser", "\xc3\xa9!", "xyz", "wxyz"};
#define STOP_COUNT (sizeof stops / sizeof *stops)

/* Pushes the text in pieces of every size. */
static void expect(const char *text, const char *expected, bool stopped) {
    const size_t length = strlen(text);
    for (size_t piece = 1; piece <= length; piece++) {
        char scratch[STOP_MAX_BYTES + 64], seen[64] = "";
        StopFilter filter;
        FilteredText out = {0};
        assert_int_equal(stop_filter_init(&filter, stops, STOP_COUNT, scratch, NULL), SNUG_OK);
        for (size_t at = 0; at < length && !out.stopped; at += piece) {
            out = stop_filter_push(&filter, text + at, length - at < piece ? length - at : piece);
            strncat(seen, out.text, out.length);
        }
        assert_int_equal(out.stopped, stopped);
        out = stop_filter_finish(&filter);
        strncat(seen, out.text, out.length);
        assert_string_equal(seen, expected);
    }
}

static void the_cut_of_the_text_does_not_matter(void **state) {
    (void)state;
    expect("aab", "", true);
    expect("xaaaab tail", "xaa", true);
    expect("hi User: x", "hi U", true);
    expect("1wxyz", "1", true);
    expect("caf\xc3\xa9! x", "caf", true);
    expect("Use aa caf\xc3\xa9", "Use aa caf\xc3\xa9", false);
}

static void only_a_possible_start_is_held_back(void **state) {
    (void)state;
    char scratch[STOP_MAX_BYTES + 64];
    StopFilter filter;
    assert_int_equal(stop_filter_init(&filter, stops, STOP_COUNT, scratch, NULL), SNUG_OK);
    assert_int_equal(stop_filter_push(&filter, "go aaa", 6).length, 4);
    assert_int_equal(stop_filter_push(&filter, "", 0).length, 0);
    assert_int_equal(stop_filter_push(&filter, "c", 1).length, 3);
}

static void bad_stops_are_refused(void **state) {
    (void)state;
    char too_long[STOP_MAX_BYTES + 2] = "";
    memset(too_long, 'a', STOP_MAX_BYTES + 1);
    const char *const wrong[] = {"", "\xc3", too_long, NULL};
    StopFilter filter;
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        assert_int_equal(stop_filter_init(&filter, &wrong[i], 1, NULL, NULL), SNUG_BAD_USAGE);
    }
    assert_int_equal(stop_filter_init(&filter, stops, STOP_MAX_COUNT + 1, NULL, NULL),
                     SNUG_BAD_USAGE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_cut_of_the_text_does_not_matter),
        cmocka_unit_test(only_a_possible_start_is_held_back),
        cmocka_unit_test(bad_stops_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
