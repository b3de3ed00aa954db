/* The KV cache: copy on write, trimming, forking, snapshots, and restoring. */
#include "../support/unit_cache.h"

enum { SEQUENCES = 3, SNAPSHOTS = 2 };

static UnitCache unit, replica;

static void a_fork_shares_pages_until_either_side_writes(void **state) {
    (void)state;
    for (uint32_t writer = 0; writer < 2; writer++) {
        KvCache *cache = unit_cache_init(&unit, PAGES_ONLY, 2, 0, 0);
        const UnitText texts[] = {unit_text(0, 100), unit_text(1, 100)};
        unit_cache_evaluate(&unit, 0, texts[0].tokens, 100);
        assert_int_equal(kv_cache_fork(cache, 1, 0, 100), 100);
        assert_int_equal(kv_cache_pool(cache)->count - kv_cache_pool(cache)->available, 2);
        assert_int_equal(kv_cache_common_pages(cache, 0, 1), 1);

        assert_int_equal(kv_cache_pages_wanted(cache, writer, 128), 1);
        unit_cache_evaluate(&unit, writer, texts[writer].tokens, 128);
        assert_int_equal(kv_cache_pages_wanted(cache, 1 - writer, 128), 0);
        unit_cache_evaluate(&unit, 1 - writer, texts[1 - writer].tokens, 128);
        assert_int_equal(kv_cache_pool(cache)->count - kv_cache_pool(cache)->available, 3);
        assert_int_equal(kv_cache_common_pages(cache, 0, 1), 1);
        unit_cache_check(&unit, 0, texts[0].tokens, 128);
        unit_cache_check(&unit, 1, texts[1].tokens, 128);
        unit_cache_free(&unit);
    }
}

static void a_named_page_is_copied_before_a_write_or_else_loses_its_name(void **state) {
    (void)state;
    for (uint32_t spare = 0; spare < 2; spare++) {
        KvCache *cache = unit_cache_init(&unit, PAGES_ONLY, 2, 0, CONTEXT / PAGE);
        const UnitText first = unit_text(0, 10), second = unit_text(1, 10);
        const PageKey key = {{1, 2}};
        unit_cache_evaluate(&unit, 0, first.tokens, PAGE);
        PagePool *pool = &cache->store.pools[PAGES_CONTEXT];
        page_pool_name(pool, kv_cache_page_table(cache, 0)[0], key);
        assert_int_equal(kv_pass_lengthen(cache, 1, CONTEXT - (1 + spare) * PAGE, NULL), SNUG_OK);
        assert_int_equal(kv_cache_trim(cache, 0, 10), 10);
        assert_int_equal(kv_cache_pages_wanted(cache, 0, 20), 0);
        unit_cache_evaluate(&unit, 0, second.tokens, 20);
        unit_cache_check(&unit, 0, second.tokens, 20);

        const uint32_t page = page_pool_find(pool, key);
        assert_int_equal(page != NO_PAGE, spare);
        if (page != NO_PAGE) {
            kv_cache_restore(cache, 1, 0, PAGE);
            page_pool_hold(pool, kv_cache_page_table(cache, 1)[0] = page);
            unit_cache_check(&unit, 1, first.tokens, PAGE);
        }
        unit_cache_check_pool(cache);
        unit_cache_free(&unit);
    }
}

static void a_window_reaches_back_only_as_far_as_its_ring_or_a_snapshot(void **state) {
    (void)state;
    KvCache *cache = unit_cache_init(&unit, WITH_WINDOW, 1, 1, 0);
    const UnitText text = unit_text(0, 0);
    unit_cache_evaluate(&unit, 0, text.tokens, 150);
    assert_int_equal(kv_cache_reach(cache, 0, 1), 1);
    kv_cache_save(cache, 0, 0);
    unit_cache_evaluate(&unit, 0, text.tokens, CONTEXT);

    /* The ring holds the last three pages, and a token reads the WINDOW - 1 before it. */
    const uint32_t earliest = CONTEXT - 3 * PAGE + WINDOW - 1;
    assert_int_equal(kv_cache_reach(cache, 0, earliest - 1), 150);
    assert_int_equal(kv_cache_trim(cache, 0, earliest), earliest);
    unit_cache_check(&unit, 0, text.tokens, earliest);
    assert_int_equal(kv_cache_trim(cache, 0, 120), 120);
    unit_cache_check(&unit, 0, text.tokens, 120);
    unit_cache_free(&unit);
}

static void recurrent_state_returns_only_to_its_snapshots(void **state) {
    (void)state;
    KvCache *cache = unit_cache_init(&unit, WITH_RECURRENCE, 2, SNAPSHOTS, 0);
    const UnitText text = unit_text(0, 0);
    for (uint32_t i = 0; i < 3; i++) {
        unit_cache_evaluate(&unit, 0, text.tokens, 50 * (i + 1));
        kv_cache_save(cache, 0, 1 - i); /* the third has no slot, and is ignored */
    }
    unit_cache_evaluate(&unit, 0, text.tokens, 200);
    assert_int_equal(kv_cache_reach(cache, 0, 200), 200);
    assert_int_equal(kv_cache_reach(cache, 0, 199), 100);
    assert_int_equal(kv_cache_reach(cache, 0, 49), 0);
    assert_int_equal(kv_cache_fork(cache, 1, 0, 120), 100);
    unit_cache_check(&unit, 1, text.tokens, 100);
    unit_cache_check(&unit, 0, text.tokens, 200);

    /* The snapshot at 100 was of the text that is cut off here. */
    assert_int_equal(kv_cache_trim(cache, 0, 99), 50);
    unit_cache_evaluate(&unit, 0, text.tokens, 150);
    assert_int_equal(kv_cache_reach(cache, 0, 120), 50);
    cache->can_copy = false;
    kv_cache_save(cache, 0, 1);
    assert_int_equal(kv_cache_trim(cache, 0, 120), 50);
    unit_cache_check(&unit, 0, text.tokens, 50);
    unit_cache_free(&unit);
}

static void a_sequence_continues_from_the_pages_that_it_is_restored_with(void **state) {
    (void)state;
    for (unsigned kind = 0; kind < CACHE_KINDS; kind++) {
        const uint32_t length = 5 * PAGE + 7;
        const UnitText text = unit_text(0, 0), other = unit_text(1, 0);
        KvCache *cache = unit_cache_init(&unit, kind, SEQUENCES, SNAPSHOTS, 0);
        unit_cache_evaluate(&unit, 0, text.tokens, length);
        unit_cache_evaluate(&unit, 2, other.tokens, 100);
        kv_cache_save(cache, 2, 0);

        kv_cache_restore(cache, 2, 0, length);
        for (PageKind pages = 0; pages < PAGE_KINDS; pages++) {
            const PageRange range = kv_cache_range(cache, pages, length, length);
            for (uint32_t i = range.first; i < range.end; i++) {
                *kv_cache_entry(cache, pages, 2, i) = *kv_cache_entry(cache, pages, 0, i);
                page_pool_hold(&cache->store.pools[pages], *kv_cache_entry(cache, pages, 2, i));
            }
        }
        /* The ring got fewer pages than it has room for, and the old snapshot is of another text.
         */
        for (uint32_t position = 0; position <= length; position++) {
            const uint32_t reach = kv_cache_fork(cache, 1, 2, position);
            assert_in_range(reach, kind == PAGES_ONLY || position == length ? position : 0,
                            position);
            unit_cache_check(&unit, 1, text.tokens, reach);
        }
        unit_cache_evaluate(&unit, 2, text.tokens, length + 20);
        unit_cache_check(&unit, 2, text.tokens, length + 20);
        unit_cache_check(&unit, 0, text.tokens, length);
        unit_cache_check_pool(cache);
        unit_cache_free(&unit);
    }
}

/* ---- Random edits, against a plain record of each sequence's tokens ---- */

typedef struct Record {
    UnitText text;
    uint32_t length;
} Record;

static void repeat_on_replica(void *user, const CacheEdit *edit) {
    kv_cache_apply(user, edit);
}

static void lengthen(Record *record, uint32_t sequence, uint64_t *random) {
    const uint32_t end = (uint32_t)size_min(CONTEXT, record->length + unit_random(random, 1, 150));
    const uint32_t wanted = kv_cache_pages_wanted(&unit.cache, sequence, end);
    const uint32_t available = kv_cache_pool(&unit.cache)->available;
    if (end == record->length || wanted > available) {
        return;
    }
    while (record->length < end) {
        record->text.tokens[record->length++] = (int32_t)unit_random(random, 0, INT32_MAX);
    }
    unit_cache_evaluate(&unit, sequence, record->text.tokens, end);
    unit_cache_evaluate(&replica, sequence, record->text.tokens, end);
    assert_int_equal(available - kv_cache_pool(&unit.cache)->available, wanted);
}

static void edit_at_random(Record *records, unsigned kind, uint64_t *random) {
    KvCache *cache = &unit.cache;
    const uint32_t from = unit_random(random, 0, SEQUENCES - 1);
    const uint32_t to = (from + unit_random(random, 0, SEQUENCES - 1)) % SEQUENCES;
    const uint32_t action = unit_random(random, 0, 5);
    if (action < 3) {
        lengthen(&records[from], from, random);
        return;
    }
    if (action == 3) {
        kv_cache_save(cache, from, unit_random(random, 0, SNAPSHOTS - 1));
        return;
    }
    const uint32_t length = records[from].length;
    const uint32_t position = (uint32_t)size_sub(length, unit_random(random, 0, 15) *
                                                             (uint64_t)unit_random(random, 0, 25));
    const uint32_t reach = kv_cache_reach(cache, from, position);
    assert_in_range(reach, kind == PAGES_ONLY || position == length ? position : 0, position);
    assert_int_equal(to == from ? kv_cache_trim(cache, from, position)
                                : kv_cache_fork(cache, to, from, position),
                     reach);
    records[to] = (Record){records[from].text, reach};
}

/* The replica gets the passes and the edits alone, as a device or another rank does. */
static void random_edits_leave_each_sequence_with_its_own_text(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < 2 * CACHE_KINDS; seed++) {
        const unsigned kind = seed % CACHE_KINDS;
        const uint32_t pages = seed < CACHE_KINDS ? 0 : 12;
        KvCache *cache = unit_cache_init(&unit, kind, SEQUENCES, SNAPSHOTS, pages);
        cache->user = unit_cache_init(&replica, kind, SEQUENCES, SNAPSHOTS, pages);
        cache->on_edit = repeat_on_replica;
        Record records[SEQUENCES] = {0};
        uint64_t random = seed;
        for (uint32_t step = 0; step < 400; step++) {
            edit_at_random(records, kind, &random);
            unit_cache_check_pool(cache);
            for (uint32_t i = 0; i < SEQUENCES; i++) {
                unit_cache_check(&unit, i, records[i].text.tokens, records[i].length);
                unit_cache_check(&replica, i, records[i].text.tokens, records[i].length);
            }
        }
        unit_cache_free(&unit);
        unit_cache_free(&replica);
    }
}

/* A cluster's leader lengthens a sequence when it submits a pass, and runs its own layers later. */
static void a_fork_during_a_pass_takes_no_page_from_a_full_pool(void **state) {
    (void)state;
    enum { FORK = CONTEXT - 20 };
    const UnitText text = unit_text(0, 0);
    KvCache *cache = unit_cache_init(&unit, PAGES_ONLY, 2, 0, UNIT_CONTEXT_PAGES);
    unit_cache_evaluate(&unit, 0, text.tokens, FORK);
    assert_int_equal(kv_pass_lengthen(cache, 0, CONTEXT, NULL), SNUG_OK);
    assert_int_equal(kv_cache_fork(cache, 1, 0, FORK), FORK);
    assert_int_equal(kv_cache_pool(cache)->available, 0);
    const Span span = {.position = FORK, .count = CONTEXT - FORK};
    assert_int_equal(unit_cache_pass(&unit, &span, (const int32_t *[]){text.tokens}, 1), SNUG_OK);
    unit_cache_check_pool(cache);
    unit_cache_check(&unit, 0, text.tokens, CONTEXT);
    unit_cache_check(&unit, 1, text.tokens, FORK);
    unit_cache_free(&unit);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_fork_shares_pages_until_either_side_writes),
        cmocka_unit_test(a_named_page_is_copied_before_a_write_or_else_loses_its_name),
        cmocka_unit_test(a_window_reaches_back_only_as_far_as_its_ring_or_a_snapshot),
        cmocka_unit_test(recurrent_state_returns_only_to_its_snapshots),
        cmocka_unit_test(a_sequence_continues_from_the_pages_that_it_is_restored_with),
        cmocka_unit_test(a_fork_during_a_pass_takes_no_page_from_a_full_pool),
        cmocka_unit_test(random_edits_leave_each_sequence_with_its_own_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
