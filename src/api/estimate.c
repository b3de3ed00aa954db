/* Expected decoding speed, from short timings of this machine's kernels and disk. */
#include "base/sized_struct.h"
#include "engine/engine.h"
#include "engine/planning.h"
#include "os/pages.h"
#include "os/thread.h"
#include "plan/host/neurons.h"
#include "plan/host/rows.h"
#include "weights/reader.h"
#include "weights/rows.h"

#include <math.h>
#include <stdlib.h>

#define SAMPLE_BYTES (16 * MIB)
#define KERNEL_TIMINGS 11
#define KERNEL_SECONDS 0.04 /* limits the timing of one weight type, flushes included */
/* A pass takes about this many times as long as its matrix products alone. */
#define PASS_FACTOR 1.1
/* The byte that fills the sample. Every weight type reads it as ordinary numbers, without the NaNs
 * or subnormals that would distort a timing. */
#define SAMPLE_FILL 0x31
/* The disk is timed this many times and the fastest counts, since a stall ruins a short timing. */
#define DISK_SAMPLES 3
#define FIRST_DISK_SAMPLE_BYTES (4 * MIB)
#define MOST_DISK_SAMPLE_BYTES (128 * MIB)
#define DISK_SAMPLE_SECONDS 0.04
#define TIMED_NEURON_LAYERS 4
#define ASSUMED_DISK_BYTES_PER_SECOND 2e9
#define ASSUMED_SMALL_READS_BYTES_PER_SECOND 4e8

typedef struct Estimator {
    const snug_model *model;
    const Plan *plan;
    Ledger *ledger;
    uint64_t room_bytes; /* the most that the timings may allocate */
    snug_engine *engine;
    uint8_t *sample;
    uint64_t sample_bytes;
    double multiply_rates[TYPE_COUNT], repack_rates[TYPE_COUNT]; /* seconds a byte; 0 until timed */
    double compute_seconds; /* the time that one pass spends in matrix products */
    uint64_t compute_bytes; /* the weights that those products read */
    snug_error *error;
} Estimator;

/* ---- Kernels ---- */

static int compare_seconds(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Times a one-token matmul on rows in `weight`'s format that are not in the CPU's caches. */
static snug_status time_multiply(Estimator *estimator, const Weight *weight,
                                 double *seconds_per_byte) {
    const PlanRequest *request = &estimator->plan->request;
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

/* Returns the seconds that repacking a row of `weight` takes, or 0 if `sample` is too small. */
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

/* Adds the time for `rows` rows in `weight`'s format, of which `streamed` come from the disk. Only
 * the first matrix of each type is timed, and the others are assumed to run at its rate. */
static snug_status add_rows(Estimator *estimator, const Weight *weight, double rows,
                            double streamed) {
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
    estimator->compute_bytes += (uint64_t)(rows * row_bytes);
    estimator->compute_seconds += (*multiply_rate * rows + *repack_rate * repacked) * row_bytes;
    return SNUG_OK;
}

static snug_status time_pass(Estimator *estimator) {
    const Plan *plan = estimator->plan;
    const Graph *graph = plan->request.graph;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_matrix(op) != NO_ID) {
            const Weight *weight = &graph->matrices[op_matrix(op)];
            const uint32_t resident = plan->placements[op_matrix(op)].resident_rows;
            TRY(add_rows(estimator, weight, weight->rows, weight->rows - resident));
        }
        for (size_t i = 0; op_neurons(graph, op) != NULL && i < NEURON_MATRICES; i++) {
            const GraphNeurons *layer = op_neurons(graph, op);
            if (layer->matrices[i].rows > 0) {
                TRY(add_rows(estimator, &layer->matrices[i], neurons_expected_from(layer, 0), 0));
            }
        }
        for (size_t i = 0; op_experts(op) != NULL && i < EXPERT_MATRICES; i++) {
            const Weight *weight = &graph->experts[op->experts.first].matrices[i];
            const double rows = (double)weight->rows * op_experts_used(graph, op);
            const double held = (double)plan->experts.slots[op - graph->ops] / op->experts.count;
            TRY(add_rows(estimator, weight, rows, rows * (1 - held)));
        }
    }
    return SNUG_OK;
}

static snug_status time_kernels(Estimator *estimator) {
    estimator->sample_bytes = size_min(SAMPLE_BYTES, estimator->room_bytes / 2);
    estimator->sample = ledger_alloc(estimator->ledger, estimator->sample_bytes);
    if (estimator->sample == NULL) {
        return FAIL_MEMORY(estimator->ledger, "timing the kernels", estimator->error);
    }
    os_pages_prefer_huge(estimator->sample, estimator->sample_bytes);
    memset(estimator->sample, SAMPLE_FILL, estimator->sample_bytes);
    const snug_status status = time_pass(estimator);
    ledger_free(estimator->sample);
    return status;
}

/* ---- The disk, timed on the reads that the plan's passes would make ---- */

/* A plan may read both experts and dense rows. The kind that it reads more of is timed. */
static bool times_experts(const Plan *plan) {
    return plan->experts.bytes_per_token > plan->streamed_bytes_per_token / 2;
}

static Ring timed_ring(const Plan *plan) {
    if (times_experts(plan)) {
        return plan->memory.transit;
    }
    const Ring ring = plan->memory.ring;
    return (Ring){(uint32_t)size_min(ring.slots, READER_THREADS), ring.slot_bytes};
}

/* Discards the oldest reads until at most `pending` are left. */
static snug_status discard_reads(ReadRing *ring, uint32_t pending, snug_error *error) {
    for (; ring_pending(ring) > pending; ring_pop(ring)) {
        TRY(ring_entry_wait(ring_at(ring, 0), error));
    }
    return SNUG_OK;
}

/* Requests what a pass would read for one op, until `*requested` exceeds `limit` bytes. */
static snug_status request_op(ReadRing *ring, const Plan *plan, const Op *op, uint64_t limit,
                              uint64_t *requested, snug_error *error) {
    const Graph *graph = plan->request.graph;
    if (op_matrix(op) != NO_ID && !times_experts(plan)) {
        const Weight *weight = &graph->matrices[op_matrix(op)];
        const Placement *placement = &plan->placements[op_matrix(op)];
        for (uint32_t row = placement->resident_rows; row < weight->rows && *requested <= limit;) {
            TRY(discard_reads(ring, ring->shape.slots - 1, error));
            const uint32_t end = ring_push_rows(ring, 0, weight, row, placement->rows_per_group);
            *requested += row_group_measure(weight, row, end - row).read;
            row = end;
        }
    } else if (op_experts(op) != NULL && times_experts(plan)) {
        const uint32_t used = op_experts_used(graph, op);
        for (uint32_t i = 0; i < used && *requested <= limit; i++) {
            TRY(discard_reads(ring, ring->shape.slots - 1, error));
            const uint32_t id = (uint32_t)((uint64_t)i * op->experts.count / used);
            ring_push_expert(ring, id, &graph->experts[op->experts.first + id], NULL);
            *requested += ring->shape.slot_bytes;
        }
    }
    return SNUG_OK;
}

/* Times the disk DISK_SAMPLES times, each from a different op's weights, and raises `*best` to the
 * highest rate in bytes a second. After the first timing, a faster disk gets longer reads. */
static snug_status time_samples(ReadRing *ring, const Plan *plan, double *best, snug_error *error) {
    const Graph *graph = plan->request.graph;
    /* All timings of dense rows together read at most what a pass does. A pass reads few experts,
     * so each timing of experts may read a whole pass's bytes. */
    const uint64_t max_bytes =
        size_min(plan->streamed_bytes_per_token / (times_experts(plan) ? 1 : DISK_SAMPLES),
                 MOST_DISK_SAMPLE_BYTES);
    uint64_t limit = FIRST_DISK_SAMPLE_BYTES;
    for (uint32_t sample = 0; sample < DISK_SAMPLES; sample++) {
        const double started = os_seconds();
        uint64_t requested = 0;
        *ring->source->read_bytes = 0;
        for (uint32_t i = 0; i < graph->op_count; i++) {
            const Op *op =
                &graph->ops[(graph->op_count / DISK_SAMPLES * sample + i) % graph->op_count];
            TRY(request_op(ring, plan, op, limit, &requested, error));
        }
        TRY(discard_reads(ring, 0, error));
        *best = fmax(*best, (double)*ring->source->read_bytes / (os_seconds() - started));
        limit = (uint64_t)fmin(*best * DISK_SAMPLE_SECONDS, (double)max_bytes);
    }
    return SNUG_OK;
}

static snug_status time_row_groups(ReadSource *source, const Plan *plan, double *best,
                                   snug_error *error) {
    ReadRing ring = {0};
    snug_status status = ring_open(&ring, source, timed_ring(plan), true, error);
    if (status == SNUG_OK) {
        status = time_samples(&ring, plan, best, error);
    }
    ring_close(&ring);
    return status;
}

/* Times reading as many neurons, evenly spread, as one token would find uncached in a layer. */
static snug_status time_neuron_layer(ScatterRead *scatter, const GraphNeurons *layer,
                                     uint32_t slots, double *best, snug_error *error) {
    const uint64_t count =
        size_min((uint64_t)neurons_expected_from(layer, slots) + 1,
                 scatter->buffer.bytes / neuron_read_bytes(layer, scatter->alignment));
    const double started = os_seconds();
    scatter_begin(scatter, scatter->buffer.bytes);
    for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
        const Weight *weight = &layer->matrices[matrix];
        for (uint64_t i = 0; weight->rows > 0 && i < count; i++) {
            (void)scatter_add(scatter, weight, (uint32_t)(i * weight->rows / count));
        }
    }
    *scatter->source->read_bytes = 0;
    TRY(scatter_wait(scatter, error));
    *best = fmax(*best, (double)*scatter->source->read_bytes / (os_seconds() - started));
    return SNUG_OK;
}

static snug_status time_neurons(ReadSource *source, const Plan *plan, double *best,
                                snug_error *error) {
    const Graph *graph = plan->request.graph;
    ScatterRead scatter = {0};
    snug_status status =
        scatter_open(&scatter, source, plan->memory.regions[REGION_NEURON_READS], error);
    for (uint32_t i = 0, timed = 0;
         status == SNUG_OK && i < graph->op_count && timed < TIMED_NEURON_LAYERS; i++) {
        const GraphNeurons *layer = op_neurons(graph, &graph->ops[i]);
        if (layer != NULL) {
            status = time_neuron_layer(&scatter, layer, plan->neurons.slots[i], best, error);
            timed++;
        }
    }
    row_buffer_shrink(&scatter.buffer, 0);
    return status;
}

static snug_status estimate_speed(Estimator *estimator, ReadSource *source, snug_speed *speed) {
    const Plan *plan = estimator->plan;
    double *disk_rate = &speed->disk_bytes_per_second;
    double disk_seconds = 0, neuron_seconds = 0;
    TRY(time_kernels(estimator));
    speed->memory_bytes_per_second = (double)estimator->compute_bytes / estimator->compute_seconds;
    if (plan->neurons.bytes_per_token > 0) {
        speed->disk_assumed = !model_is_local(estimator->model);
        *disk_rate = speed->disk_assumed ? ASSUMED_SMALL_READS_BYTES_PER_SECOND : 0;
        TRY(speed->disk_assumed ? SNUG_OK
                                : time_neurons(source, plan, disk_rate, estimator->error));
        neuron_seconds = (double)plan->neurons.bytes_per_token / *disk_rate;
    }
    const uint64_t bulk_bytes = plan->streamed_bytes_per_token - plan->neurons.bytes_per_token;
    if (bulk_bytes > 0) {
        speed->disk_assumed = !model_is_local(estimator->model) ||
                              ring_cost(timed_ring(plan)) > estimator->room_bytes;
        *disk_rate = speed->disk_assumed ? ASSUMED_DISK_BYTES_PER_SECOND : 0;
        TRY(speed->disk_assumed ? SNUG_OK
                                : time_row_groups(source, plan, disk_rate, estimator->error));
        disk_seconds = (double)bulk_bytes / *disk_rate;
    }
    /* Compute and streaming overlap but compete for memory and cores, so their times combine as a
     * hypotenuse. A layer has to wait for its uncached neurons, so that time is added whole. */
    speed->tokens_per_second =
        1 / (hypot(PASS_FACTOR * estimator->compute_seconds, disk_seconds) + neuron_seconds);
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
    /* The timings use the memory that the plan gives to the runtime, which does not exist yet. */
    Estimator estimator = {.model = plan->model,
                           .plan = plan->plan,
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
    ReadSource source = {estimator.ledger, estimator.engine->reader, plan->model->checkpoint,
                         &(uint64_t){0}, NULL};
    const snug_status status = estimate_speed(&estimator, &source, &found);
    read_source_close(&source);
    if (plan->model->engine == NULL) {
        snug_engine_free(estimator.engine);
    }
    if (status == SNUG_OK) {
        sized_struct_copy(speed, &found);
    }
    return status;
}
