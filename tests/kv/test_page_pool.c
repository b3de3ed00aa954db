/* The page pool's holders, names and order of eviction. */
#include "../support/unit.h"
#include "base/size.h"
#include "kv/page_pool.h"

#include <string.h>

enum { PAGES = 4 };

static Ledger ledger;
static PagePool pool;
static bool was_emptied[PAGES];

/* All of these keys fall into one bucket. */
static PageKey key(uint64_t number) {
    return (PageKey){{number / 2 * PAGES, number % 2}};
}

static uint32_t find(uint64_t number) {
    return page_pool_find(&pool, key(number));
}

static void note_emptied(void *user, Page *page) {
    (void)user;
    was_emptied[page - pool.pages] = true;
}

static uint32_t cache_page(uint64_t number) {
    const uint32_t page = page_pool_allocate(&pool);
    page_pool_name(&pool, page, key(number));
    page_pool_release(&pool, page);
    return page;
}

static int set_up(void **state) {
    (void)state;
    ledger_init(&ledger, MIB);
    memset(was_emptied, 0, sizeof was_emptied);
    assert_true(page_pool_init(&pool, &ledger, PAGES_CONTEXT, PAGES));
    pool.on_emptied = note_emptied;
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    page_pool_free(&pool);
    return atomic_load(&ledger.used) != 0;
}

static void a_page_is_available_once_its_last_holder_has_released_it(void **state) {
    (void)state;
    const uint32_t page = page_pool_allocate(&pool);
    page_pool_hold(&pool, page);
    page_pool_release(&pool, page);
    assert_int_equal(pool.available, PAGES - 1);
    assert_false(was_emptied[page]);
    page_pool_release(&pool, page);
    assert_true(was_emptied[page]);
    assert_int_equal(pool.available, PAGES);
    /* Memory that was touched is used again before new memory. */
    assert_int_equal(page_pool_allocate(&pool), page);
}

static void empty_pages_go_first_and_then_the_least_recently_released(void **state) {
    (void)state;
    const uint32_t pages[] = {cache_page(0), cache_page(1), cache_page(2)};
    page_pool_hold(&pool, pages[0]);
    assert_int_equal(pool.cached, 2);
    page_pool_release(&pool, pages[0]);
    (void)page_pool_allocate(&pool);
    assert_int_equal(pool.cached, 3);
    for (uint32_t i = 1; i <= 3; i++) {
        assert_int_equal(find(i % 3), pages[i % 3]);
        assert_false(was_emptied[pages[i % 3]]);
        assert_int_equal(page_pool_allocate(&pool), pages[i % 3]);
        assert_true(was_emptied[pages[i % 3]]);
        assert_int_equal(find(i % 3), NO_PAGE);
    }
    assert_int_equal(pool.available + pool.cached, 0);
}

static void a_key_goes_to_the_newer_page(void **state) {
    (void)state;
    const uint32_t older = cache_page(7);
    const uint32_t newer = cache_page(7);
    assert_int_not_equal(newer, older);
    assert_int_equal(find(7), newer);
    assert_int_equal(pool.cached, 1);
    assert_int_equal(pool.available, PAGES);
}

static void a_page_keeps_its_first_name_and_its_latest(void **state) {
    (void)state;
    const uint32_t page = page_pool_allocate(&pool);
    page_pool_name(&pool, page, key(0));
    page_pool_name(&pool, page, key(1));
    const uint32_t neighbour = cache_page(2);
    page_pool_name(&pool, page, key(3));
    assert_int_equal(find(1), NO_PAGE);
    assert_int_equal(find(2), neighbour);
    assert_int_equal(find(0), page);
    assert_int_equal(find(3), page);

    page_pool_release(&pool, page);
    (void)cache_page(0);
    assert_true(find(3) == page && !was_emptied[page]);
    page_pool_forget(&pool, page);
    assert_true(find(3) == NO_PAGE && was_emptied[page]);
    assert_int_equal(pool.cached, 2);
}

static void a_pool_past_the_ledgers_limit_is_refused(void **state) {
    (void)state;
    PagePool huge;
    assert_false(page_pool_init(&huge, &ledger, PAGES_CONTEXT, UINT32_MAX));
    page_pool_free(&huge);
}

#define POOL_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(a_page_is_available_once_its_last_holder_has_released_it),
        POOL_TEST(empty_pages_go_first_and_then_the_least_recently_released),
        POOL_TEST(a_key_goes_to_the_newer_page),
        POOL_TEST(a_page_keeps_its_first_name_and_its_latest),
        POOL_TEST(a_pool_past_the_ledgers_limit_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
