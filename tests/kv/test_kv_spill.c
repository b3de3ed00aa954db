/* The KV cache with too little memory: a spill file that works, fills up or fails, or none. */
#define UNIT_CONTEXT_PAGES 28
#include "../support/unit_cache.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SEQUENCES = 3, SNAPSHOTS = 1, ALL_LAYERS = WITH_WINDOW | WITH_RECURRENCE };

static UnitCache unit;
static PageStore *const store = &unit.cache.store;
static const StateLayout *const layout = &unit.cache.layout;

static uint64_t extent_bytes(void) {
    return CACHE_SEGMENT_PAGES * layout->page_bytes[PAGES_CONTEXT];
}

static struct stat file_facts(PageKind kind) {
    struct stat facts;
    assert_int_equal(fstat(store->files[kind].handle.native, &facts), 0);
    return facts;
}

static void limit_files(uint64_t bytes) {
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &limit), 0);
    limit.rlim_cur = size_min(bytes, limit.rlim_max);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

static int lift_file_limit(void **state) {
    (void)state;
    limit_files(RLIM_INFINITY);
    return 0;
}

/* With O_WRONLY every read of the spill files fails, and with O_RDWR they work again. */
static void reopen_files(int mode) {
    for (const SpillFile *file = store->files; file < store->files + PAGE_KINDS; file++) {
        if (os_file_is_open(file->handle)) {
            char path[64];
            (void)snprintf(path, sizeof path, "/proc/self/fd/%d", (int)file->handle.native);
            const int other = open(path, mode | (file->is_direct ? O_DIRECT : 0));
            assert_int_equal(dup2(other, file->handle.native), file->handle.native);
            assert_int_equal(close(other), 0);
        }
    }
}

static void a_whole_context_runs_at_the_floor_and_writes_each_page_once(void **state) {
    (void)state;
    const UnitText text = unit_text(0, 0);
    for (unsigned kind = 0; kind < CACHE_KINDS; kind++) {
        (void)unit_cache_init(&unit, kind | WITH_DISK, 1, 0, 0);
        const uint64_t floor = layout->least_bytes;
        assert_true(floor < layout->most_bytes * 2 / 3);
        page_store_set_room(store, floor);
        uint32_t length = CONTEXT - 2 * PAGE;
        unit_cache_evaluate(&unit, 0, text.tokens, length);
        assert_true(unit.streamed_parts > 0);
        assert_int_equal(store->room_bytes, floor);
        assert_int_equal(file_facts(PAGES_CONTEXT).st_nlink, 0);
        assert_int_equal(file_facts(PAGES_CONTEXT).st_mode & 077, 0);

        /* Pages that come back keep their blocks, so sending them away again costs no write. */
        for (uint32_t round = 0; round < 4; round++) {
            page_store_set_room(store, layout->most_bytes);
            unit_cache_evaluate(&unit, 0, text.tokens, length + 1);
            unit_cache_evaluate(&unit, 0, text.tokens, length += PAGE / 4);
            /* Only a page that has left the window stays on the disk. */
            assert_in_range(store->spilled_bytes + store->stream_buffer.bytes, 0,
                            layout->page_bytes[PAGES_WINDOW]);
            page_store_set_room(store, floor);
            unit_cache_evaluate(&unit, 0, text.tokens, length += PAGE / 4);
            unit_cache_check_pool(&unit.cache);
        }
        assert_in_range(store->written_bytes, store->spilled_bytes,
                        UNIT_CONTEXT_PAGES * layout->page_bytes[PAGES_CONTEXT] +
                            4 * layout->ring_pages * layout->page_bytes[PAGES_WINDOW]);
        unit_cache_check(&unit, 0, text.tokens, CONTEXT);
        unit_cache_free(&unit);
    }
}

static void the_floor_is_enough_beside_a_stream_buffer_from_a_larger_room(void **state) {
    (void)state;
    const UnitText text = unit_text(0, 0);
    (void)unit_cache_init(&unit, WITH_DISK, SEQUENCES, 0, 0);
    unit_cache_evaluate(&unit, 0, text.tokens, CONTEXT - PAGE);
    page_store_set_room(store, layout->least_bytes);
    const uint64_t oversized = size_round_down(layout->least_bytes, layout->segment_bytes);
    assert_true(oversized + layout->page_bytes[PAGES_CONTEXT] > layout->least_bytes);
    assert_int_equal(page_store_size_stream(store, oversized, NULL), SNUG_OK);
    unit_cache_evaluate(&unit, 0, text.tokens, CONTEXT);
    unit_cache_free(&unit);
}

static void decoding_reads_just_what_memory_cannot_hold(void **state) {
    (void)state;
    const UnitText text = unit_text(0, 0);
    for (uint32_t extra = 0; extra < 15; extra += 7) {
        (void)unit_cache_init(&unit, ALL_LAYERS | WITH_DISK, 1, 0, 0);
        const uint64_t page_bytes = layout->page_bytes[PAGES_CONTEXT];
        page_store_set_room(store, layout->least_bytes + extra * page_bytes);
        unit_cache_evaluate(&unit, 0, text.tokens, CONTEXT - 20);
        unit_cache_evaluate(&unit, 0, text.tokens, CONTEXT - 19);
        const PageStore before = *store;
        for (uint32_t token = 1; token <= 10; token++) {
            unit_cache_evaluate(&unit, 0, text.tokens, CONTEXT - 19 + token);
            assert_in_range(store->read_bytes - before.read_bytes, 0, token * before.spilled_bytes);
        }
        assert_int_equal(store->written_bytes, before.written_bytes);
        assert_true(store->resident_bytes + page_bytes > store->room_bytes);
        unit_cache_free(&unit);
    }
}

static void a_sequence_at_rest_gives_way_before_one_in_use(void **state) {
    (void)state;
    const UnitText texts[] = {unit_text(0, 0), unit_text(1, 0)};
    KvCache *cache = unit_cache_init(&unit, ALL_LAYERS | WITH_DISK, 2, 0, 0);
    const uint64_t one = state_sequence_cache_bytes(layout, CONTEXT);
    page_store_set_room(store, one);
    for (uint32_t turn = 0; turn < 4; turn++) {
        const uint32_t sequence = turn % 2;
        unit_cache_evaluate(&unit, sequence, texts[sequence].tokens, CONTEXT - 4 + turn);
        assert_in_range(store->demand.wanted_bytes, one - layout->page_bytes[PAGES_WINDOW], one);
        kv_pass_rest(cache, sequence);
    }
    assert_int_equal(unit.streamed_parts, 0);
    assert_true(store->read_bytes > 0);
    unit_cache_free(&unit);
}

static void a_full_disk_fails_one_pass_and_harms_no_sequence(void **state) {
    (void)state;
    const UnitText texts[] = {unit_text(0, 0), unit_text(1, 0)};
    KvCache *cache = unit_cache_init(&unit, ALL_LAYERS | WITH_DISK, 2, 0, 1);
    page_store_set_room(store, layout->least_bytes);
    limit_files(2 * extent_bytes());
    unit_cache_evaluate(&unit, 0, texts[0].tokens, 100);
    assert_int_equal(unit_cache_try(&unit, 1, texts[1].tokens, CONTEXT), SNUG_FAILED);
    assert_int_equal(store->trouble, TROUBLE_WRITE);
    assert_non_null(strstr(unit.error.message, "the disk of " UNIT_SPILL_FOLDER " is full"));
    assert_int_equal(file_facts(PAGES_CONTEXT).st_size, 2 * extent_bytes());
    assert_true(cache->slots[1].length > 2 * CACHE_SEGMENT_PAGES * PAGE - 100);
    unit_cache_check(&unit, 1, texts[1].tokens, cache->slots[1].length);
    unit_cache_check_pool(cache);

    (void)kv_cache_trim(cache, 1, 0);
    unit_cache_evaluate(&unit, 0, texts[0].tokens, 200);
    assert_in_range(file_facts(PAGES_CONTEXT).st_size, 0, extent_bytes());
    unit_cache_free(&unit);
}

static void cached_pages_give_up_memory_and_a_full_disk_to_a_sequence(void **state) {
    (void)state;
    const UnitText old = unit_text(0, 0), text = unit_text(1, 0);
    for (unsigned disk = 0; disk <= WITH_DISK; disk += WITH_DISK) {
        KvCache *cache = unit_cache_init(&unit, disk, 2, 1, 1);
        PagePool *pool = &store->pools[PAGES_CONTEXT];
        page_store_set_room(store, layout->least_bytes);
        limit_files(4 * extent_bytes());
        unit_cache_evaluate(&unit, 0, old.tokens, CONTEXT);
        for (uint32_t i = 0; i < UNIT_CONTEXT_PAGES; i++) {
            page_pool_name(pool, kv_cache_page_table(cache, 0)[i], (PageKey){{i, 0}});
        }
        (void)kv_cache_trim(cache, 0, 0);
        unit_cache_evaluate(&unit, 1, text.tokens, CONTEXT);
        unit_cache_check_pool(cache);

        /* A prefix is of use only from its start, so that must be what is left. */
        assert_in_range(pool->cached, disk != 0, UNIT_CONTEXT_PAGES / 2);
        const uint32_t kept = pool->cached;
        kv_cache_restore(cache, 0, 0, kept * PAGE);
        for (uint32_t i = 0; i < kept; i++) {
            const uint32_t page = page_pool_find(pool, (PageKey){{i, 0}});
            assert_int_not_equal(page, NO_PAGE);
            page_pool_hold(pool, kv_cache_page_table(cache, 0)[i] = page);
        }
        unit_cache_check(&unit, 0, old.tokens, kept * PAGE);
        unit_cache_free(&unit);
    }
}

static void a_failed_read_spoils_only_the_sequence_that_needed_it(void **state) {
    (void)state;
    const UnitText texts[] = {unit_text(0, 0), unit_text(1, 0)};
    KvCache *cache = unit_cache_init(&unit, WITH_DISK, 2, 0, 0);
    page_store_set_room(store, layout->least_bytes);
    unit_cache_evaluate(&unit, 0, texts[0].tokens, CONTEXT - 1);
    reopen_files(O_WRONLY);
    const Span spans[] = {{.sequence = 0, .position = CONTEXT - 1, .count = 1},
                          {.sequence = 1, .count = 9}};
    assert_int_equal(
        unit_cache_pass(&unit, spans, (const int32_t *[]){texts[0].tokens, texts[1].tokens}, 2),
        SNUG_FAILED);
    assert_int_equal(store->trouble, TROUBLE_READ);
    assert_non_null(strstr(unit.error.message, "cannot read the KV cache back"));
    assert_true(kv_cache_has_lost_page(cache, 0) && !kv_cache_has_lost_page(cache, 1));
    unit_cache_check(&unit, 1, texts[1].tokens, 9);

    reopen_files(O_RDWR);
    (void)kv_cache_trim(cache, 0, 0);
    unit_cache_evaluate(&unit, 0, texts[0].tokens, CONTEXT);
    assert_false(kv_cache_has_lost_page(cache, 0));
    unit_cache_free(&unit);
}

/* ---- Random passes and edits, against a plain record of each sequence's tokens ---- */

typedef struct Record {
    UnitText text;
    uint32_t length;
} Record;

typedef struct Soak {
    Record records[SEQUENCES];
    uint64_t random;
    bool has_mishaps; /* rooms below the floor, a full disk and failing reads */
    uint32_t troubles[TROUBLE_READ + 1];
} Soak;

static void pass_at_random(Soak *soak, uint32_t first, uint32_t count) {
    Span spans[SEQUENCES];
    const int32_t *texts[SEQUENCES];
    uint32_t taken = 0;
    for (uint32_t i = first; i < first + count; i++) {
        Record *record = &soak->records[i % SEQUENCES];
        const uint32_t most = unit_random(&soak->random, 0, 5) ? BATCH / count : 1;
        const Span span = {.sequence = i % SEQUENCES,
                           .position = record->length,
                           .count = (uint32_t)size_min(most, CONTEXT - record->length)};
        for (uint32_t at = span.position; at < span.position + span.count; at++) {
            record->text.tokens[at] = (int32_t)unit_random(&soak->random, 0, INT32_MAX);
        }
        spans[taken] = span;
        texts[taken] = record->text.tokens;
        taken += span.count > 0;
    }
    const bool reads_fail = soak->has_mishaps && unit_random(&soak->random, 0, 25) == 0;
    if (reads_fail) {
        reopen_files(O_WRONLY);
    }
    const uint64_t room = store->room_bytes;
    const snug_status status = unit_cache_pass(&unit, spans, texts, taken);
    if (reads_fail) {
        reopen_files(O_RDWR);
    }
    assert_int_equal(store->room_bytes, room);
    assert_int_equal(status == SNUG_OK, store->trouble == TROUBLE_NONE);
    assert_true(status == SNUG_OK || soak->has_mishaps);
    assert_true(store->trouble != TROUBLE_READ || reads_fail);
    soak->troubles[store->trouble]++;
    for (const Span *span = spans; span < spans + taken; span++) {
        /* A pass either runs, or leaves its sequences where they were. */
        const bool ran = status == SNUG_OK ||
                         (reads_fail && unit.cache.slots[span->sequence].length > span->position);
        soak->records[span->sequence].length += ran ? span->count : 0;
    }
    for (uint32_t i = 0; i < SEQUENCES; i++) {
        if (kv_cache_has_lost_page(&unit.cache, i)) {
            assert_int_equal(store->trouble, TROUBLE_READ);
            soak->records[i].length = kv_cache_trim(&unit.cache, i, 0);
        }
    }
}

static void change_room_at_random(Soak *soak) {
    const bool is_starved = soak->has_mishaps && unit_random(&soak->random, 0, 2) == 0;
    const uint64_t floor = is_starved ? 3 * layout->page_bytes[PAGES_CONTEXT] : layout->least_bytes;
    const uint64_t extra = unit_random(&soak->random, 0, 2) * unit_random(&soak->random, 0, 12);
    const uint64_t room = floor + extra * layout->page_bytes[PAGES_CONTEXT];
    if (unit_random(&soak->random, 0, 3) == 0) {
        page_store_set_room(store, 0);
    }
    page_store_set_room(store, room);
    assert_true(store->room_bytes == room || soak->has_mishaps);
}

static void edit_at_random(Soak *soak, uint32_t most_spans) {
    KvCache *cache = &unit.cache;
    uint64_t *random = &soak->random;
    const uint32_t from = unit_random(random, 0, SEQUENCES - 1);
    const uint32_t to = unit_random(random, 0, SEQUENCES - 1);
    const uint32_t action = unit_random(random, 0, 9);
    if (action < 5) {
        const uint32_t count = unit_random(random, 1, most_spans);
        for (uint32_t passes = unit_random(random, 1, 8); passes > 0; passes--) {
            pass_at_random(soak, from, count);
        }
    } else if (action == 5) {
        kv_cache_save(cache, from, 0);
        kv_pass_rest(cache, to);
    } else if (action < 8) {
        change_room_at_random(soak);
    } else {
        const uint32_t position = (uint32_t)size_sub(
            soak->records[from].length, unit_random(random, 0, 2) * unit_random(random, 0, 50));
        const uint32_t reach = to == from ? kv_cache_trim(cache, from, position)
                                          : kv_cache_fork(cache, to, from, position);
        soak->records[to] = (Record){soak->records[from].text, reach};
    }
}

/* With `shared_pages`, the floor has room for the pass of one sequence only. */
static void run_soak(Soak *soak, unsigned kind, uint32_t shared_pages) {
    (void)unit_cache_init(&unit, kind, SEQUENCES, SNAPSHOTS, shared_pages);
    const uint64_t tables = atomic_load(&unit.ledger.used);
    memset(soak->records, 0, sizeof soak->records);
    change_room_at_random(soak);
    for (uint32_t step = 0; step < 120; step++) {
        edit_at_random(soak, shared_pages != 0 ? 1 : SEQUENCES);
        unit_cache_check_pool(&unit.cache);
        assert_int_equal(atomic_load(&unit.ledger.used), tables + store->resident_bytes);
        for (uint32_t i = 0; step % 40 == 39 && i < SEQUENCES; i++) {
            unit_cache_check(&unit, i, soak->records[i].text.tokens, soak->records[i].length);
        }
    }
    unit_cache_free(&unit);
}

static void any_room_from_the_floor_up_runs_every_pass_with_the_right_bytes(void **state) {
    (void)state;
    static Soak soak;
    uint32_t streamed = 0;
    for (uint32_t seed = 0; seed < 2 * CACHE_KINDS; seed++) {
        soak.random = seed;
        run_soak(&soak, seed % CACHE_KINDS | WITH_DISK, seed / CACHE_KINDS % 2);
        streamed += unit.streamed_parts;
    }
    assert_true(streamed > 100);
}

static void mishaps_lose_only_the_pages_that_could_not_be_read(void **state) {
    (void)state;
    static Soak soak = {.has_mishaps = true};
    for (uint32_t seed = 0; seed < 2 * CACHE_KINDS; seed++) {
        soak.random = seed;
        limit_files(seed % 2 ? 400 * KIB : RLIM_INFINITY);
        run_soak(&soak, seed % 8 < 6 ? seed / 2 % 3 + 1 + WITH_DISK : ALL_LAYERS, 0);
    }
    for (CacheTrouble trouble = TROUBLE_NONE; trouble <= TROUBLE_READ; trouble++) {
        assert_true(soak.troubles[trouble] > 0);
    }
}

#define DISK_TEST(name) cmocka_unit_test_teardown(name, lift_file_limit)

int main(void) {
    const struct CMUnitTest tests[] = {
        DISK_TEST(a_whole_context_runs_at_the_floor_and_writes_each_page_once),
        DISK_TEST(the_floor_is_enough_beside_a_stream_buffer_from_a_larger_room),
        DISK_TEST(decoding_reads_just_what_memory_cannot_hold),
        DISK_TEST(a_sequence_at_rest_gives_way_before_one_in_use),
        DISK_TEST(a_full_disk_fails_one_pass_and_harms_no_sequence),
        DISK_TEST(cached_pages_give_up_memory_and_a_full_disk_to_a_sequence),
        DISK_TEST(a_failed_read_spoils_only_the_sequence_that_needed_it),
        DISK_TEST(any_room_from_the_floor_up_runs_every_pass_with_the_right_bytes),
        DISK_TEST(mishaps_lose_only_the_pages_that_could_not_be_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
