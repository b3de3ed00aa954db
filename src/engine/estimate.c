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

typedef struct estimator {
    const snug_plan *planned;
    ledger book;
    pool *workers;
    uint8_t *sample;
    uint64_t sample_bytes;
    double multiply_rates[TYPE_COUNT], repack_rates[TYPE_COUNT]; /* seconds a byte; 0 until timed */
    snug_error *error;
} estimator;

static int compare_seconds(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Seconds for each byte of rows like this matrix's, multiplied from main memory. */
static snug_status time_multiply(estimator *probe, const weight *view, double *seconds_per_byte) {
    const plan_request *request = &probe->planned->chosen->request;
    const row_format *format = &view->format;
    const uint32_t rows = (uint32_t)(probe->sample_bytes / format->bytes);
    const cpu_scratch_size scratch = cpu_matmul_scratch(request->kernels, format, 1);
    const uint64_t shared_bytes = size_round_up(scratch.shared_bytes, 64);
    const uint64_t thread_bytes = size_round_up(scratch.thread_bytes, 64);
    const uint64_t scratch_bytes = shared_bytes + thread_bytes * request->threads;
    const uint64_t value_bytes = ((uint64_t)format->columns + rows) * sizeof(float);
    uint8_t *memory = ledger_alloc(&probe->book, LEDGER_PAGED_BYTES + scratch_bytes + value_bytes);
    if (memory == NULL) {
        return FAIL_MEMORY(&probe->book, "timing the kernels", probe->error);
    }
    float *values = memset(memory + scratch_bytes, 0x3F, value_bytes);
    const cpu backend = {request->kernels, probe->workers, memory, memory + shared_bytes,
                         thread_bytes};
    const matmul_input input = {.values = values, .tokens = 1, .path = MATMUL_FUSED};
    cpu_matmul_prepare(&backend, format, &input);
    double seconds[KERNEL_TIMINGS];
    size_t count = 0;
    const double deadline = os_seconds() + KERNEL_SECONDS;
    do {
        cpu_evict(probe->sample, probe->sample_bytes);
        const double started = os_seconds();
        cpu_matmul(&backend, format, &input, probe->sample, rows, values + format->columns, rows);
        seconds[count++] = os_seconds() - started;
    } while (count < KERNEL_TIMINGS && os_seconds() < deadline);
    ledger_free(memory);
    qsort(seconds, count, sizeof *seconds, compare_seconds);
    *seconds_per_byte = seconds[(count - 1) / 2] / (double)size_max(rows * format->bytes, 1);
    return SNUG_OK;
}

/* Seconds for each row of this matrix that has to be repacked; 0 if the sample is too small. */
static double time_repack(const estimator *probe, const weight *view) {
    const uint64_t half = probe->sample_bytes / 2;
    const uint32_t rows = piece_rows(view, half / 2);
    if (piece_measure(view, 0, rows).stored > half || rows * view->format.bytes > half) {
        return 0;
    }
    const stored_rows stored = {0, rows, {probe->sample, probe->sample, probe->sample}};
    cpu_evict(probe->sample, half);
    const double started = os_seconds();
    rows_repack(probe->workers, view, &stored, NULL, 0, rows, probe->sample + half);
    const double seconds = os_seconds() - started;
    memset(probe->sample + half, SAMPLE_FILL, half);
    return seconds / rows;
}

/* Adds `rows` rows like this matrix's to a pass, of which `streamed` come from the disk. One matrix
 * of each type is timed, and the others are taken to run at the same rate. */
static snug_status add_rows(estimator *probe, const weight *view, double rows, double streamed,
                            double *seconds, uint64_t *bytes) {
    double *multiply_rate = &probe->multiply_rates[view->format.type];
    double *repack_rate = &probe->repack_rates[view->format.type];
    const double row_bytes = (double)view->format.bytes;
    const double repacked = view->layout != NULL ? streamed : 0;
    if (*multiply_rate == 0) {
        TRY(time_multiply(probe, view, multiply_rate));
    }
    if (repacked > 0 && *repack_rate == 0) {
        *repack_rate = time_repack(probe, view) / row_bytes;
    }
    *bytes += (uint64_t)(rows * row_bytes);
    *seconds += (*multiply_rate * rows + *repack_rate * repacked) * row_bytes;
    return SNUG_OK;
}

static snug_status time_pass(estimator *probe, double *seconds, uint64_t *bytes) {
    const plan *chosen = probe->planned->chosen;
    const graph *model = chosen->request.model;
    for (const op *step = model->ops; step < model->ops + model->op_count; step++) {
        if (step->kind == OP_MATMUL) {
            const weight *view = &model->matrices[step->matmul.matrix];
            const uint32_t resident = chosen->homes[step->matmul.matrix].resident_rows;
            TRY(add_rows(probe, view, view->rows, view->rows - resident, seconds, bytes));
        }
        for (size_t i = 0; step->kind == OP_NEURONS && i < NEURON_MATRICES; i++) {
            const graph_neurons *layer = neurons_of(model, step);
            if (layer->matrices[i].rows > 0) {
                TRY(add_rows(probe, &layer->matrices[i], neurons_expected_from(layer, 0), 0,
                             seconds, bytes));
            }
        }
        for (size_t i = 0; step->kind == OP_EXPERTS && i < EXPERT_MATRICES; i++) {
            const weight *view = &model->experts[step->experts.first].matrices[i];
            const double rows = (double)view->rows * experts_shape_of(model, step).used;
            const double held =
                (double)chosen->experts.slots[step - model->ops] / step->experts.count;
            TRY(add_rows(probe, view, rows, rows * (1 - held), seconds, bytes));
        }
    }
    return SNUG_OK;
}

static snug_status time_kernels(estimator *probe, double *seconds, uint64_t *bytes) {
    probe->sample_bytes = size_min(SAMPLE_BYTES, probe->book.limit / 2);
    probe->sample = ledger_alloc(&probe->book, probe->sample_bytes);
    if (probe->sample == NULL) {
        return FAIL_MEMORY(&probe->book, "timing the kernels", probe->error);
    }
    os_pages_prefer_huge(probe->sample, probe->sample_bytes);
    memset(probe->sample, SAMPLE_FILL, probe->sample_bytes);
    snug_status status = pool_create(&probe->book, probe->planned->chosen->request.threads,
                                     &probe->workers, probe->error);
    if (status == SNUG_OK) {
        status = time_pass(probe, seconds, bytes);
    }
    pool_destroy(probe->workers);
    ledger_free(probe->sample);
    return status;
}

static snug_status finish_read(streamer *reader, snug_error *error) {
    piece arrived;
    stored_rows rows;
    TRY(streamer_wait(reader, &arrived, &rows, error));
    streamer_release(reader);
    return SNUG_OK;
}

/* Reads streamed pieces from matrix `start` on, just as a pass would, and throws them away. */
static snug_status read_sample(const estimator *probe, streamer *reader, uint32_t start,
                               uint64_t bytes, double *bytes_per_second) {
    const plan *chosen = probe->planned->chosen;
    const graph *model = chosen->request.model;
    const double started = os_seconds();
    uint64_t asked_bytes = 0;
    for (uint32_t i = 0; i < model->matrix_count; i++) {
        const uint32_t id = (start + i) % model->matrix_count;
        const home *place = &chosen->homes[id];
        const weight *view = &model->matrices[id];
        for (uint32_t first = place->resident_rows;
             place->piece_rows > 0 && first < view->rows && asked_bytes <= bytes;
             first += place->piece_rows) {
            if (!streamer_has_room(reader)) {
                TRY(finish_read(reader, probe->error));
            }
            const uint32_t count = (uint32_t)size_min(place->piece_rows, view->rows - first);
            streamer_request(reader, (piece){(matrix_id)id, first, count});
            asked_bytes += piece_measure(view, first, count).read;
        }
    }
    while (streamer_pending(reader) > 0) {
        TRY(finish_read(reader, probe->error));
    }
    *bytes_per_second = (double)asked_bytes / (os_seconds() - started);
    return SNUG_OK;
}

/* Samples grow as the disk proves quick. The best one counts, since one stall ruins a short one. */
static snug_status read_samples(const estimator *probe, streamer *reader, double *best) {
    const uint32_t matrices = probe->planned->model->ops->matrix_count;
    const uint64_t most = size_min(probe->planned->chosen->streamed_bytes_per_token / DISK_TIMINGS,
                                   MOST_DISK_SAMPLE_BYTES);
    uint64_t bytes = FIRST_DISK_SAMPLE_BYTES;
    for (uint32_t i = 0; i < DISK_TIMINGS; i++) {
        double rate;
        TRY(read_sample(probe, reader, matrices / DISK_TIMINGS * i, bytes, &rate));
        *best = fmax(*best, rate);
        bytes = (uint64_t)fmin(*best * DISK_SAMPLE_SECONDS, (double)most);
    }
    return SNUG_OK;
}

static snug_status time_disk(estimator *probe, snug_speed *speed) {
    const snug_model *model = probe->planned->model;
    const plan *chosen = probe->planned->chosen;
    const bool only_experts = !plan_streams_matrices(chosen);
    ring shape = only_experts ? chosen->memory.transit : chosen->memory.reader;
    shape.slots = only_experts ? shape.slots : (uint32_t)size_min(shape.slots, READER_THREADS);
    speed->disk_assumed = !model_is_local(model) || ring_cost(shape) > probe->book.limit;
    if (speed->disk_assumed) {
        speed->disk_bytes_per_second = ASSUMED_DISK_BYTES_PER_SECOND;
        return SNUG_OK;
    }
    if (only_experts) {
        return expert_time_disk(&probe->book, model->source, chosen, &speed->disk_bytes_per_second,
                                probe->error);
    }
    streamer *reader;
    TRY(streamer_create(&probe->book, model->source, model->ops, shape, true, &reader,
                        probe->error));
    const snug_status status = read_samples(probe, reader, &speed->disk_bytes_per_second);
    streamer_destroy(reader);
    return status;
}

/* A layer cannot start on its neurons until they have been read, so this overlaps with nothing. */
static snug_status time_neuron_reads(estimator *probe, double *seconds, snug_speed *speed) {
    const snug_model *model = probe->planned->model;
    const plan *chosen = probe->planned->chosen;
    double rate = ASSUMED_SMALL_READS_BYTES_PER_SECOND;
    if (model_is_local(model)) {
        TRY(neuron_time_disk(&probe->book, model->source, chosen, &rate, probe->error));
    }
    *seconds = (double)chosen->neurons.bytes_per_token / rate;
    if (speed->disk_bytes_per_second == 0) {
        speed->disk_bytes_per_second = rate;
        speed->disk_assumed = !model_is_local(model);
    }
    return SNUG_OK;
}

snug_status snug_plan_estimate(const snug_plan *planned, snug_speed *speed, snug_error *error) {
    const plan *chosen = planned->chosen;
    if (!chosen->fits) {
        return FAIL(error, SNUG_NO_FIT, "%s", chosen->refusal);
    }
    if (plan_uses_devices(chosen)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a device's speed shows only by running: see snug bench");
    }
    if (planned->ranks > 1) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a cluster's speed shows only by running: see snug bench");
    }
    /* The timings borrow the room of the runtime, which does not exist yet. */
    estimator probe = {.planned = planned, .error = error};
    ledger_init(&probe.book,
                size_min(chosen->memory.runtime_bytes, planned->machine.budget_bytes / 2));
    double compute_seconds = 0;
    uint64_t bytes = 0;
    TRY(time_kernels(&probe, &compute_seconds, &bytes));
    snug_speed found = {.struct_size = sizeof found,
                        .memory_bytes_per_second = (double)bytes / compute_seconds};
    double disk_seconds = 0;
    const uint64_t in_bulk = chosen->streamed_bytes_per_token - chosen->neurons.bytes_per_token;
    if (in_bulk > 0) {
        TRY(time_disk(&probe, &found));
        disk_seconds = (double)in_bulk / found.disk_bytes_per_second;
    }
    double neuron_seconds = 0;
    if (chosen->neurons.bytes_per_token > 0) {
        TRY(time_neuron_reads(&probe, &neuron_seconds, &found));
    }
    /* The two overlap, but share the memory bus and the cores, which matters most when they take
     * about equally long. */
    found.tokens_per_second =
        1 / (hypot(PASS_FACTOR * compute_seconds, disk_seconds) + neuron_seconds);
    copy_shared_fields(speed, &found);
    return SNUG_OK;
}
