/* The prefix cache: what a prompt reuses, whose it may reuse, and what is evicted. */
#include "../support/unit_cache.h"
#include "kv/prefix_cache.h"

static UnitCache unit;
static PrefixCache prefixes;

static void open_cache(unsigned kind, uint32_t sequences, uint32_t pages) {
    KvCache *cache = unit_cache_init(&unit, kind, sequences, 1, pages);
    assert_int_equal(prefix_cache_init(&prefixes, &unit.ledger, cache, CONTEXT, NULL), SNUG_OK);
}

static void close_cache(void) {
    prefix_cache_free(&prefixes);
    unit_cache_free(&unit);
}

/* The scope and the angles are mixed into each token, so a check of the cache fails for a prefix
 * that was evaluated under other ones. */
static UnitText stored_text(const Sequence *sequence, uint32_t length) {
    UnitText text = {0};
    for (uint32_t i = 0; i < length; i++) {
        text.tokens[i] =
            sequence->tokens[i] * 8 + (int32_t)sequence->owner.scope * 2 + sequence->extended;
    }
    return text;
}

static void check_sequence(const Sequence *sequence) {
    const UnitText text = stored_text(sequence, sequence->length);
    unit_cache_check(&unit, sequence->index, text.tokens, sequence->length);
}

static Sequence *acquire(const PrefixQuery *query) {
    const PrefixMatch match = prefix_cache_match(&prefixes, query);
    Sequence *sequence = prefix_cache_choose(&prefixes, match);
    if (sequence != NULL) {
        prefix_cache_acquire(sequence, query, match);
        sequence->stable_length = query->count - 1;
    }
    return sequence;
}

/* Returns false if sequences that are in use hold the pages that this needs. */
static bool evaluate(Sequence *sequence, uint32_t end) {
    while (kv_cache_pages_wanted(&unit.cache, sequence->index, end) >
           kv_cache_pool(&unit.cache)->available) {
        if (!prefix_cache_evict_page(&prefixes)) {
            return false;
        }
    }
    const UnitText text = stored_text(sequence, end);
    unit_cache_evaluate(&unit, sequence->index, text.tokens, end);
    sequence->length = end;
    return true;
}

/* Runs a prompt from start to end, and returns how many tokens it reused. */
static uint32_t run_query(PrefixQuery query) {
    Sequence *sequence = acquire(&query);
    const uint32_t reused = sequence->length;
    check_sequence(sequence);
    assert_true(evaluate(sequence, query.count));
    prefix_cache_release(&prefixes, sequence);
    unit_cache_check_pool(&unit.cache);
    return reused;
}

static PrefixQuery query_for(const UnitText *text, uint32_t count) {
    return (PrefixQuery){.tokens = text->tokens, .count = count};
}

static uint32_t run(uint32_t seed, uint32_t shared, uint32_t count) {
    const UnitText text = unit_text(seed, shared);
    return run_query(query_for(&text, count));
}

static void a_sequence_is_matched_to_the_token_but_for_the_last(void **state) {
    (void)state;
    open_cache(PAGES_ONLY, 2, 0);
    assert_int_equal(run(0, 100, 150), 0);
    assert_int_equal(run(0, 100, 150), 149);
    assert_int_equal(run(0, 100, 200), 150);
    assert_int_equal(prefixes.sequences[1].length, 0); /* the conversation went on in place */
    assert_int_equal(run(1, 100, 150), 100);
    assert_int_equal(prefixes.sequences[0].length, 200); /* another one forked from it */

    const UnitText branch = unit_text(2, 90);
    const PrefixQuery query = query_for(&branch, 150);
    assert_int_equal(prefix_cache_branch_point(&prefixes, &query), PAGE);
    close_cache();
}

static void a_conversation_outlives_its_sequence_to_the_token(void **state) {
    (void)state;
    for (unsigned kind = 0; kind < CACHE_KINDS; kind++) {
        open_cache(kind | WITH_DISK, 1, 0);
        for (uint32_t turn = 1; turn <= 5; turn++) {
            for (uint32_t seed = 0; seed < 6; seed++) {
                const uint32_t step = 2 * PAGE - 13 * seed;
                assert_int_equal(run(seed, 0, turn * step), (turn - 1) * step);
            }
        }
        assert_true(unit.cache.store.written_bytes > 0);
        close_cache();
    }
}

static void a_repeated_prompt_gets_all_but_its_last_token_unless_state_is_recurrent(void **state) {
    (void)state;
    for (unsigned kind = 0; kind < CACHE_KINDS; kind++) {
        const bool is_recurrent = kind & WITH_RECURRENCE;
        open_cache(kind, 1, 0);
        assert_int_equal(run(0, 0, 3 * PAGE + 10), 0);
        assert_int_equal(run(1, 0, 10), 0);
        assert_int_equal(run(0, 0, 3 * PAGE + 10), is_recurrent ? 0 : 3 * PAGE + 9);
        assert_int_equal(run(1, 0, 10), is_recurrent ? 0 : 9);
        close_cache();
    }
    open_cache(PAGES_ONLY, 1, 0);
    (void)run(0, 0, 3 * PAGE + 10);
    (void)run(1, 0, 10);
    assert_int_equal(run(0, 0, 3 * PAGE), 3 * PAGE - 1);
    close_cache();
}

static void a_page_is_found_only_after_the_same_earlier_pages(void **state) {
    (void)state;
    open_cache(PAGES_ONLY, 1, 0);
    const UnitText text = unit_text(0, 0);
    UnitText edited = text;
    edited.tokens[3]++;
    (void)run_query(query_for(&text, 3 * PAGE));
    (void)run_query(query_for(&edited, PAGE + 1));
    assert_int_equal(run_query(query_for(&edited, 3 * PAGE)), PAGE + 1);
    close_cache();
}

static void nothing_is_reused_across_scopes_or_angles_or_from_a_private_job(void **state) {
    (void)state;
    const UnitText text = unit_text(0, 0);
    const PrefixQuery usual = query_for(&text, 150);
    PrefixQuery others[] = {usual, usual, usual};
    others[0].owner.scope = 1;
    others[1].extended = true;
    others[2].owner.private_job = 1;
    for (size_t i = 0; i < COUNT_OF(others) * CACHE_KINDS; i++) {
        PrefixQuery mine = usual, other = others[i / CACHE_KINDS];
        open_cache(i % CACHE_KINDS | WITH_DISK, 1, 0);
        assert_int_equal(run_query(other), 0);
        mine.count = 170;
        assert_int_equal(run_query(mine), 0);
        other.count = mine.count = 200;
        assert_int_equal(run_query(other), other.owner.private_job ? 0 : 150);
        assert_int_equal(run_query(mine), 170);
        close_cache();
    }
}

static void eviction_takes_loose_pages_and_then_the_oldest_sequence_from_their_ends(void **state) {
    (void)state;
    open_cache(PAGES_ONLY, 2, 10);
    (void)run(0, 0, 4 * PAGE);
    (void)run(1, 0, 4 * PAGE);
    (void)run(2, 0, 3 * PAGE); /* takes the sequence of the first, and one of its pages */
    assert_int_equal(prefixes.sequences[1].length, 4 * PAGE);
    assert_int_equal(run(0, 0, 4 * PAGE), 3 * PAGE);
    assert_int_equal(prefixes.sequences[0].length, 3 * PAGE);

    assert_true(prefix_cache_evict_page(&prefixes));
    assert_int_equal(prefixes.sequences[0].length, 2 * PAGE);
    assert_int_equal(prefixes.sequences[1].length, 4 * PAGE);
    prefix_cache_clear(&prefixes);
    assert_false(prefix_cache_evict_page(&prefixes));
    assert_int_equal(kv_cache_pool(&unit.cache)->available, 10);
    close_cache();
}

static void a_sequence_in_use_is_a_source_only_where_the_cache_can_copy(void **state) {
    (void)state;
    open_cache(PAGES_ONLY, 1, 0);
    const UnitText text = unit_text(0, 0);
    const PrefixQuery query = query_for(&text, 100);
    assert_true(evaluate(acquire(&query), 100));
    const PrefixMatch match = prefix_cache_match(&prefixes, &query);
    assert_int_equal(match.length, 99);
    assert_null(prefix_cache_choose(&prefixes, match));
    assert_false(prefix_cache_evict_page(&prefixes));
    unit.cache.can_copy = false;
    assert_null(prefix_cache_match(&prefixes, &query).source);
    close_cache();
}

/* ---- Random prompts ---- */

enum { SEQUENCES = 3 };

/* If a sequence is free for a new prompt, notes the prompt's length in `counts`. */
static void start_at_random(uint32_t *counts, uint64_t *random, uint32_t step) {
    const UnitText text = unit_text(unit_random(random, 0, 1), unit_random(random, 0, 2) * 90);
    PrefixQuery query = query_for(&text, unit_random(random, 1, 6 * PAGE));
    query.owner.scope = unit_random(random, 0, 5) == 0;
    query.owner.private_job = unit_random(random, 0, 9) == 0 ? step + 1 : 0;
    query.extended = unit_random(random, 0, 9) == 0;
    const Sequence *sequence = acquire(&query);
    if (sequence != NULL) {
        counts[sequence->index] = query.count;
        assert_true(sequence->length < query.count);
        assert_true(query.owner.private_job == 0 || sequence->length == 0);
    }
}

/* Admission counts shared pages by a binary search, which needs them all to be at the start. */
static void check_common_pages(const Sequence *first, const Sequence *second) {
    uint32_t common = 0;
    for (uint32_t i = 0; i < size_min(first->length, second->length) / PAGE; i++) {
        common += kv_cache_page_table(&unit.cache, first->index)[i] ==
                  kv_cache_page_table(&unit.cache, second->index)[i];
    }
    assert_int_equal(kv_cache_common_pages(&unit.cache, first->index, second->index), common);
}

static void random_prompts_reuse_only_what_they_would_have_computed(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < 4 * CACHE_KINDS; seed++) {
        const bool has_disk = seed >= 3 * CACHE_KINDS;
        const unsigned kind = seed < 2 * CACHE_KINDS || has_disk ? seed % CACHE_KINDS : PAGES_ONLY;
        open_cache(kind | (has_disk ? WITH_DISK : 0), SEQUENCES, 10 + seed);
        uint32_t counts[SEQUENCES] = {0};
        uint64_t random = seed;
        for (uint32_t step = 0; step < (has_disk ? 200 : 800); step++) {
            Sequence *sequence = &prefixes.sequences[unit_random(&random, 0, SEQUENCES - 1)];
            const uint32_t end = (uint32_t)size_min(
                counts[sequence->index], sequence->length + unit_random(&random, 1, 250));
            if (!sequence->in_use) {
                start_at_random(counts, &random, step);
            } else if (end == sequence->length || !evaluate(sequence, end)) {
                prefix_cache_release(&prefixes, sequence);
            } else if (unit_random(&random, 0, 2) == 0) {
                kv_cache_save(&unit.cache, sequence->index, 0);
            }
            if (has_disk && step % 16 == 0) {
                page_store_set_room(&unit.cache.store,
                                    step % 64 == 0 ? 0 : unit.cache.layout.least_bytes);
                page_store_set_room(&unit.cache.store, unit.cache.layout.least_bytes);
            }
            unit_cache_check_pool(&unit.cache);
            for (uint32_t i = 0; i < SEQUENCES; i++) {
                check_sequence(&prefixes.sequences[i]);
                check_common_pages(&prefixes.sequences[i], sequence);
            }
        }
        close_cache();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sequence_is_matched_to_the_token_but_for_the_last),
        cmocka_unit_test(a_conversation_outlives_its_sequence_to_the_token),
        cmocka_unit_test(a_repeated_prompt_gets_all_but_its_last_token_unless_state_is_recurrent),
        cmocka_unit_test(a_page_is_found_only_after_the_same_earlier_pages),
        cmocka_unit_test(nothing_is_reused_across_scopes_or_angles_or_from_a_private_job),
        cmocka_unit_test(eviction_takes_loose_pages_and_then_the_oldest_sequence_from_their_ends),
        cmocka_unit_test(a_sequence_in_use_is_a_source_only_where_the_cache_can_copy),
        cmocka_unit_test(random_prompts_reuse_only_what_they_would_have_computed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
