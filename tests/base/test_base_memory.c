/* Sizes, the ledger, arenas and buffers. */
#include "base/arena.h"
#include "base/buffer.h"
#include "base/pool.h"
#include "base/size.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static bool is_filled(const uint8_t *bytes, uint64_t count, uint8_t expected) {
    for (uint64_t i = 0; i < count; i++) {
        if (bytes[i] != expected) {
            return false;
        }
    }
    return true;
}

static void sizes_saturate(void **state) {
    (void)state;
    assert_int_equal(size_add(SIZE_HUGE - 1, 2), SIZE_HUGE);
    assert_int_equal(size_mul(4 * GIB, 4 * GIB), SIZE_HUGE);
    assert_int_equal(size_mul(4 * GIB, 3), 12 * GIB);
    assert_int_equal(size_sub(1, 2), 0);
    assert_int_equal(size_div_up(SIZE_HUGE, 2), UINT64_C(1) << 63);
    assert_int_equal(size_round_up(SIZE_HUGE - 1, 4096), SIZE_HUGE);
    assert_int_equal(size_round_up(4097, 4096), 8192);
    assert_int_equal(size_round_up(4096, 4096), 4096);
    assert_int_equal(size_round_down(8191, 4096), 4096);
}

static void sizes_are_spelt_in_binary_units(void **state) {
    (void)state;
    assert_string_equal(size_format(1023).text, "1023 bytes");
    assert_string_equal(size_format(KIB).text, "1.0 KiB");
    assert_string_equal(size_format(3 * MIB / 2).text, "1.5 MiB");
    assert_string_equal(size_format(5 * GIB / 4).text, "1.25 GiB");
    assert_string_equal(size_format(SIZE_HUGE).text, "16.00 EiB");
}

static void an_allocation_fits_exactly_its_cost(void **state) {
    (void)state;
    const uint64_t sizes[] = {0, 1, 100, LEDGER_PAGED_BYTES - 1, LEDGER_PAGED_BYTES, MIB + 1};
    for (const uint64_t *bytes = sizes; bytes < sizes + COUNT_OF(sizes); bytes++) {
        Ledger ledger;
        ledger_init(&ledger, ledger_cost(*bytes) - 1);
        assert_null(ledger_alloc(&ledger, *bytes));
        ledger.limit++;
        for (int round = 0; round < 2; round++) {
            uint8_t *memory = ledger_alloc(&ledger, *bytes);
            assert_non_null(memory);
            assert_int_equal((uintptr_t)memory % (*bytes >= LEDGER_PAGED_BYTES ? 64 : 16), 0);
            assert_true(is_filled(memory, *bytes, 0));
            memset(memory, 0xFF, *bytes);
            assert_null(ledger_alloc(&ledger, 0));
            ledger_free(memory);
        }
        assert_int_equal(ledger.used, 0);
        assert_int_equal(ledger.peak, ledger.limit);
    }
}

static void absurd_sizes_are_refused_even_without_a_limit(void **state) {
    (void)state;
    Ledger ledger;
    ledger_init(&ledger, SIZE_HUGE);
    assert_null(ledger_alloc(&ledger, SIZE_HUGE));
    assert_null(ledger_alloc(&ledger, SIZE_HUGE - 100));
    assert_null(ledger_alloc(&ledger, UINT64_C(1) << 62));
    assert_false(ledger_charge(&ledger, SIZE_HUGE));
    assert_int_equal(ledger.used, 0);
}

static void resizing_keeps_the_contents(void **state) {
    (void)state;
    Ledger ledger;
    ledger_init(&ledger, 8 * MIB);
    const uint64_t sizes[] = {10, 5000, 2 * MIB, 3 * MIB, LEDGER_PAGED_BYTES, 7};
    uint8_t *memory = NULL;
    uint64_t filled = 0;
    for (const uint64_t *bytes = sizes; bytes < sizes + COUNT_OF(sizes); bytes++) {
        memory = ledger_resize(&ledger, memory, *bytes);
        assert_non_null(memory);
        assert_null(ledger_resize(&ledger, memory, 8 * MIB));
        assert_true(is_filled(memory, size_min(filled, *bytes), 0x5A));
        assert_int_equal(ledger.used, ledger_cost(*bytes));
        memset(memory, 0x5A, filled = *bytes);
    }
    ledger_free(memory);
    assert_int_equal(ledger.used, 0);
}

static void charge_one(void *ledger, uint32_t task, uint32_t thread) {
    (void)task, (void)thread;
    (void)ledger_charge(ledger, 1);
}

static void threads_cannot_pass_the_limit_together(void **state) {
    (void)state;
    Ledger ledger, pool_book;
    ledger_init(&ledger, 50000);
    ledger_init(&pool_book, MIB);
    Pool *pool;
    assert_int_equal(pool_create(&pool_book, 4, &pool, NULL), SNUG_OK);
    pool_run(pool, 100000, charge_one, &ledger);
    pool_destroy(pool);
    assert_int_equal(ledger.used, 50000);
    assert_int_equal(ledger.allocations, 50000);
}

static void arena_allocations_are_zeroed_and_apart(void **state) {
    (void)state;
    Ledger ledger;
    ledger_init(&ledger, 8 * MIB);
    Arena arena = {.ledger = &ledger};
    /* Rounds that fit one block, which is then reused, alternate with rounds that do not. */
    for (uint64_t round = 0; round < 5; round++) {
        uint8_t *given[100];
        const uint64_t step = round % 2 ? 333 : 3;
        for (size_t i = 0; i < COUNT_OF(given); i++) {
            given[i] = arena_alloc(&arena, i * step);
            assert_non_null(given[i]);
            assert_int_equal((uintptr_t)given[i] % 8, 0);
            assert_true(is_filled(given[i], i * step, 0));
            memset(given[i], (int)i, i * step);
        }
        for (size_t i = 0; i < COUNT_OF(given); i++) {
            assert_true(is_filled(given[i], i * step, (uint8_t)i));
        }
        arena_recycle(&arena);
        assert_int_equal(ledger.used, round % 2 ? 0 : 64 * KIB);
    }
    assert_null(arena_alloc(&arena, SIZE_HUGE - 3));
    assert_string_equal(arena_copy_text(&arena, "abcdef", 3), "abc");
    assert_string_equal(arena_format(&arena, "blk.%d.%s", 12, "up"), "blk.12.up");
    arena_release(&arena);
    assert_int_equal(ledger.used, 0);
}

static void a_buffer_grows_in_few_steps_and_survives_a_refusal(void **state) {
    (void)state;
    Ledger ledger;
    ledger_init(&ledger, 4 * MIB);
    Buffer numbers = {.ledger = &ledger};
    uint32_t count = 0;
    while (buffer_append(&numbers, &count, sizeof count)) {
        count++;
    }
    assert_null(buffer_extend(&numbers, SIZE_MAX));
    assert_int_equal(numbers.size, count * sizeof count);
    assert_in_range(numbers.size, 3 * MIB / 2, 4 * MIB);
    assert_in_range(ledger.allocations, 1, 40);
    for (uint32_t i = 0; i < count; i++) {
        assert_int_equal(((const uint32_t *)numbers.data)[i], i);
    }
    buffer_release(&numbers);
    assert_int_equal(ledger.used, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_saturate),
        cmocka_unit_test(sizes_are_spelt_in_binary_units),
        cmocka_unit_test(an_allocation_fits_exactly_its_cost),
        cmocka_unit_test(absurd_sizes_are_refused_even_without_a_limit),
        cmocka_unit_test(resizing_keeps_the_contents),
        cmocka_unit_test(threads_cannot_pass_the_limit_together),
        cmocka_unit_test(arena_allocations_are_zeroed_and_apart),
        cmocka_unit_test(a_buffer_grows_in_few_steps_and_survives_a_refusal)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
