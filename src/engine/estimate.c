/* Expected decoding speed, from short timings of this machine's kernels and disk. */
#include "base/size.h"
#include "base/sized_struct.h"
#include "engine/planning.h"
#include "os/pages.h"
#include "os/thread.h"
#include "plan/host/experts.h"
#include "plan/host/neurons.h"
#include "plan/host/pieces.h"
#include "weights/expert_timing.h"
#include "weights/neuron_timing.h"
#include "weights/rows.h"
#include "weights/streamer.h"

#include <math.h>
#include <stdlib.h>

#define SAMPLE_BYTES (16 * MIB)
#define KERNEL_TIMINGS 11
#define KERNEL_SECONDS 0.04 /* emptying the caches included */
/* A pass takes about this much longer than its matrix products alone. */
#define PASS_FACTOR 1.1
#define DISK_TIMINGS 3
/* Every type reads these bytes as ordinary numbers: no NaN, and nothing subnormal. */
#define SAMPLE_FILL 0x31
#define FIRST_DISK_SAMPLE_BYTES (4 * MIB)
#define MOST_DISK_SAMPLE_BYTES (128 * MIB)
#define DISK_SAMPLE_SECONDS 0.04
#define ASSUMED_DISK_BYTES_PER_SECOND 2e9
#define ASSUMED_SMALL_READS_BYTES_PER_SECOND 4e8

typedef struct Estimator {
    const snug_plan *plan;
    Ledger ledger;
    Pool *pool;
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
        ledger_alloc(&estimator->ledger, LEDGER_PAGED_BYTES + scratch_bytes + value_bytes);
    if (memory == NULL) {
        return FAIL_MEMORY(&estimator->ledger, "timing the kernels", estimator->error);
    }
    float *values = memset(memory + scratch_bytes, 0x3F, value_bytes);
    const CpuBackend cpu = {request->kernels, estimator->pool, memory, memory + shared_bytes,
                            thread_bytes};
    const MatmulInput input = {.values = values, .tokens = 1, .path = MATMUL_FUSED};
    cpu_matmul_prepare(&cpu, format, &input);
    double seconds[KERNEL_TIMINGS];
    size_t count = 0;
    const double deadline = os_seconds() + KERNEL_SECONDS;
    do {
        cpu_evict(estimator->sample, estimator->sample_bytes);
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
    const uint32_t rows = piece_rows(weight, half / 2);
    if (piece_measure(weight, 0, rows).stored > half || rows * weight->format.bytes > half) {
        return 0;
    }
    const StoredRows stored = {0, rows, {estimator->sample, estimator->sample, estimator->sample}};
    cpu_evict(estimator->sample, half);
    const double started = os_seconds();
    rows_repack(estimator->pool, weight, &stored, NULL, 0, rows, estimator->sample + half);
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
        if (op->kind == OP_MATMUL) {
            const Weight *weight = &graph->matrices[op->matmul.matrix];
            const uint32_t resident = plan->placements[op->matmul.matrix].resident_rows;
            TRY(add_rows(estimator, weight, weight->rows, weight->rows - resident, seconds, bytes));
        }
        for (size_t i = 0; op->kind == OP_NEURONS && i < NEURON_MATRICES; i++) {
            const GraphNeurons *layer = neurons_of(graph, op);
            if (layer->matrices[i].rows > 0) {
                TRY(add_rows(estimator, &layer->matrices[i], neurons_expected_from(layer, 0), 0,
                             seconds, bytes));
            }
        }
        for (size_t i = 0; op->kind == OP_EXPERTS && i < EXPERT_MATRICES; i++) {
            const Weight *weight = &graph->experts[op->experts.first].matrices[i];
            const double rows = (double)weight->rows * experts_shape_of(graph, op).used;
            const double held = (double)plan->experts.slots[op - graph->ops] / op->experts.count;
            TRY(add_rows(estimator, weight, rows, rows * (1 - held), seconds, bytes));
        }
    }
    return SNUG_OK;
}

static snug_status time_kernels(Estimator *estimator, double *seconds, uint64_t *bytes) {
    estimator->sample_bytes = size_min(SAMPLE_BYTES, estimator->ledger.limit / 2);
    estimator->sample = ledger_alloc(&estimator->ledger, estimator->sample_bytes);
    if (estimator->sample == NULL) {
        return FAIL_MEMORY(&estimator->ledger, "timing the kernels", estimator->error);
    }
    os_pages_prefer_huge(estimator->sample, estimator->sample_bytes);
    memset(estimator->sample, SAMPLE_FILL, estimator->sample_bytes);
    snug_status status = pool_create(&estimator->ledger, estimator->plan->plan->request.threads,
                                     &estimator->pool, estimator->error);
    if (status == SNUG_OK) {
        status = time_pass(estimator, seconds, bytes);
    }
    pool_destroy(estimator->pool);
    ledger_free(estimator->sample);
    return status;
}

static snug_status finish_read(Streamer *streamer, snug_error *error) {
    Piece arrived;
    StoredRows rows;
    TRY(streamer_wait(streamer, &arrived, &rows, error));
    streamer_release(streamer);
    return SNUG_OK;
}

/* Reads streamed pieces from matrix `start` on, just as a pass would, and throws them away. */
static snug_status read_sample(const Estimator *estimator, Streamer *streamer, uint32_t start,
                               uint64_t bytes, double *bytes_per_second) {
    const Plan *plan = estimator->plan->plan;
    const Graph *graph = plan->request.graph;
    const double started = os_seconds();
    uint64_t asked_bytes = 0;
    for (uint32_t i = 0; i < graph->matrix_count; i++) {
        const uint32_t id = (start + i) % graph->matrix_count;
        const Placement *placement = &plan->placements[id];
        const Weight *weight = &graph->matrices[id];
        for (uint32_t first = placement->resident_rows;
             placement->piece_rows > 0 && first < weight->rows && asked_bytes <= bytes;
             first += placement->piece_rows) {
            if (!streamer_has_room(streamer)) {
                TRY(finish_read(streamer, estimator->error));
            }
            const uint32_t count = (uint32_t)size_min(placement->piece_rows, weight->rows - first);
            streamer_request(streamer, (Piece){(MatrixId)id, first, count});
            asked_bytes += piece_measure(weight, first, count).read;
        }
    }
    while (streamer_pending(streamer) > 0) {
        TRY(finish_read(streamer, estimator->error));
    }
    *bytes_per_second = (double)asked_bytes / (os_seconds() - started);
    return SNUG_OK;
}

/* Samples grow as the disk proves quick. The best one counts, since one stall ruins a short one. */
static snug_status read_samples(const Estimator *estimator, Streamer *streamer, double *best) {
    const uint32_t matrices = estimator->plan->model->ops->matrix_count;
    const uint64_t most = size_min(estimator->plan->plan->streamed_bytes_per_token / DISK_TIMINGS,
                                   MOST_DISK_SAMPLE_BYTES);
    uint64_t bytes = FIRST_DISK_SAMPLE_BYTES;
    for (uint32_t i = 0; i < DISK_TIMINGS; i++) {
        double rate;
        TRY(read_sample(estimator, streamer, matrices / DISK_TIMINGS * i, bytes, &rate));
        *best = fmax(*best, rate);
        bytes = (uint64_t)fmin(*best * DISK_SAMPLE_SECONDS, (double)most);
    }
    return SNUG_OK;
}

static snug_status time_disk(Estimator *estimator, snug_speed *speed) {
    const snug_model *model = estimator->plan->model;
    const Plan *plan = estimator->plan->plan;
    const bool only_experts = !plan_streams_matrices(plan);
    Ring shape = only_experts ? plan->memory.transit : plan->memory.reader;
    shape.slots = only_experts ? shape.slots : (uint32_t)size_min(shape.slots, READER_THREADS);
    speed->disk_assumed = !model_is_local(model) || ring_cost(shape) > estimator->ledger.limit;
    if (speed->disk_assumed) {
        speed->disk_bytes_per_second = ASSUMED_DISK_BYTES_PER_SECOND;
        return SNUG_OK;
    }
    if (only_experts) {
        return expert_time_disk(&estimator->ledger, model->checkpoint, plan,
                                &speed->disk_bytes_per_second, estimator->error);
    }
    Streamer *streamer;
    TRY(streamer_create(&estimator->ledger, model->checkpoint, model->ops, shape, true, &streamer,
                        estimator->error));
    const snug_status status = read_samples(estimator, streamer, &speed->disk_bytes_per_second);
    streamer_destroy(streamer);
    return status;
}

/* A layer cannot start on its neurons until they have been read, so this overlaps with nothing. */
static snug_status time_neuron_reads(Estimator *estimator, double *seconds, snug_speed *speed) {
    const snug_model *model = estimator->plan->model;
    const Plan *plan = estimator->plan->plan;
    double rate = ASSUMED_SMALL_READS_BYTES_PER_SECOND;
    if (model_is_local(model)) {
        TRY(neuron_time_disk(&estimator->ledger, model->checkpoint, plan, &rate, estimator->error));
    }
    *seconds = (double)plan->neurons.bytes_per_token / rate;
    if (speed->disk_bytes_per_second == 0) {
        speed->disk_bytes_per_second = rate;
        speed->disk_assumed = !model_is_local(model);
    }
    return SNUG_OK;
}

snug_status snug_plan_estimate(const snug_plan *plan, snug_speed *speed, snug_error *error) {
    const Plan *chosen = plan->plan;
    if (!chosen->fits) {
        return FAIL(error, SNUG_NO_FIT, "%s", chosen->refusal);
    }
    if (plan_uses_devices(chosen)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a device's speed shows only by running: see snug bench");
    }
    if (plan->ranks > 1) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a cluster's speed shows only by running: see snug bench");
    }
    /* The timings borrow the room of the runtime, which does not exist yet. */
    Estimator estimator = {.plan = plan, .error = error};
    ledger_init(&estimator.ledger,
                size_min(chosen->memory.runtime_bytes, plan->machine.budget_bytes / 2));
    double compute_seconds = 0;
    uint64_t bytes = 0;
    TRY(time_kernels(&estimator, &compute_seconds, &bytes));
    snug_speed found = {.struct_size = sizeof found,
                        .memory_bytes_per_second = (double)bytes / compute_seconds};
    double disk_seconds = 0;
    const uint64_t in_bulk = chosen->streamed_bytes_per_token - chosen->neurons.bytes_per_token;
    if (in_bulk > 0) {
        TRY(time_disk(&estimator, &found));
        disk_seconds = (double)in_bulk / found.disk_bytes_per_second;
    }
    double neuron_seconds = 0;
    if (chosen->neurons.bytes_per_token > 0) {
        TRY(time_neuron_reads(&estimator, &neuron_seconds, &found));
    }
    /* The two overlap, but share the memory bus and the cores, which matters most when they take
     * about equally long. */
    found.tokens_per_second =
        1 / (hypot(PASS_FACTOR * compute_seconds, disk_seconds) + neuron_seconds);
    copy_shared_fields(speed, &found);
    return SNUG_OK;
}
