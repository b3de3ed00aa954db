/* Admission and preemption, with jobs of a tiny model in a KV cache of a few pages. */
#define UNIT_CONTEXT_PAGES 12
#include "../support/unit_jobs.h"

enum { PAGES = 16, SEQUENCES = 4 };

static int open_session(void **state) {
    open_session_with(SEQUENCES, PAGES, "none", *state != NULL);
    return 0;
}

/* Takes a step, and checks that the reservations cover all pages that jobs hold. */
static bool step(void) {
    const bool worked = snug_session_step(session);
    const KvCache *cache = &session_runtime(session)->cache;
    bool is_held[PAGES] = {0};
    uint32_t held = 0;
    EACH_JOB(session, job) {
        const uint32_t pages = job->sequence != NULL ? cache_pages_for(job->sequence->length) : 0;
        for (uint32_t i = 0; i < pages; i++) {
            const uint32_t page = kv_cache_page_table(cache, job->sequence->index)[i];
            held += !is_held[page];
            is_held[page] = true;
        }
    }
    assert_in_range(admission_reserved_pages(session), held, PAGES);
    snug_session_use use = SNUG_SESSION_USE_INIT;
    snug_session_read_use(session, &use);
    assert_true(use.reserved_tokens + use.cached_tokens <= PAGES * PAGE);
    return worked;
}

static snug_result finish(Request *request) {
    while (!snug_job_done(request->job)) {
        assert_true(step() || snug_job_done(request->job));
    }
    return end(request);
}

static void a_job_reserves_its_prompt_and_at_most_a_short_answer(void **state) {
    (void)state;
    const struct {
        uint32_t count;
        int64_t max_tokens;
        uint32_t pages;
    } cases[] = {{PAGE, 0, 1},      {PAGE, 1, 1},         {PAGE, 2, 2},        {1, INT64_MAX, 5},
                 {1, UNLIMITED, 5}, {PAGE, UNLIMITED, 5}, {600, UNLIMITED, 12}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Request request = {.count = cases[i].count, .max_tokens = cases[i].max_tokens};
        assert_true(start(&request));
        assert_int_equal(admission_reserved_pages(session), cases[i].pages);
        assert_int_equal(end(&request).finish, SNUG_FINISH_CANCELLED);
        assert_int_equal(admission_reserved_pages(session), 0);
    }
}

static void a_job_needs_a_sequence_and_all_of_its_pages(void **state) {
    (void)state;
    Request large = {.count = 12 * PAGE}, too_large = {.seed = 1, .count = 4 * PAGE + 1};
    Request small[SEQUENCES] = {{.count = 2 * PAGE}, {.count = 1}, {.count = 1}, {.count = 1}};
    assert_true(start(&large));
    assert_false(start(&too_large));
    assert_true(start(&small[0]) && start(&small[1]) && start(&small[2]));
    assert_int_equal(admission_reserved_pages(session), PAGES);
    (void)finish(&large);
    assert_true(start(&too_large));
    assert_false(start(&small[3]));
    (void)finish(&too_large);
}

static void shared_pages_are_reserved_once_and_only_within_a_scope(void **state) {
    (void)state;
    Request first = {.shared = 10 * PAGE + 5, .count = 11 * PAGE, .max_tokens = 30};
    Request second = first, stranger = first;
    second.seed = 1;
    stranger.scope = 1;
    assert_true(start(&first));
    assert_false(start(&second)); /* nothing is evaluated yet that it could share */
    while (first.job->result.new_tokens == 0) {
        assert_true(step());
    }
    assert_false(start(&stranger));
    assert_true(start(&second));
    assert_int_equal(admission_reserved_pages(session), 12 + 2);
    (void)finish(&first);
    assert_int_equal(admission_reserved_pages(session), 12);
    assert_int_equal(finish(&second).reused_tokens, first.shared);
}

static void a_queued_prompt_reuses_what_an_older_one_has_evaluated_since(void **state) {
    (void)state;
    Request first = {.shared = 4 * PAGE, .count = 5 * PAGE, .max_tokens = 2}, second = first;
    second.seed = 1;
    assert_true(start(&first) && start(&second));
    assert_int_equal(finish(&second).reused_tokens, 4 * PAGE);
    assert_true(snug_job_done(first.job));
    assert_int_equal(end(&first).reused_tokens, 0);
}

static void a_reservation_evicts_cached_prefixes_only_as_its_job_grows(void **state) {
    (void)state;
    Request cached = {.count = 8 * PAGE},
            growing = {.seed = 1, .count = 9 * PAGE, .max_tokens = 999};
    assert_true(start(&cached));
    (void)finish(&cached);
    assert_true(start(&growing));
    while (growing.job->result.new_tokens < 2) {
        assert_true(step());
    }
    (void)end(&growing);
    assert_true(start(&cached));
    assert_int_equal(finish(&cached).reused_tokens, (PAGES - 10) * PAGE);
}

static void the_youngest_is_preempted_and_waiting_jobs_come_before_new_ones(void **state) {
    (void)state;
    Request jobs[3], late = {.count = 1, .max_tokens = 1};
    for (uint32_t i = 0; i < 3; i++) {
        jobs[i] = (Request){.seed = i, .count = 40, .max_tokens = UNLIMITED};
        assert_true(start(&jobs[i]));
    }
    while (!jobs[2].job->recomputing) {
        assert_true(step());
        assert_false(jobs[0].job->recomputing || jobs[1].job->recomputing);
    }
    assert_true(admission_reserved_pages(session) < PAGES);
    assert_false(start(&late));
    for (uint32_t i = 0; i < 3; i++) {
        assert_int_equal(finish(&jobs[i]).new_tokens, CONTEXT - 40);
    }
}

static void a_job_ends_early_if_a_done_job_is_never_ended(void **state) {
    (void)state;
    Request forgotten = {.count = 10 * PAGE},
            open = {.seed = 1, .count = 1, .max_tokens = UNLIMITED};
    assert_true(start(&forgotten) && start(&open));
    const snug_result result = finish(&open);
    assert_int_equal(result.finish, SNUG_FINISH_CONTEXT_FULL);
    assert_int_equal(result.new_tokens, (PAGES - 10) * PAGE);
}

static void random_jobs_stay_within_the_pool_and_answer_as_if_alone(void **state) {
    (void)state;
    Request requests[SEQUENCES] = {0};
    uint64_t random = 0;
    for (uint32_t round = 0; round < 1500; round++) {
        Request *request = &requests[unit_random(&random, 0, SEQUENCES - 1)];
        if (request->job == NULL) {
            const int64_t limit = unit_random(&random, 0, 30);
            *request = (Request){.seed = unit_random(&random, 0, 2),
                                 .shared = unit_random(&random, 0, 3) * 100,
                                 .count = unit_random(&random, 1, 6 * PAGE),
                                 .max_tokens = unit_random(&random, 0, 3) ? limit : UNLIMITED};
            (void)start(request);
        } else if (unit_random(&random, 0, 30) == 0) {
            (void)end(request);
        }
        for (uint32_t steps = unit_random(&random, 0, 8); steps > 0; steps--) {
            const bool worked = step();
            for (Request *each = requests; each < requests + SEQUENCES; each++) {
                assert_true(worked || each->job == NULL);
                /* A job with a short limit has all its pages from the start. */
                assert_false(each->job != NULL && each->max_tokens != UNLIMITED &&
                             job_waits_for_pages(each->job));
                if (each->job != NULL && snug_job_done(each->job)) {
                    (void)end(each);
                }
            }
        }
    }
}

static void a_job_that_is_paused_reserves_the_pages_that_it_shared(void **state) {
    (void)state;
    Request first = {.shared = 10 * PAGE + 5, .count = 11 * PAGE, .max_tokens = 30};
    Request second = first;
    second.seed = 1;
    assert_true(start(&first));
    while (first.job->result.new_tokens == 0) {
        assert_true(step());
    }
    assert_true(start(&second));
    set_pressure(true);
    assert_true(step());
    assert_true(second.job->is_paused);
    set_pressure(false);
    assert_int_equal(finish(&first).new_tokens, 30);
    assert_int_equal(finish(&second).new_tokens, 30);
}

static bool end_own_job(void *user, const snug_token *token) {
    (void)token;
    snug_job **job = user;
    if (*job != NULL) {
        assert_int_equal(snug_job_end(*job, NULL, NULL), SNUG_OK);
        *job = NULL;
    }
    return true;
}

static void a_callback_may_end_its_own_job(void **state) {
    (void)state;
    snug_job *job;
    snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
    options.on_token = end_own_job;
    options.user = (void *)&job;
    assert_int_equal(snug_job_start(session, (int32_t[]){1, 2}, 2, &options, &job, NULL), SNUG_OK);
    assert_true(snug_session_step(session));
    assert_null(job);
    assert_int_equal(admission_reserved_pages(session), 0);
    assert_false(snug_session_step(session));
}

static bool end_job_on_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)stage, (void)done, (void)total;
    return end_own_job(user, NULL);
}

static bool fail_on_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)user, (void)stage, (void)done, (void)total;
    fail_msg("a job that was ended has reported progress");
    return false;
}

static void a_job_that_another_has_ended_gets_no_more_callbacks(void **state) {
    (void)state;
    snug_job *ended, *ender;
    snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
    options.progress = (snug_progress){fail_on_progress, NULL};
    assert_int_equal(snug_job_start(session, (int32_t[]){1}, 1, &options, &ended, NULL), SNUG_OK);
    /* A short prompt enters the batch before the oldest one. */
    options.progress = (snug_progress){end_job_on_progress, (void *)&ended};
    assert_int_equal(snug_job_start(session, (int32_t[]){2}, 1, &options, &ender, NULL), SNUG_OK);
    assert_true(step());
    assert_null(ended);
    assert_int_equal(snug_job_end(ender, NULL, NULL), SNUG_OK);
}

#define SESSION_TEST(name) cmocka_unit_test_setup_teardown(name, open_session, close_session)

int main(void) {
    const struct CMUnitTest tests[] = {
        SESSION_TEST(a_job_reserves_its_prompt_and_at_most_a_short_answer),
        SESSION_TEST(a_job_needs_a_sequence_and_all_of_its_pages),
        SESSION_TEST(shared_pages_are_reserved_once_and_only_within_a_scope),
        SESSION_TEST(a_queued_prompt_reuses_what_an_older_one_has_evaluated_since),
        SESSION_TEST(a_reservation_evicts_cached_prefixes_only_as_its_job_grows),
        SESSION_TEST(the_youngest_is_preempted_and_waiting_jobs_come_before_new_ones),
        SESSION_TEST(a_job_ends_early_if_a_done_job_is_never_ended),
        SESSION_TEST(a_job_that_is_paused_reserves_the_pages_that_it_shared),
        SESSION_TEST(a_callback_may_end_its_own_job),
        SESSION_TEST(a_job_that_another_has_ended_gets_no_more_callbacks),
        SESSION_TEST(random_jobs_stay_within_the_pool_and_answer_as_if_alone),
        {"the same with drafts", random_jobs_stay_within_the_pool_and_answer_as_if_alone,
         open_session, close_session, &(bool){true}},
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}
