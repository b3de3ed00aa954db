/* What must hold of every plan, for seeded random requests and each kind of model. */
#include "../support/unit_model.h"
#include "engine/model.h"
#include "plan/host/footprint.h"
#include "plan/host/state.h"
#include "plan/lease.h"
#include "plan/replan.h"

enum { DENSE, EXPERTS, SPARSE, SMALL, MODELS, REQUESTS = 96, STEPS = 12 };

static const UnitShape shapes[MODELS] = {
    [DENSE] = {3, 1024, 4096, 8000, 16384, .is_hollow = true},
    [EXPERTS] = {2, 512, 512, 4000, 8192, .experts = 32, .is_hollow = true},
    [SPARSE] = {2, 1024, 8192, 2000, 2048, .predictor = 128, .is_hollow = true},
    [SMALL] = {2, 128, 256, 8000, 4096, .is_hollow = true}};
static snug_model *models[MODELS];
static PlanRequest cotenant;
static Ledger ledger;

static int set_up(void **state) {
    (void)state;
    ledger_init(&ledger, 64 * MIB);
    for (size_t i = 0; i < MODELS; i++) {
        models[i] = unit_model_open(&shapes[i]);
    }
    cotenant = (PlanRequest){.graph = models[SMALL]->graph, .sequences = 1, .output_rows = 1};
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    for (size_t i = 0; i < MODELS; i++) {
        snug_model_close(models[i]);
    }
    return 0;
}

static PlanRequest plain_request(uint32_t model) {
    return (PlanRequest){.graph = models[model]->graph,
                         .kernels = cpu_kernels_find(NULL),
                         .budget_bytes = SIZE_HUGE - 1,
                         .held_bytes = 8 * MIB,
                         .token_bytes = 32,
                         .threads = 2,
                         .sequences = 1,
                         .output_rows = 1,
                         .cache = {TYPE_F16, TYPE_F16}};
}

static PlanRequest random_request(uint32_t seed) {
    static const uint32_t contexts[] = {0, 0, 100, 3000}, batches[] = {0, 0, 1, 200};
    uint64_t random = seed;
    PlanRequest request = plain_request(seed % MODELS);
    request.context = contexts[unit_random(&random, 0, 3)];
    request.batch = batches[unit_random(&random, 0, 3)];
    request.threads = unit_random(&random, 1, 16);
    request.sequences = unit_random(&random, 0, 1) ? 1 : unit_random(&random, 2, 5);
    request.output_rows = unit_random(&random, 0, 3) ? request.sequences : PLAN_MAX_BATCH;
    request.shared_tokens = unit_random(&random, 0, 2) ? 0 : unit_random(&random, 1, 4000);
    request.prompt_tokens = unit_random(&random, 0, request.context != 0 ? 90 : 1500);
    request.cache.key = unit_random(&random, 0, 3) ? TYPE_F16 : TYPE_Q8_0;
    request.cotenant = unit_random(&random, 0, 3) ? NULL : &cotenant;
    request.shares_engine = unit_random(&random, 0, 1);
    request.spill_folder = unit_random(&random, 0, 1) ? "a disk" : NULL;
    request.snapshots = unit_random(&random, 0, 1);
    request.least_loan_bytes = unit_random(&random, 0, 1) * MIB;
    request.most_loan_bytes = request.least_loan_bytes * unit_random(&random, 1, 20);
    return request;
}

/* Returns a plan without its tables, so that there is nothing to free. */
static Plan summarise(Plan *plan) {
    const Plan summary = *plan;
    plan_free(plan);
    assert_int_equal(atomic_load(&ledger.used), 0);
    return summary;
}

static Plan plan_at(PlanRequest request, uint64_t budget_bytes) {
    Plan *plan;
    request.budget_bytes = budget_bytes;
    assert_int_equal(plan_make(&ledger, &request, &plan, NULL), SNUG_OK);
    return summarise(plan);
}

static Plan plan_leased(const Plan *shape, uint64_t lease_bytes) {
    Plan *plan;
    assert_int_equal(plan_for_lease(&ledger, shape, lease_bytes, 0, &plan, NULL), SNUG_OK);
    return summarise(plan);
}

static uint64_t step_between(uint64_t low, uint64_t high, uint32_t step) {
    return low + (high - low) * step / STEPS;
}

static void a_plan_that_fits_keeps_its_budget_and_its_request(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < REQUESTS; seed++) {
        const PlanRequest request = random_request(seed);
        const Plan ample = plan_at(request, SIZE_HUGE - 1);
        for (uint32_t step = 0; step < 2 * STEPS; step++) {
            const uint64_t budget = step_between(ample.minimum_bytes, ample.resident_bytes, step);
            const Plan plan = plan_at(request, budget);
            const MemoryUse *use = &plan.memory.use;
            assert_true(plan.fits);
            assert_in_range(plan.memory.peak_bytes, request.held_bytes, budget);
            assert_int_equal(plan.memory.peak_bytes, use->weights + use->stream_buffer +
                                                         use->cache + use->scratch + use->overhead);
            assert_true(plan.context > request.prompt_tokens);
            assert_true(request.context == 0 || plan.context == request.context);
            assert_true(plan.batch >= request.sequences && plan.output_rows <= plan.batch);
            assert_int_equal(plan.minimum_bytes, ample.minimum_bytes);
            assert_true(step < STEPS || plan.streamed_bytes_per_token == 0);
        }
    }
}

static void the_reported_limits_are_exact(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < REQUESTS; seed++) {
        PlanRequest request = random_request(seed);
        const Plan ample = plan_at(request, SIZE_HUGE - 1);
        assert_true(plan_at(request, ample.minimum_bytes).fits);
        assert_false(plan_at(request, ample.minimum_bytes - 1).fits);

        const uint64_t budget = (ample.minimum_bytes + ample.resident_bytes) / 2;
        const Plan between = plan_at(request, budget);
        request.prompt_tokens = 0;
        request.context = between.largest_context;
        assert_true(request.context > 0 && plan_at(request, budget).fits);
        request.context += CACHE_PAGE_TOKENS;
        assert_true(request.context > request.graph->trained_context ||
                    !plan_at(request, budget).fits);
    }
}

/* Applies the flags of one suggestion, such as "-c 512 --mem 90M (a note)". */
static void apply_suggestion(PlanRequest *request, char *text) {
    static const char engine[] = "an engine with a budget of ";
    const char *budget = strstr(text, engine);
    if (budget != NULL) {
        assert_true(request->shares_engine);
        request->budget_bytes = strtoul(budget + strlen(engine), NULL, 10) * MIB;
    }
    char *rest;
    for (char *flag = strtok_r(text, " ", &rest); flag != NULL && flag[0] == '-';
         flag = strtok_r(NULL, " ", &rest)) {
        /* A plan in an engine rejects a budget or threads of its own. */
        const bool sets_engine = strcmp(flag, "--mem") == 0 || strcmp(flag, "-t") == 0;
        assert_false(request->shares_engine && sets_engine);
        const char *value = strtok_r(NULL, " ", &rest);
        const uint32_t number = (uint32_t)strtoul(value, NULL, 10);
        const WeightType type = strcmp(value, "q8_0") == 0 ? TYPE_Q8_0 : TYPE_Q4_0;
        request->budget_bytes = strcmp(flag, "--mem") == 0 ? number * MIB : request->budget_bytes;
        request->context = strcmp(flag, "-c") == 0 ? number : request->context;
        request->batch = strcmp(flag, "-b") == 0 ? number : request->batch;
        request->threads = strcmp(flag, "-t") == 0 ? number : request->threads;
        request->cache.key = strcmp(flag, "-ctk") == 0 ? type : request->cache.key;
        request->cache.value = strcmp(flag, "-ctv") == 0 ? type : request->cache.value;
    }
}

static void assert_suggestions_work(Plan refused) {
    static const char opening[] = "This would work: ", separator[] = "; or ";
    assert_false(refused.fits);
    char *next = strstr(refused.refusal, opening);
    assert_non_null(next);
    for (next += strlen(opening); next != NULL;) {
        char *suggestion = next;
        next = strstr(next, separator);
        if (next != NULL) {
            *next = '\0';
            next += strlen(separator);
        }
        const bool promises_residency = strstr(suggestion, "all in memory") != NULL;
        PlanRequest changed = refused.request;
        apply_suggestion(&changed, suggestion);
        const Plan plan = plan_at(changed, changed.budget_bytes);
        assert_true(plan.fits);
        assert_true(!promises_residency || plan.streamed_bytes_per_token == 0);
    }
}

static void every_suggestion_of_a_refusal_works(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < REQUESTS; seed++) {
        PlanRequest request = random_request(seed);
        const uint64_t minimum = plan_at(request, SIZE_HUGE - 1).minimum_bytes;
        assert_suggestions_work(plan_at(request, minimum - 1));
        assert_suggestions_work(plan_at(request, minimum * 3 / 4));
        assert_suggestions_work(plan_at(request, 1));
        request.prompt_tokens = 20000;
        assert_suggestions_work(plan_at(request, minimum));
    }
}

static void assert_same_shape(const Plan *plan, const Plan *shape) {
    assert_int_equal(plan->context, shape->context);
    assert_int_equal(plan->batch, shape->batch);
    assert_int_equal(plan->output_rows, shape->output_rows);
    assert_int_equal(state_layout(&plan->request, plan->context, plan->batch).most_bytes,
                     state_layout(&shape->request, shape->context, shape->batch).most_bytes);
    for (Region region = REGION_ACTIVATIONS; region <= REGION_THREAD_SCRATCH; region++) {
        assert_int_equal(plan->memory.regions[region], shape->memory.regions[region]);
    }
}

static void a_lease_keeps_the_shape_and_a_larger_one_streams_no_more(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < REQUESTS; seed++) {
        PlanRequest request = random_request(seed);
        request.shares_engine = true;
        const Plan ample = plan_at(request, SIZE_HUGE - 1);
        const Plan shape =
            plan_at(request, step_between(ample.minimum_bytes, ample.resident_bytes, seed % 17));
        LeaseRange range;
        assert_int_equal(plan_lease_range(&ledger, &shape, &range, NULL), SNUG_OK);
        const uint64_t floor = range.least_weights, full = range.full_weights;
        uint64_t streamed = SIZE_HUGE, buffers = 0;
        assert_in_range(shape.memory.runtime_bytes - shape.memory.regions[REGION_CACHE], floor,
                        full);
        assert_false(plan_leased(&shape, floor - 1).fits);
        for (uint32_t step = 0; step <= STEPS; step++) {
            const uint64_t lease = step_between(floor, full, step);
            const Plan plan = plan_leased(&shape, lease);
            assert_true(plan.fits);
            assert_in_range(plan.memory.runtime_bytes, floor, lease);
            assert_same_shape(&plan, &shape);
            /* Read buffers grow in steps, and each step takes its memory from resident rows. */
            assert_in_range(size_sub(plan.streamed_bytes_per_token,
                                     size_sub(plan.memory.use.stream_buffer, buffers)),
                            0, streamed);
            buffers = plan.memory.use.stream_buffer;
            streamed = plan.streamed_bytes_per_token;
        }
        assert_int_equal(streamed, 0);
    }
}

static void a_cache_that_spills_offers_the_trained_context_at_every_budget(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < REQUESTS; seed++) {
        PlanRequest request = random_request(seed);
        request.context = 0;
        request.spill_folder = "a disk";
        const Plan ample = plan_at(request, SIZE_HUGE - 1);
        for (uint64_t extra = 0; extra < 2 * ample.memory.peak_bytes;
             extra = 2 * extra + 50 * KIB) {
            const Plan plan = plan_at(request, ample.minimum_bytes + extra);
            assert_true(plan.fits);
            assert_int_equal(plan.context, request.graph->trained_context);
            assert_int_equal(plan.largest_context, plan.context);
        }
        /* Only tables grow with the context, and they are far smaller than its pages. */
        request.context = 2048;
        request.cotenant = NULL;
        const uint64_t brief = plan_at(request, 1).minimum_bytes;
        request.context = 1 << 17;
        assert_in_range(plan_at(request, 1).minimum_bytes - brief, 0,
                        state_layout(&request, request.context, 1).page_bytes[PAGES_CONTEXT] *
                            (request.context / CACHE_PAGE_TOKENS) / 10);
    }
}

/* The engine divides what the plan's peak has for the runtime. */
static void the_engine_can_load_what_a_plan_shows_and_then_fill_the_context(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < REQUESTS; seed++) {
        PlanRequest request = random_request(seed);
        request.cotenant = NULL;
        const Plan ample = plan_at(request, SIZE_HUGE - 1);
        for (uint32_t step = 0; step <= STEPS; step += 2) {
            const uint64_t budget = step_between(ample.minimum_bytes, ample.resident_bytes, step);
            const Plan shape = plan_at(request, budget);
            LeaseRange range;
            assert_int_equal(plan_lease_range(&ledger, &shape, &range, NULL), SNUG_OK);
            const uint64_t bytes = budget - (shape.memory.peak_bytes - shape.memory.elastic_bytes);
            assert_true(bytes >=
                        range.least_weights + range.least_cache + request.least_loan_bytes);
            LeaseSplit split = lease_divide(&range, bytes, SIZE_HUGE, (CacheDemand){0}, 0);
            assert_int_equal(plan_leased(&shape, split.weights).streamed_bytes_per_token == 0,
                             shape.streamed_bytes_per_token == 0);
            for (uint64_t wanted = range.step_bytes; wanted < 4 * range.most_cache; wanted *= 4) {
                split = lease_divide(&range, bytes, SIZE_HUGE, (CacheDemand){0, wanted, wanted},
                                     split.weights);
                const Plan plan = plan_leased(&shape, split.weights);
                assert_true(plan.fits && plan.memory.runtime_bytes + split.cache <= bytes);
            }
            assert_true(split.cache >= range.least_cache);
        }
    }
}

static void a_plan_leaves_room_for_all_of_its_cotenant(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < REQUESTS; seed++) {
        PlanRequest request = random_request(seed);
        request.cotenant = &cotenant;
        const Plan ample = plan_at(request, SIZE_HUGE - 1);
        const Plan plan =
            plan_at(request, step_between(ample.minimum_bytes, ample.resident_bytes, seed % 17));
        const Plan other =
            plan_at(plan_cotenant_request(&request, plan.context, plan.batch), SIZE_HUGE - 1);
        assert_int_equal(other.streamed_bytes_per_token, 0);
        assert_int_equal(other.context, plan.context);
        const uint64_t both = plan.memory.runtime_bytes + other.memory.runtime_bytes +
                              plan.memory.spare_cache_bytes + plan.memory.loan_bytes +
                              request.held_bytes + request.token_bytes * plan.context +
                              footprint_stack_bytes(request.threads);
        /* The cotenant has one sequence, so its batch may come out smaller than was counted. */
        assert_in_range(both, other.batch == plan.batch ? plan.memory.peak_bytes : 0,
                        plan.memory.peak_bytes);
    }
}

static void an_invalid_request_or_a_full_ledger_is_an_error(void **state) {
    (void)state;
    const PlanRequest valid = plain_request(EXPERTS);
    PlanRequest invalid[] = {valid, valid, valid};
    invalid[0].context = PLAN_MAX_CONTEXT + 1;
    invalid[1].batch = PLAN_MAX_BATCH + 1;
    invalid[2].sequences = PLAN_MAX_SEQUENCES + 1;
    Plan *plan;
    for (size_t i = 0; i < COUNT_OF(invalid); i++) {
        assert_int_equal(plan_make(&ledger, &invalid[i], &plan, NULL), SNUG_BAD_USAGE);
    }
    Ledger small;
    for (ledger_init(&small, 0); plan_make(&small, &valid, &plan, NULL) == SNUG_NO_FIT;) {
        assert_int_equal(atomic_load(&small.used), 0);
        small.limit += 32;
    }
    assert_true(small.limit > 0 && plan->fits);
    plan_free(plan);
}

/* ---- Fitting a request to a machine ---- */

static snug_machine machine_with(uint64_t bytes) {
    return (snug_machine){
        .available_bytes = bytes + 8 * MIB, .budget_bytes = bytes, .bound_by = "a test"};
}

static Plan plan_on_machine(const PlanInputs *inputs) {
    Plan *plan;
    assert_int_equal(plan_for_machine(&ledger, inputs, &plan, NULL), SNUG_OK);
    return summarise(plan);
}

static void a_budget_near_what_the_machine_has_is_lowered_and_a_far_one_refused(void **state) {
    (void)state;
    PlanInputs inputs = {.request = plain_request(DENSE), .machine = machine_with(100 * MIB)};
    inputs.request.budget_bytes = 120 * MIB;
    assert_in_range(plan_on_machine(&inputs).memory.peak_bytes, 90 * MIB, 100 * MIB);
    inputs.request.budget_bytes = 200 * MIB;
    assert_false(budget_is_within_reach(200 * MIB, &inputs.machine));
    assert_in_range(plan_on_machine(&inputs).memory.peak_bytes, 190 * MIB, 200 * MIB);
    snug_error error;
    assert_int_equal(plan_refuse_budget(&ledger, &inputs, &error), SNUG_NO_FIT);
    assert_non_null(strstr(error.message, "bound by a test. This would work: --mem 100M"));
}

static void spare_memory_widens_a_shared_cache_except_in_an_engine(void **state) {
    (void)state;
    PlanInputs inputs = {.request = plain_request(DENSE), .machine = machine_with(GIB)};
    inputs.request.budget_bytes = GIB;
    inputs.request.context = 1024;
    inputs.request.sequences = 4;
    inputs.request.shared_tokens = 1;
    const Plan wide = plan_on_machine(&inputs);
    assert_int_equal(state_pool_tokens(&wide.request, wide.context), 4 * 1024);

    inputs.request.shares_engine = true;
    const Plan shared = plan_on_machine(&inputs);
    assert_int_equal(state_pool_tokens(&shared.request, shared.context), 1024);

    inputs.request.shares_engine = false;
    inputs.request.budget_bytes = wide.resident_bytes;
    const Plan resident = plan_on_machine(&inputs);
    /* The weights have the wider cache's room until tokens need it. */
    assert_int_equal(resident.streamed_bytes_per_token, 0);
    assert_int_equal(state_pool_tokens(&resident.request, resident.context), 4 * 1024);

    inputs.request.budget_bytes = wide.minimum_bytes;
    const Plan tight = plan_on_machine(&inputs);
    assert_true(tight.fits);
    assert_int_equal(state_pool_tokens(&tight.request, tight.context), 1024);
}

static snug_machine machine_beside_tmpfs(uint64_t mapped_bytes) {
    return machine_with(60 * MIB + mapped_bytes);
}

static void files_on_tmpfs_count_as_room_only_where_the_plan_maps_them(void **state) {
    (void)state;
    const uint64_t size = models[DENSE]->info.file_bytes;
    for (uint64_t on_disk = 0; on_disk < size; on_disk += size / 2 + 1) {
        PlanInputs inputs = {.request = plain_request(DENSE)};
        const TmpfsFiles files = {size - on_disk, on_disk, machine_beside_tmpfs, true};
        Plan *made;
        assert_int_equal(plan_for_tmpfs(&ledger, &inputs, &files, &made, NULL), SNUG_OK);
        const Plan plan = summarise(made);
        assert_true(plan.fits);
        assert_int_equal(plan.streamed_bytes_per_token == 0, on_disk == 0);
        assert_true(plan.memory.peak_bytes - size_sub(plan.memory.mapped_bytes, on_disk) <=
                    60 * MIB);
    }
}

static void after_a_shortage_a_device_gets_less_and_its_driver_more(void **state) {
    (void)state;
    DeviceChoice choice = {.count = 1, .layers = LAYERS_AUTOMATIC};
    choice.devices[0] = (ChosenDevice){.facts = {.name = "Card0",
                                                 .alignment = 128,
                                                 .row_padding = 512,
                                                 .max_tensor_bytes = GIB,
                                                 .matrix_types = UINT64_MAX,
                                                 .cache_types = UINT64_MAX,
                                                 .abilities = UINT64_MAX},
                                       .budget_bytes = GIB,
                                       .bound_by = "a test"};
    PlanInputs inputs = {plain_request(DENSE), &choice, machine_with(GIB)};
    inputs.request.budget_bytes = GIB;
    inputs.request.context = 512;
    Plan *first, *smaller, *costlier;
    assert_int_equal(plan_for_machine(&ledger, &inputs, &first, NULL), SNUG_OK);
    assert_int_equal(plan_after_shortage(&ledger, &inputs, first, 0, 150 * MIB, 0, &smaller, NULL),
                     SNUG_OK);
    assert_int_equal(
        plan_after_shortage(&ledger, &inputs, first, 0, 2 * GIB, 50 * MIB, &costlier, NULL),
        SNUG_OK);
    assert_true(smaller->fits && plan_uses_devices(smaller));
    assert_int_equal(smaller->device_plan->choice.devices[0].budget_bytes, 150 * MIB);
    assert_true(smaller->memory.use.weights > first->memory.use.weights);
    assert_int_equal(costlier->device_plan->choice.devices[0].budget_bytes, GIB);
    assert_int_equal(costlier->memory.peak_bytes, first->memory.peak_bytes + 50 * MIB);
    assert_int_equal(choice.devices[0].budget_bytes, GIB);
    plan_free(first);
    plan_free(smaller);
    plan_free(costlier);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_plan_that_fits_keeps_its_budget_and_its_request),
        cmocka_unit_test(the_reported_limits_are_exact),
        cmocka_unit_test(every_suggestion_of_a_refusal_works),
        cmocka_unit_test(a_lease_keeps_the_shape_and_a_larger_one_streams_no_more),
        cmocka_unit_test(a_cache_that_spills_offers_the_trained_context_at_every_budget),
        cmocka_unit_test(the_engine_can_load_what_a_plan_shows_and_then_fill_the_context),
        cmocka_unit_test(a_plan_leaves_room_for_all_of_its_cotenant),
        cmocka_unit_test(an_invalid_request_or_a_full_ledger_is_an_error),
        cmocka_unit_test(a_budget_near_what_the_machine_has_is_lowered_and_a_far_one_refused),
        cmocka_unit_test(spare_memory_widens_a_shared_cache_except_in_an_engine),
        cmocka_unit_test(files_on_tmpfs_count_as_room_only_where_the_plan_maps_them),
        cmocka_unit_test(after_a_shortage_a_device_gets_less_and_its_driver_more),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
