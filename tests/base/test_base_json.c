/* The JSON reader: values, encodings, limits and running out of memory. */
#include "base/json.h"
#include "base/size.h"
#include "base/whole_file.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

typedef struct Fixture {
    Ledger ledger;
    Arena arena;
    Buffer text;
    snug_error error;
} Fixture;

static int set_up(void **state) {
    Fixture *with = test_calloc(1, sizeof *with);
    ledger_init(&with->ledger, 64 * MIB);
    with->arena.ledger = with->text.ledger = &with->ledger;
    *state = with;
    return 0;
}

/* Fails the test if anything leaked. */
static int tear_down(void **state) {
    Fixture *with = *state;
    arena_release(&with->arena);
    buffer_release(&with->text);
    const int leaked = with->ledger.used != 0;
    test_free(with);
    return leaked;
}

static void add(Fixture *with, const char *text, size_t times) {
    for (size_t i = 0; i < times; i++) {
        assert_true(buffer_append(&with->text, text, strlen(text)));
    }
}

static snug_status parse_added(Fixture *with, const Value **root) {
    return json_parse(&with->arena, "x.json", with->text.data, with->text.size, root, &with->error);
}

static const Value *parse(Fixture *with) {
    const Value *root;
    assert_int_equal(parse_added(with, &root), SNUG_OK);
    with->text.size = 0;
    return root;
}

static void expect_refusal(Fixture *with, const char *cause) {
    const Value *root;
    assert_int_equal(parse_added(with, &root), SNUG_BAD_MODEL);
    assert_non_null(strstr(with->error.message, "x.json"));
    assert_non_null(strstr(with->error.message, cause));
    with->text.size = 0;
}

static void values_keep_their_kinds(void **state) {
    add(*state,
        "{\"whole\": 1, \"big\": 9223372036854775808, \"round\": 4.0, \"small\": 1e-5,\r\n"
        " \"none\": null, \"list\": [true, {\"text\": \"a\\u0000\\u00e9\"}], \"whole\": -7}",
        1);
    const Value *root = parse(*state);
    int64_t integer;
    double real;
    assert_true(value_as_integer(value_get(root, "whole"), &integer) && integer == -7);
    assert_true(value_as_integer(value_get(root, "round"), &integer) && integer == 4);
    assert_false(value_as_integer(value_get(root, "big"), &integer));
    assert_false(value_as_integer(value_get(root, "small"), &integer));
    assert_true(value_as_real(value_get(root, "small"), &real) && real == 1e-5);
    assert_null(value_get(root, "none"));
    const Value *list = value_get(root, "list");
    assert_true(list->count == 2 && value_is_true(&list->items[0]));
    const Value *text = value_get(&list->items[1], "text");
    assert_int_equal(text->count, 4);
    assert_memory_equal(text->string, "a\0\xC3\xA9", 5);
    assert_false(value_is_string(text, "a"));
}

static void half_of_a_utf16_pair_is_replaced_and_swallows_nothing(void **state) {
    static const uint16_t units[] = {0xFEFF, '"', 0xDE00, 'a', 0xD83D, 0xDE00, 0xD83D, '"'};
    Fixture *with = *state;
    memcpy(buffer_extend(&with->text, sizeof units), units, sizeof units);
    assert_true(value_is_string(parse(with), "\uFFFDa\U0001F600\uFFFD"));
}

/* The escapes are tried at every distance from the end of a chunk. */
static void an_escaped_half_of_a_pair_is_replaced_and_swallows_nothing(void **state) {
    static const char escapes[] = "\\ud83d\\u00e9\\uDC00\\ud83d\\uD83D\\ude00\\\\ud83d\\ud83d\"";
    Fixture *with = *state;
    for (size_t before = 0; before < sizeof escapes + 2; before++) {
        with->text.size = 0;
        add(with, " ", TEXT_CHUNK_BYTES - before);
        add(with, "\"", 1);
        add(with, escapes, 1);
        assert_true(
            value_is_string(parse(with), "\uFFFD\u00E9\uFFFD\uFFFD\U0001F600\\ud83d\uFFFD"));
    }
}

/* The text is long enough for surrogate pairs to straddle the ends of chunks. */
static void utf16_and_byte_order_marks(void **state) {
    enum { FACES = 40000 };
    Fixture *with = *state;
    for (size_t high = 0; high < 2; high++) {
        for (size_t i = 0; i < 2 * FACES + 4; i++) {
            static const uint16_t start[] = {0xFEFF, ' ', '"'}, face[] = {0xDE00, 0xD83D};
            const uint16_t unit = i < 3 ? start[i] : i < 2 * FACES + 3 ? face[i % 2] : '"';
            uint8_t *bytes = buffer_extend(&with->text, 2);
            bytes[high] = (uint8_t)(unit >> 8);
            bytes[1 - high] = (uint8_t)unit;
        }
        const Value *text = parse(with);
        assert_int_equal(text->count, 4 * FACES);
        for (size_t i = 0; i < FACES; i++) {
            assert_memory_equal(text->string + 4 * i, "\xF0\x9F\x98\x80", 4);
        }
    }
    add(with, "\xEF\xBB\xBF true", 1);
    assert_true(value_is_true(parse(with)));
}

static void bad_syntax_is_refused(void **state) {
    static const char *const texts[] = {"",         "{",   "[1,]",  "{\"a\" 1}", "{} {}",
                                        "\"\xFF\"", "'a'", "[Inf]", "[NaM]",     "[nan]"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        add(*state, texts[i], 1);
        expect_refusal(*state, "not valid JSON near byte");
        assert_null(strstr(((Fixture *)*state)->error.message, "download"));
    }
}

static void only_a_file_is_blamed_as_damaged(void **state) {
    Fixture *with = *state;
    Ledger ledger;
    ledger_init(&ledger, MIB);
    Arena arena = {.ledger = &ledger};
    MemoryFile file = memory_file("x.json", TEXT_LITERAL("{"));
    const Value *root;
    assert_int_equal(json_read(&arena, &file.base, 0, 1, NULL, &root, &with->error),
                     SNUG_BAD_MODEL);
    error_prefix(&with->error, "a model");
    assert_true(with->error.is_damaged);
    arena_release(&arena);
    add(with, "{", 1);
    expect_refusal(with, "not valid JSON");
    assert_false(with->error.is_damaged);
}

static void pythons_words_are_numbers(void **state) {
    add(*state, "[NaN, Infinity, -Infinity, 1E0, \"\\\"NaN\\\\\", NaN]", 1);
    const Value *items = parse(*state)->items;
    assert_true(isnan(items[0].real) && isnan(items[5].real));
    assert_true(items[1].real == INFINITY && items[2].real == -INFINITY && items[3].real == 1);
    assert_string_equal(items[4].string, "\"NaN\\");
}

static void limits_are_stated(void **state) {
    add(*state, "[", JSON_MAX_DEPTH);
    add(*state, "]", JSON_MAX_DEPTH);
    assert_int_equal(parse(*state)->count, 1);
    add(*state, "[", JSON_MAX_DEPTH + 1);
    expect_refusal(*state, "deeper than 64");
    add(*state, "1", 401);
    expect_refusal(*state, "400 digits");
    add(*state, "\"", 1);
    add(*state, "sixteen letters.", 5 * MIB / 16);
    expect_refusal(*state, "4.0 MiB");
}

static void running_out_of_memory_anywhere_leaks_nothing(void **state) {
    Fixture *with = *state;
    add(with, "[", 1);
    add(with, "{\"key\": [1, 2.5, \"a\\nb\"]}, ", 1000);
    add(with, "null]", 1);
    const uint64_t before = with->ledger.used;
    snug_status status = SNUG_NO_FIT;
    for (with->ledger.limit = before; status == SNUG_NO_FIT; with->ledger.limit += KIB) {
        const Value *root;
        status = parse_added(with, &root);
        arena_release(&with->arena);
        assert_int_equal(with->ledger.used, before);
    }
    assert_int_equal(status, SNUG_OK);
    assert_true(with->ledger.limit > before + 100 * KIB);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(values_keep_their_kinds, set_up, tear_down),
        cmocka_unit_test_setup_teardown(utf16_and_byte_order_marks, set_up, tear_down),
        cmocka_unit_test_setup_teardown(half_of_a_utf16_pair_is_replaced_and_swallows_nothing,
                                        set_up, tear_down),
        cmocka_unit_test_setup_teardown(an_escaped_half_of_a_pair_is_replaced_and_swallows_nothing,
                                        set_up, tear_down),
        cmocka_unit_test_setup_teardown(bad_syntax_is_refused, set_up, tear_down),
        cmocka_unit_test_setup_teardown(only_a_file_is_blamed_as_damaged, set_up, tear_down),
        cmocka_unit_test_setup_teardown(pythons_words_are_numbers, set_up, tear_down),
        cmocka_unit_test_setup_teardown(limits_are_stated, set_up, tear_down),
        cmocka_unit_test_setup_teardown(running_out_of_memory_anywhere_leaks_nothing, set_up,
                                        tear_down)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
