/* Resizes a weight store between the passes of one sequence, and prints a line of JSON for each
 * step. The logits are compared with those of a sequence that ran with everything resident.
 *
 * Usage: resize MODEL STEP...
 * A step is a letter and a budget, which runs from 0 (the smallest) to 1 (nothing streamed):
 *   r0.5  resizes
 *   u0.5  unloads the store first
 *   c0.5  first tries a resize that the progress callback cancels
 *   s0.5  first tries a resize with half of the memory that the plan needs
 *   m0.5  first resumes a pass in its middle, under the previous step's plan
 *   d0.5  sheds first
 *   l0.5  first tries a resize during which the store is shed
 *   t0.5  first resizes and runs passes while another thread sheds again and again */
#include "engine/session.h"
#include "os/pages.h"
#include "weights/store.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BATCH 16
#define CONTEXT 512
#define MAX_STEPS 64
#define RACING_SHEDS 14

typedef struct Probe {
    Runtime *runtime;
    Ledger plan_ledger, store_ledger;
    Plan *plan; /* the store's current plan, or NULL before the first step */
    uint64_t loaded_bytes;
    bool cancels, sheds;
    atomic_bool racing;
    uint32_t positions[2];
    float *expected; /* a row of logits for each step */
} Probe;

static bool note_progress(void *user, const char *step, uint64_t done, uint64_t total) {
    (void)step;
    (void)total;
    Probe *probe = user;
    probe->loaded_bytes = done;
    if (probe->sheds) {
        weight_store_shed(&probe->runtime->weights);
    }
    return !probe->cancels;
}

/* Every fourth pass is a prefill, and the others decode one token. */
static snug_status run_pass(Probe *probe, uint32_t sequence, uint32_t step, const float **logits,
                            snug_error *error) {
    const Span span = {.sequence = sequence,
                       .position = probe->positions[sequence],
                       .count = step % 4 == 0 ? BATCH : 1,
                       .outputs = 1};
    int32_t tokens[BATCH];
    for (uint32_t i = 0; i < span.count; i++) {
        tokens[i] = (int32_t)(3 + (span.position + i) * 31 % 250);
    }
    probe->positions[sequence] += span.count;
    const TokenBatch batch = {.tokens = tokens, .spans = &span, .span_count = 1};
    return runtime_forward(probe->runtime, &batch, logits, error);
}

static bool logits_are_expected(const Probe *probe, uint32_t step, const float *logits) {
    const size_t vocabulary = probe->runtime->plan->request.graph->vocabulary;
    const float *expected = probe->expected + step * vocabulary;
    return memcmp((const void *)logits, (const void *)expected, vocabulary * sizeof *logits) == 0;
}

static snug_status make_plan(Probe *probe, double share, Plan **plan, snug_error *error) {
    PlanRequest request = probe->runtime->plan->request;
    request.shares_engine = true;
    request.earlier_peak = 0;
    request.budget_bytes = SIZE_HUGE / 2;
    TRY(plan_make(&probe->plan_ledger, &request, plan, error));
    const uint64_t least = (*plan)->minimum_bytes;
    request.budget_bytes = least + (uint64_t)(share * (double)((*plan)->memory.peak_bytes - least));
    plan_free(*plan);
    return plan_make(&probe->plan_ledger, &request, plan, error);
}

/* The part of a plan that the store may charge to its ledger. */
static uint64_t store_bytes(const Plan *plan) {
    return plan == NULL
               ? 0
               : plan->memory.runtime_bytes - plan->memory.use.cache - plan->memory.use.scratch;
}

static uint64_t mapped_by_store(const WeightStore *store) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < store->buffer_count; i++) {
        bytes += store->mappings[i].bytes;
    }
    return bytes;
}

/* Whether the first layer's slots are full, and hold used experts that outscore all the others. */
static bool holds_hottest(const WeightStore *store) {
    if (store->layer_count == 0) {
        return false;
    }
    const FrequencyPolicy *policy = &store->layers[0].policy;
    float best_kept = 0, worst_kept = INFINITY, best_absent = 0;
    for (uint32_t id = 0; id < policy->count; id++) {
        if (policy->slot_of[id] == NO_SLOT) {
            best_absent = fmaxf(best_absent, policy->scores[id]);
        } else {
            best_kept = fmaxf(best_kept, policy->scores[id]);
            worst_kept = fminf(worst_kept, policy->scores[id]);
        }
    }
    return policy->filled == policy->capacity && best_kept > 1 && worst_kept >= best_absent;
}

static void *shed_repeatedly(void *argument) {
    Probe *probe = argument;
    for (uint32_t round = 0; round < RACING_SHEDS; round++) {
        os_sleep(0.001 * (1 << round % 7));
        weight_store_shed(&probe->runtime->weights);
    }
    atomic_store(&probe->racing, false);
    return NULL;
}

/* Stands in for the engine, which would also choose a smaller plan. */
static snug_status reload_weights(void *user, snug_error *error) {
    Runtime *runtime = user;
    snug_status status;
    do {
        status = runtime_resize(runtime, runtime->plan, NULL, error);
    } while (status == SNUG_NO_FIT && weight_store_was_shed(&runtime->weights));
    return status;
}

/* Repeats the first pass, on the sequence that gave the expected logits and is now spare. */
static snug_status race_with_shedding(Probe *probe, const Plan *plan, snug_error *error) {
    Runtime *runtime = probe->runtime;
    TRY(runtime_resize(runtime, plan, NULL, error));
    OsThread thread;
    atomic_store(&probe->racing, true);
    if (os_thread_start(&thread, MIB, shed_repeatedly, probe) != 0) {
        return FAIL(error, SNUG_FAILED, "cannot start a thread");
    }
    snug_status status;
    do {
        const float *logits;
        probe->positions[0] = 0;
        status = run_pass(probe, 0, 0, &logits, error);
        if (status == SNUG_OK && !logits_are_expected(probe, 0, logits)) {
            status = FAIL(error, SNUG_FAILED, "shedding changed the logits");
        }
    } while (status == SNUG_OK && atomic_load(&probe->racing));
    os_thread_join(thread);
    return status;
}

/* Scans the matrices of the ops from `first_op` on, and sums a sample of each row with its number.
 */
static snug_status scan_matrices(WeightStore *store, uint32_t first_op, uint32_t summed_from,
                                 uint64_t *sum, snug_error *error) {
    const Graph *graph = store->graph;
    weight_store_begin_pass(store, first_op, graph->op_count);
    for (uint32_t i = first_op; i < graph->op_count; i++) {
        const MatrixId id = op_matrix(&graph->ops[i]);
        for (MatrixScan scan = {.matrix = id};
             id != NO_ID && scan.done < graph->matrices[id].rows;) {
            TRY(weight_store_acquire_rows(store, &scan, error));
            for (uint64_t row = 0; i >= summed_from && row < scan.count; row++) {
                *sum += (scan.first + row + i) * scan.rows[row * graph->matrices[id].format.bytes];
            }
            weight_store_release_rows(store, &scan);
        }
    }
    return SNUG_OK;
}

/* A pass that resumes half way after a resize must get the rows that a whole pass gets there. */
static snug_status check_resuming(WeightStore *store, snug_error *error) {
    const uint32_t middle = store->graph->op_count / 2;
    uint64_t whole = 0, resumed = 0;
    TRY(scan_matrices(store, 0, middle, &whole, error));
    TRY(weight_store_resize(store, store->plan, NULL, error));
    TRY(scan_matrices(store, middle, middle, &resumed, error));
    return whole == resumed && whole > 0
               ? SNUG_OK
               : FAIL(error, SNUG_FAILED, "a resumed pass got other rows");
}

static snug_status run_step(Probe *probe, uint32_t step, const char *text, snug_error *error) {
    WeightStore *store = &probe->runtime->weights;
    Ledger *ledger = &probe->store_ledger;
    const snug_progress progress = {.report = note_progress, .user = probe};
    Plan *plan;
    TRY(make_plan(probe, strtod(text + 1, NULL), &plan, error));
    bool failed = false;
    const uint64_t process_at_start = os_resident_bytes();
    if (text[0] == 'd') {
        weight_store_shed(store);
    } else if (text[0] == 't') {
        ledger->limit = SIZE_HUGE;
        TRY(race_with_shedding(probe, plan, error));
    } else if (text[0] == 'm') {
        TRY(check_resuming(store, error));
    } else if (text[0] == 'u') {
        weight_store_unload(store);
    } else if (text[0] != 'r') {
        probe->cancels = text[0] == 'c';
        probe->sheds = text[0] == 'l';
        ledger->limit = text[0] == 's' ? store_bytes(plan) / 2 : SIZE_HUGE;
        failed = weight_store_resize(store, plan, &progress, NULL) != SNUG_OK;
        probe->cancels = probe->sheds = false;
    }
    const bool was_shed = weight_store_was_shed(store);
    const uint64_t used_before = atomic_load(&ledger->used);
    const uint64_t process_before = os_resident_bytes();
    /* The ledger refuses any moment at which the store holds more than the larger plan allows. */
    ledger->limit = size_max(store_bytes(probe->plan), store_bytes(plan));
    plan_free(probe->plan);
    probe->runtime->plan = probe->plan = plan;
    probe->loaded_bytes = 0;
    const uint64_t earlier_allocations = atomic_load(&ledger->allocations);
    TRY(weight_store_resize(store, plan, &progress, error));
    const uint64_t process_after = os_resident_bytes();
    const bool is_hot = holds_hottest(store);

    const uint64_t allocations = atomic_load(&ledger->allocations);
    const WeightUse use = store->use;
    const float *logits;
    TRY(run_pass(probe, 1, step, &logits, error));
    (void)printf("{\"same\": %d, \"failed\": %d, \"used_before\": %" PRIu64 ", \"used\": %" PRIu64
                 ", \"planned\": %" PRIu64 ", \"loaded\": %" PRIu64 ", \"streamed\": %" PRIu64
                 ", \"process_growth\": %" PRId64 ", \"pass_allocations\": %" PRIu64
                 ", \"expert_hits\": %" PRIu64
                 ", \"was_shed\": %d, \"is_shed\": %d, \"given_back\": %" PRId64
                 ", \"mapped\": %" PRIu64 ", \"planned_mapped\": %" PRIu64
                 ", \"holds_hottest\": %d, \"resize_allocations\": %" PRIu64 "}\n",
                 logits_are_expected(probe, step, logits), failed, used_before,
                 atomic_load(&ledger->used), store_bytes(plan), probe->loaded_bytes,
                 plan->streamed_bytes_per_token, (int64_t)(process_after - process_before),
                 atomic_load(&ledger->allocations) - allocations,
                 store->use.expert_hits - use.expert_hits, was_shed, weight_store_was_shed(store),
                 (int64_t)(process_at_start - process_before), mapped_by_store(store),
                 plan->memory.mapped_bytes, is_hot, allocations - earlier_allocations);
    return SNUG_OK;
}

static snug_status run_steps(Probe *probe, char **steps, uint32_t count, snug_error *error) {
    const size_t vocabulary = probe->runtime->plan->request.graph->vocabulary;
    probe->expected = ledger_alloc(&probe->plan_ledger, count * vocabulary * sizeof(float));
    for (uint32_t step = 0; step < count; step++) {
        const float *logits;
        TRY(run_pass(probe, 0, step, &logits, error));
        memcpy(probe->expected + step * vocabulary, logits, vocabulary * sizeof *logits);
    }
    /* From here on the engine must not resize the store. */
    probe->runtime->cache.store.ask_engine = NULL;
    page_store_set_room(&probe->runtime->cache.store, GIB);
    probe->runtime->reload_weights = reload_weights;
    probe->runtime->user = probe->runtime;
    /* The store starts again on a ledger of its own, which then shows only the store's memory. */
    WeightStore *store = &probe->runtime->weights;
    weight_store_unload(store);
    weight_store_init(store, &probe->store_ledger, store->source.reader, store->pool,
                      store->checkpoint);
    for (uint32_t step = 0; step < count; step++) {
        TRY(run_step(probe, step, steps[step], error));
    }
    return SNUG_OK;
}

int main(int argc, char **argv) {
    if (argc < 3 || argc - 2 > MAX_STEPS) {
        return SNUG_BAD_USAGE;
    }
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    options.devices = "none";
    options.context = CONTEXT;
    options.batch = BATCH;
    options.threads = 2;
    options.sequences = 2;
    options.drafter = "none";
    snug_model *model = NULL;
    snug_plan *plan = NULL;
    snug_session *session = NULL;
    snug_error error;
    Probe probe = {0};
    ledger_init(&probe.plan_ledger, SIZE_HUGE);
    ledger_init(&probe.store_ledger, SIZE_HUGE);
    bool ok = snug_model_open(argv[1], NULL, &model, &error) == SNUG_OK &&
              snug_plan_create(model, &options, &plan, &error) == SNUG_OK &&
              snug_session_create(plan, NULL, &session, &error) == SNUG_OK;
    if (ok) {
        probe.runtime = session_runtime(session);
        ok = run_steps(&probe, argv + 2, (uint32_t)argc - 2, &error) == SNUG_OK;
    }
    if (!ok) {
        (void)fprintf(stderr, "%s\n", error.message);
    }
    snug_session_free(session);
    plan_free(probe.plan);
    ledger_free(probe.expected);
    snug_plan_free(plan);
    snug_model_close(model);
    return ok && atomic_load(&probe.store_ledger.used) == 0 ? 0 : 1;
}
