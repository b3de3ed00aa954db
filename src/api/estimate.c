/* Expected decoding speed, from short timings of this machine's kernels and disk. */
#include "base/sized_struct.h"
#include "engine/engine.h"
#include "engine/planning.h"
#include "os/pages.h"
#include "os/thread.h"
#include "plan/host/neurons.h"
#include "plan/host/rows.h"
#include "weights/rows.h"
#include "weights/timing.h"

#include <math.h>
#include <stdlib.h>

#define SAMPLE_BYTES (16 * MIB)
#define KERNEL_TIMINGS 11
#define KERNEL_SECONDS 0.04 /* the time limit for one type, with the cache flushes */
/* A pass takes about this much longer than its matrix products alone. */
#define PASS_FACTOR 1.1
/* The byte that fills the sample. Every weight type reads it as ordinary numbers, without the NaNs
 * or subnormals that would distort a timing. */
#define SAMPLE_FILL 0x31
#define ASSUMED_DISK_BYTES_PER_SECOND 2e9
#define ASSUMED_SMALL_READS_BYTES_PER_SECOND 4e8

typedef struct Estimator {
    const snug_plan *plan;
    Ledger *ledger;
    uint64_t room_bytes; /* the most that the timings may allocate */
    snug_engine *engine;
    uint8_t *sample;
    uint64_t sample_bytes;
    double multiply_rates[TYPE_COUNT], repack_rates[TYPE_COUNT]; /* seconds a byte; 0 until timed */
    snug_error *error;
} Estimator;

static int compare_seconds(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Seconds for each byte of rows like this matrix's, multiplied from main memory. */
static snug_status time_multiply(Estimator *estimator, const Weight *weight,
                                 double *seconds_per_byte) {
    const PlanRequest *request = &estimator->plan->plan->request;
    const RowFormat *format = &weight->format;
    const uint32_t rows = (uint32_t)(estimator->sample_bytes / format->bytes);
    const CpuScratchSize scratch = cpu_matmul_scratch(request->kernels, format, 1);
    const uint64_t shared_bytes = size_round_up(scratch.shared_bytes, 64);
    const uint64_t thread_bytes = size_round_up(scratch.thread_bytes, 64);
    const uint64_t scratch_bytes = shared_bytes + thread_bytes * request->threads;
    const uint64_t value_bytes = ((uint64_t)format->columns + rows) * sizeof(float);
    uint8_t *memory =
        ledger_alloc(estimator->ledger, LEDGER_PAGED_BYTES + scratch_bytes + value_bytes);
    if (memory == NULL) {
        return FAIL_MEMORY(estimator->ledger, "timing the kernels", estimator->error);
    }
    float *values = memset(memory + scratch_bytes, 0x3F, value_bytes);
    const CpuBackend cpu = {request->kernels, estimator->engine->pool, memory,
                            memory + shared_bytes, thread_bytes};
    const MatmulInput input = {.values = values, .tokens = 1, .path = MATMUL_FUSED};
    cpu_matmul_prepare(&cpu, format, &input);
    double seconds[KERNEL_TIMINGS];
    size_t count = 0;
    const double deadline = os_seconds() + KERNEL_SECONDS;
    do {
        cpu_flush_caches(estimator->sample, estimator->sample_bytes);
        const double started = os_seconds();
        cpu_matmul(&cpu, format, &input, estimator->sample, rows, values + format->columns, rows);
        seconds[count++] = os_seconds() - started;
    } while (count < KERNEL_TIMINGS && os_seconds() < deadline);
    ledger_free(memory);
    qsort(seconds, count, sizeof *seconds, compare_seconds);
    *seconds_per_byte = seconds[(count - 1) / 2] / (double)size_max(rows * format->bytes, 1);
    return SNUG_OK;
}

/* Seconds for each row of this matrix that has to be repacked; 0 if the sample is too small. */
static double time_repack(const Estimator *estimator, const Weight *weight) {
    const uint64_t half = estimator->sample_bytes / 2;
    const uint32_t rows = rows_per_group(weight, half / 2);
    if (row_group_measure(weight, 0, rows).stored > half || rows * weight->format.bytes > half) {
        return 0;
    }
    const StoredRows stored = {0, rows, {estimator->sample, estimator->sample, estimator->sample}};
    cpu_flush_caches(estimator->sample, half);
    const double started = os_seconds();
    rows_repack(estimator->engine->pool, weight, &stored, NULL, 0, rows, estimator->sample + half);
    const double seconds = os_seconds() - started;
    memset(estimator->sample + half, SAMPLE_FILL, half);
    return seconds / rows;
}

/* Adds `rows` rows like this matrix's to a pass, of which `streamed` come from the disk. One matrix
 * of each type is timed, and the others are taken to run at the same rate. */
static snug_status add_rows(Estimator *estimator, const Weight *weight, double rows,
                            double streamed, double *seconds, uint64_t *bytes) {
    double *multiply_rate = &estimator->multiply_rates[weight->format.type];
    double *repack_rate = &estimator->repack_rates[weight->format.type];
    const double row_bytes = (double)weight->format.bytes;
    const double repacked = weight->layout != NULL ? streamed : 0;
    if (*multiply_rate == 0) {
        TRY(time_multiply(estimator, weight, multiply_rate));
    }
    if (repacked > 0 && *repack_rate == 0) {
        *repack_rate = time_repack(estimator, weight) / row_bytes;
    }
    *bytes += (uint64_t)(rows * row_bytes);
    *seconds += (*multiply_rate * rows + *repack_rate * repacked) * row_bytes;
    return SNUG_OK;
}

static snug_status time_pass(Estimator *estimator, double *seconds, uint64_t *bytes) {
    const Plan *plan = estimator->plan->plan;
    const Graph *graph = plan->request.graph;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_matrix(op) != NO_ID) {
            const Weight *weight = &graph->matrices[op_matrix(op)];
            const uint32_t resident = plan->placements[op_matrix(op)].resident_rows;
            TRY(add_rows(estimator, weight, weight->rows, weight->rows - resident, seconds, bytes));
        }
        for (size_t i = 0; op_neurons(graph, op) != NULL && i < NEURON_MATRICES; i++) {
            const GraphNeurons *layer = op_neurons(graph, op);
            if (layer->matrices[i].rows > 0) {
                TRY(add_rows(estimator, &layer->matrices[i], neurons_expected_from(layer, 0), 0,
                             seconds, bytes));
            }
        }
        for (size_t i = 0; op_experts(op) != NULL && i < EXPERT_MATRICES; i++) {
            const Weight *weight = &graph->experts[op->experts.first].matrices[i];
            const double rows = (double)weight->rows * op_experts_used(graph, op);
            const double held = (double)plan->experts.slots[op - graph->ops] / op->experts.count;
            TRY(add_rows(estimator, weight, rows, rows * (1 - held), seconds, bytes));
        }
    }
    return SNUG_OK;
}

static snug_status time_kernels(Estimator *estimator, double *seconds, uint64_t *bytes) {
    estimator->sample_bytes = size_min(SAMPLE_BYTES, estimator->room_bytes / 2);
    estimator->sample = ledger_alloc(estimator->ledger, estimator->sample_bytes);
    if (estimator->sample == NULL) {
        return FAIL_MEMORY(estimator->ledger, "timing the kernels", estimator->error);
    }
    os_pages_prefer_huge(estimator->sample, estimator->sample_bytes);
    memset(estimator->sample, SAMPLE_FILL, estimator->sample_bytes);
    const snug_status status = time_pass(estimator, seconds, bytes);
    ledger_free(estimator->sample);
    return status;
}

static snug_status estimate_speed(Estimator *estimator, snug_speed *speed) {
    const snug_model *model = estimator->plan->model;
    const Plan *plan = estimator->plan->plan;
    Reader *reader = estimator->engine->reader;
    double compute_seconds = 0, disk_seconds = 0, neuron_seconds = 0;
    uint64_t bytes = 0;
    TRY(time_kernels(estimator, &compute_seconds, &bytes));
    speed->memory_bytes_per_second = (double)bytes / compute_seconds;
    if (plan->neurons.bytes_per_token > 0) {
        speed->disk_assumed = !model_is_local(model);
        speed->disk_bytes_per_second = ASSUMED_SMALL_READS_BYTES_PER_SECOND;
        if (!speed->disk_assumed) {
            TRY(disk_time_neurons(estimator->ledger, reader, model->checkpoint, plan,
                                  &speed->disk_bytes_per_second, estimator->error));
        }
        neuron_seconds = (double)plan->neurons.bytes_per_token / speed->disk_bytes_per_second;
    }
    const uint64_t bulk_bytes = plan->streamed_bytes_per_token - plan->neurons.bytes_per_token;
    if (bulk_bytes > 0) {
        speed->disk_assumed =
            !model_is_local(model) || disk_timing_bytes(plan) > estimator->room_bytes;
        speed->disk_bytes_per_second = speed->disk_assumed ? ASSUMED_DISK_BYTES_PER_SECOND : 0;
        if (!speed->disk_assumed) {
            TRY(disk_time_row_groups(estimator->ledger, reader, model->checkpoint, plan,
                                     &speed->disk_bytes_per_second, estimator->error));
        }
        disk_seconds = (double)bulk_bytes / speed->disk_bytes_per_second;
    }
    /* Compute and bulk reads overlap, but share the memory bus and the cores, which matters most
     * when they take about equally long. A layer waits for its neurons, so those reads add on. */
    speed->tokens_per_second =
        1 / (hypot(PASS_FACTOR * compute_seconds, disk_seconds) + neuron_seconds);
    return SNUG_OK;
}

snug_status snug_plan_estimate(const snug_plan *plan, snug_speed *speed, snug_error *error) {
    if (!plan->plan->fits) {
        return FAIL(error, SNUG_NO_FIT, "%s", plan->plan->refusal);
    }
    if (plan_uses_devices(plan->plan) || plan->ranks > 1) {
        return FAIL(error, SNUG_BAD_USAGE, "a %s's speed shows only by running: see snug bench",
                    plan_uses_devices(plan->plan) ? "device" : "cluster");
    }
    /* The timings borrow the room of the runtime, which does not exist yet. */
    Estimator estimator = {.plan = plan,
                           .ledger = plan->model->ledger,
                           .room_bytes = size_min(plan->plan->memory.runtime_bytes,
                                                  plan->inputs.machine.budget_bytes / 2),
                           .engine = plan->model->engine,
                           .error = error};
    if (plan->model->engine == NULL) {
        TRY(engine_create_private(estimator.room_bytes + 64 * KIB, plan->info.threads,
                                  &estimator.engine, error));
        estimator.ledger = &estimator.engine->ledger;
    }
    snug_speed found = SNUG_SPEED_INIT;
    const snug_status status = estimate_speed(&estimator, &found);
    if (plan->model->engine == NULL) {
        snug_engine_free(estimator.engine);
    }
    if (status == SNUG_OK) {
        sized_struct_copy(speed, &found);
    }
    return status;
}
