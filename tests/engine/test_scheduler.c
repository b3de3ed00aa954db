/* Continuous batching, with jobs of a tiny model whose KV cache spills to the disk. */
#define UNIT_CONTEXT_PAGES 24
#include "../support/unit_jobs.h"

#include <sys/resource.h>

/* Memory holds one context, and the disk the others. */
enum { SEQUENCES = 8 };

static struct rlimit file_limit;

static int open_session(void **state) {
    open_session_with(SEQUENCES, UNIT_CONTEXT_PAGES, "/tmp", *state != NULL);
    return getrlimit(RLIMIT_FSIZE, &file_limit);
}

static int restore_and_close(void **state) {
    return setrlimit(RLIMIT_FSIZE, &file_limit) || close_session(state);
}

static const PageStore *pages(void) {
    return &session_runtime(session)->cache.store;
}

static uint32_t evaluated(const Request *request) {
    return request->job->sequence->length;
}

static void step(void) {
    assert_true(snug_session_step(session));
    assert_in_range(pages()->resident_bytes, 0, session_runtime(session)->cache.layout.most_bytes);
}

static snug_result finish(Request *request) {
    while (!snug_job_done(request->job)) {
        step();
    }
    return end(request);
}

static void a_large_limit_reserves_nothing_so_all_jobs_decode_together(void **state) {
    (void)state;
    Request jobs[SEQUENCES];
    for (uint32_t i = 0; i < SEQUENCES; i++) {
        jobs[i] = (Request){.seed = i, .count = 40, .max_tokens = i % 2 ? 32000 : UNLIMITED};
        assert_true(start(&jobs[i]));
    }
    assert_int_equal(pages()->resident_bytes, 0);
    for (uint32_t passes = 0; passes < SEQUENCES; passes++) {
        step();
    }
    uint32_t ahead[SEQUENCES];
    for (uint32_t passes = 0; passes < 4 * PAGE; passes++) {
        for (uint32_t i = 0; i < SEQUENCES; i++) {
            ahead[i] = passes == 0 ? jobs[i].job->result.new_tokens : ahead[i];
            assert_int_equal(jobs[i].job->result.new_tokens, ahead[i] + passes);
        }
        step();
    }
    assert_true(pages()->spilled_bytes > 0);
    for (uint32_t i = 0; i < SEQUENCES; i++) {
        (void)end(&jobs[i]);
    }
}

static void long_prompts_share_every_batch_and_fill_it(void **state) {
    (void)state;
    Request jobs[3];
    for (uint32_t i = 0; i < 3; i++) {
        jobs[i] = (Request){.seed = i, .count = 10 * PAGE, .max_tokens = 2};
        assert_true(start(&jobs[i]));
    }
    for (uint32_t passes = 1; passes <= 20; passes++) {
        step();
        assert_int_equal(evaluated(&jobs[0]) + evaluated(&jobs[1]) + evaluated(&jobs[2]),
                         passes * PAGE);
        for (uint32_t i = 0; i < 3; i++) {
            assert_true(evaluated(&jobs[i]) >= passes * (PAGE / 3));
        }
    }
    for (uint32_t i = 0; i < 3; i++) {
        assert_int_equal(finish(&jobs[i]).new_tokens, 2);
    }
}

static void a_short_prompt_behind_long_ones_starts_within_two_passes(void **state) {
    (void)state;
    Request older[3] = {0};
    for (uint32_t i = 0; i < 3; i++) {
        older[i] = (Request){.seed = i, .count = CONTEXT - 1, .max_tokens = 1};
        assert_true(start(&older[i]));
        step();
        for (uint32_t count = 1; count <= PAGE / 2; count += count / 2 + 1 + i) {
            Request brief = {.seed = 9, .count = count, .max_tokens = 1, .scope = 100 * i + count};
            const uint32_t before = evaluated(&older[0]);
            assert_true(start(&brief));
            step();
            step();
            assert_int_equal(end(&brief).new_tokens, 1);
            assert_true(evaluated(&older[0]) > before);
        }
    }
}

static void prompts_that_arrive_together_evaluate_their_shared_prefix_once(void **state) {
    (void)state;
    enum { SHARED = 9 * PAGE + 11 };
    Request jobs[5],
        stranger = {.shared = SHARED, .count = SHARED + 40, .max_tokens = 3, .scope = 1};
    for (uint32_t i = 0; i < COUNT_OF(jobs); i++) {
        jobs[i] = (Request){.seed = i, .shared = SHARED, .count = SHARED + 40, .max_tokens = 3};
        assert_true(start(&jobs[i]));
    }
    assert_true(start(&stranger));
    step();
    assert_true(evaluated(&stranger) > 0);
    for (uint32_t i = COUNT_OF(jobs); i-- > 1;) {
        /* Less than a page is not worth waiting for. */
        assert_in_range(finish(&jobs[i]).reused_tokens, SHARED - PAGE + 1, SHARED);
    }
    assert_int_equal(finish(&jobs[0]).reused_tokens, 0);
    assert_int_equal(finish(&stranger).reused_tokens, 0);
}

static void a_prompt_goes_on_by_itself_if_the_one_it_waits_for_is_cancelled(void **state) {
    (void)state;
    Request first = {.shared = 8 * PAGE, .count = 9 * PAGE, .max_tokens = 2}, second = first;
    second.seed = 1;
    assert_true(start(&first) && start(&second));
    step();
    step();
    assert_int_equal(end(&first).finish, SNUG_FINISH_CANCELLED);
    assert_int_equal(finish(&second).reused_tokens, 2 * PAGE);
}

static void more_conversations_than_sequences_evaluate_only_their_new_tokens(void **state) {
    (void)state;
    for (uint32_t turn = 1; turn <= 3; turn++) {
        for (uint32_t seed = 0; seed < 2 * SEQUENCES; seed++) {
            const uint32_t each = PAGE + 3 * seed;
            Request request = {.seed = seed, .count = turn * each, .max_tokens = 1};
            assert_true(start(&request));
            assert_int_equal(finish(&request).reused_tokens, (turn - 1) * each);
        }
    }
    assert_true(pages()->read_bytes > 0);
}

static void a_prompt_shares_its_passes_with_a_job_that_decodes(void **state) {
    (void)state;
    Request first = {.seed = 0, .count = 10, .max_tokens = 70};
    Request second = {.seed = 1, .count = 10 * PAGE, .max_tokens = 1};
    assert_true(start(&first));
    step();
    assert_true(start(&second));
    for (uint32_t tokens = 2; !snug_job_done(second.job); tokens++) {
        step();
        assert_int_equal(session_runtime(session)->submitted.span_count, 2);
        assert_int_equal(first.job->result.new_tokens, tokens);
    }
    (void)end(&second);
    (void)finish(&first);
}

static void at_the_floor_jobs_go_on_from_the_disk_and_evaluate_nothing_again(void **state) {
    (void)state;
    Request jobs[4];
    for (uint32_t i = 0; i < COUNT_OF(jobs); i++) {
        jobs[i] = (Request){.seed = i, .count = 10 * PAGE + i, .max_tokens = 70};
        assert_true(start(&jobs[i]));
    }
    while (jobs[3].job->result.new_tokens == 0) {
        step();
    }
    set_pressure(true);
    uint32_t before[COUNT_OF(jobs)] = {0};
    bool was_paused = false;
    for (uint32_t passes = 0; passes < 40; passes++) {
        step();
        assert_in_range(pages()->resident_bytes, 0,
                        session_runtime(session)->cache.layout.least_bytes);
        was_paused |= jobs[3].job->is_paused;
        assert_false(jobs[0].job->is_paused);
        for (uint32_t i = 0; i < COUNT_OF(jobs); i++) {
            assert_true(evaluated(&jobs[i]) >= before[i]);
            before[i] = evaluated(&jobs[i]);
        }
    }
    assert_true(was_paused);
    for (uint32_t i = 0; i < COUNT_OF(jobs); i++) {
        assert_int_equal(finish(&jobs[i]).new_tokens, 70);
    }
}

static void a_loan_that_the_machine_cannot_give_moves_no_page(void **state) {
    (void)state;
    Request request = {.count = 20 * PAGE, .max_tokens = 1};
    assert_true(start(&request));
    (void)finish(&request);
    const uint64_t resident = pages()->resident_bytes;
    set_pressure(true);
    assert_int_equal(snug_session_borrow(session, resident / 8, NULL), SNUG_NO_FIT);
    assert_int_equal(pages()->resident_bytes, resident);
    set_pressure(false);
    assert_int_equal(snug_session_borrow(session, resident / 8, NULL), SNUG_OK);
}

static void a_full_disk_ends_the_longest_job_and_no_other(void **state) {
    (void)state;
    Request longest = {.count = CONTEXT - 2 * PAGE, .max_tokens = UNLIMITED};
    Request other = {.seed = 1, .count = 14 * PAGE, .max_tokens = 5};
    const uint64_t extent = CACHE_SEGMENT_PAGES * pages()->files[PAGES_CONTEXT].page_bytes;
    assert_true(start(&longest));
    while (longest.job->result.new_tokens == 0) {
        step();
    }
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){extent, file_limit.rlim_max}), 0);
    assert_true(start(&other));
    assert_int_equal(finish(&other).new_tokens, 5);
    snug_error error;
    assert_int_equal(snug_job_end(longest.job, NULL, &error), SNUG_FAILED);
    assert_non_null(strstr(error.message, "the disk of /tmp is full"));
    longest.max_tokens = 2;
    assert_true(start(&longest));
    assert_int_equal(finish(&longest).new_tokens, 2);
}

static void random_jobs_answer_as_if_alone_while_memory_comes_and_goes(void **state) {
    (void)state;
    Request requests[SEQUENCES] = {0};
    uint64_t random = 0;
    uint32_t finished = 0;
    uint32_t paused = 0;
    for (uint32_t round = 0; round < 400; round++) {
        set_pressure(round / 50 % 2);
        Request *request = &requests[unit_random(&random, 0, SEQUENCES - 1)];
        if (request->job == NULL) {
            *request = (Request){
                .seed = unit_random(&random, 0, 5),
                .shared = unit_random(&random, 0, 3) * 200,
                .count = unit_random(&random, 1, 1 + unit_random(&random, 0, 4) * 5 * PAGE),
                .max_tokens = unit_random(&random, 0, 40)};
            assert_true(start(request) || session_paused_jobs(session) > 0);
        } else if (snug_job_done(request->job) || unit_random(&random, 0, 9) == 0) {
            finished += end(request).finish != SNUG_FINISH_CANCELLED;
        }
        for (uint32_t steps = unit_random(&random, 0, 4); steps > 0; steps--) {
            const bool worked = snug_session_step(session);
            paused += session_paused_jobs(session);
            for (const Request *each = requests; each < requests + SEQUENCES; each++) {
                assert_true(worked || each->job == NULL || snug_job_done(each->job));
            }
        }
    }
    assert_true(finished > 30 && paused > 0 && pages()->read_bytes > 0);
}

#define SESSION_TEST(name) cmocka_unit_test_setup_teardown(name, open_session, restore_and_close)

int main(void) {
    const struct CMUnitTest tests[] = {
        SESSION_TEST(a_large_limit_reserves_nothing_so_all_jobs_decode_together),
        SESSION_TEST(long_prompts_share_every_batch_and_fill_it),
        SESSION_TEST(a_short_prompt_behind_long_ones_starts_within_two_passes),
        SESSION_TEST(prompts_that_arrive_together_evaluate_their_shared_prefix_once),
        SESSION_TEST(a_prompt_goes_on_by_itself_if_the_one_it_waits_for_is_cancelled),
        SESSION_TEST(more_conversations_than_sequences_evaluate_only_their_new_tokens),
        SESSION_TEST(a_prompt_shares_its_passes_with_a_job_that_decodes),
        SESSION_TEST(at_the_floor_jobs_go_on_from_the_disk_and_evaluate_nothing_again),
        SESSION_TEST(a_loan_that_the_machine_cannot_give_moves_no_page),
        SESSION_TEST(a_full_disk_ends_the_longest_job_and_no_other),
        SESSION_TEST(random_jobs_answer_as_if_alone_while_memory_comes_and_goes),
        {"the same with drafts", random_jobs_answer_as_if_alone_while_memory_comes_and_goes,
         open_session, restore_and_close, &(bool){true}},
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}
