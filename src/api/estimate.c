/* Expected decoding speed, from short timings of this machine's kernels and disk. */
#include "base/sized_struct.h"
#include "engine/engine.h"
#include "engine/planning.h"
#include "os/pages.h"
#include "os/thread.h"
#include "plan/host/neurons.h"
#include "plan/host/rows.h"
#include "plan/host/state.h"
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
#define TIMED_ATTENTION_PAGES 64
#define TIMED_ATTENTION_SHAPES 4
#define ASSUMED_DISK_BYTES_PER_SECOND 2e9
#define ASSUMED_SMALL_READS_BYTES_PER_SECOND 4e8

/* A sequence at one depth: the plan of its weights, and what decoding a token then takes. */
typedef struct Depth {
    snug_residency residency;
    const Plan *plan;
    Plan *own_plan; /* set if weights have given way, so that `plan` is not the first */
    double matmul_seconds, attention_seconds;
    uint64_t matmul_bytes;
} Depth;

typedef struct AttentionRate {
    const AttentionOp *shape;
    double seconds_per_position;
} AttentionRate;

typedef enum ReadKind {
    READS_ROWS,
    READS_EXPERTS,
    READS_NEURONS,
    READS_PAGES,
    READ_KINDS
} ReadKind;

typedef struct Estimator {
    const snug_model *model;
    const Plan *plan;
    Ledger *ledger;
    uint64_t room_bytes; /* the most that the timings may allocate */
    snug_engine *engine;
    ReadSource source;
    uint8_t *sample;
    uint64_t sample_bytes;
    double multiply_rates[TYPE_COUNT], repack_rates[TYPE_COUNT]; /* seconds a byte; 0 until timed */
    AttentionRate attention_rates[TIMED_ATTENTION_SHAPES];
    double disk_rates[READ_KINDS]; /* bytes a second; 0 until timed */
    snug_speed speed;
    snug_error *error;
} Estimator;

/* ---- Kernels ---- */

static int compare_seconds(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The timings of one kernel, each on a sample that is not in the CPU's caches. */
typedef struct Trial {
    CpuBackend cpu;
    float *values; /* for the kernel's input and output */
    double seconds[KERNEL_TIMINGS], started, deadline;
    size_t count;
} Trial;

static snug_status trial_open(const Estimator *estimator, CpuScratchSize scratch,
                              uint64_t value_count, Trial *trial) {
    const PlanRequest *request = &estimator->plan->request;
    const uint64_t shared_bytes = size_round_up(scratch.shared_bytes, 64);
    const uint64_t thread_bytes = size_round_up(scratch.thread_bytes, 64);
    const uint64_t scratch_bytes = shared_bytes + thread_bytes * request->threads;
    const uint64_t value_bytes = value_count * sizeof(float);
    uint8_t *memory =
        ledger_alloc(estimator->ledger, LEDGER_PAGED_BYTES + scratch_bytes + value_bytes);
    if (memory == NULL) {
        return FAIL_MEMORY(estimator->ledger, "timing the kernels", estimator->error);
    }
    *trial = (Trial){.cpu = {request->kernels, estimator->engine->pool, memory,
                             memory + shared_bytes, thread_bytes},
                     .values = memset(memory + scratch_bytes, 0x3F, value_bytes),
                     .deadline = os_seconds() + KERNEL_SECONDS};
    return SNUG_OK;
}

/* Ends the timing that is under way, and starts another if one is wanted. */
static bool trial_next(const Estimator *estimator, Trial *trial) {
    if (trial->started > 0) {
        const double now = os_seconds();
        trial->seconds[trial->count++] = now - trial->started;
        if (trial->count == KERNEL_TIMINGS || now >= trial->deadline) {
            return false;
        }
    }
    cpu_flush_caches(estimator->sample, estimator->sample_bytes);
    trial->started = os_seconds();
    return true;
}

/* Returns the median of the timings. */
static double trial_close(Trial *trial) {
    ledger_free(trial->cpu.shared_scratch);
    qsort(trial->seconds, trial->count, sizeof *trial->seconds, compare_seconds);
    return trial->seconds[(trial->count - 1) / 2];
}

/* Times a one-token matmul on rows in `weight`'s format. */
static snug_status time_multiply(Estimator *estimator, const Weight *weight,
                                 double *seconds_per_byte) {
    const RowFormat *format = &weight->format;
    const uint32_t rows = (uint32_t)(estimator->sample_bytes / format->bytes);
    Trial trial;
    TRY(trial_open(estimator, cpu_matmul_scratch(estimator->plan->request.kernels, format, 1),
                   (uint64_t)format->columns + rows, &trial));
    const MatmulInput input = {.values = trial.values, .tokens = 1};
    cpu_matmul_prepare(&trial.cpu, format, &input);
    while (trial_next(estimator, &trial)) {
        cpu_matmul(&trial.cpu, format, &input, estimator->sample, rows,
                   trial.values + format->columns, rows);
    }
    *seconds_per_byte = trial_close(&trial) / (double)size_max(rows * format->bytes, 1);
    return SNUG_OK;
}

/* Times one token's attention over the pages that the sample holds. A page table that is shorter
 * than the context is a ring, so a small sample is read several times. */
static snug_status time_attention(Estimator *estimator, AttentionRate *rate) {
    const PlanRequest *request = &estimator->plan->request;
    AttentionOp attention = *rate->shape;
    attention.window = 0;
    const uint64_t page_bytes = cpu_cache_page_bytes(&attention, request->cache);
    const uint32_t positions = TIMED_ATTENTION_PAGES * CACHE_PAGE_TOKENS;
    uint8_t *pages[TIMED_ATTENTION_PAGES];
    const uint32_t count =
        (uint32_t)size_min(estimator->sample_bytes / page_bytes, TIMED_ATTENTION_PAGES);
    if (count == 0) {
        return FAIL_MEMORY(estimator->ledger, "timing attention", estimator->error);
    }
    for (uint32_t i = 0; i < count; i++) {
        pages[i] = estimator->sample + i * page_bytes;
    }
    const uint64_t width = (uint64_t)attention.heads * attention.head_size;
    Trial trial;
    TRY(trial_open(estimator, cpu_attention_scratch(request->kernels, &attention, 1, positions),
                   2 * width, &trial));
    const AttentionSpan span = {.position = positions - 1,
                                .tokens = 1,
                                .pages = pages,
                                .page_count = count,
                                .types = request->cache};
    const AttentionInput input = {.spans = &span, .span_count = 1, .queries = trial.values};
    while (trial_next(estimator, &trial)) {
        cpu_attend(&trial.cpu, &attention, &input, trial.values + width);
    }
    rate->seconds_per_position = trial_close(&trial) / positions;
    return SNUG_OK;
}

static bool has_shape_of(const AttentionOp *a, const AttentionOp *b) {
    return a->heads == b->heads && a->kv_heads == b->kv_heads && a->head_size == b->head_size;
}

/* Only the first layer of each shape is timed. Past the table's end, the last rate serves. */
static snug_status add_attention(Estimator *estimator, const AttentionOp *attention, Depth *depth) {
    AttentionRate *rate = estimator->attention_rates;
    while (rate->shape != NULL && !has_shape_of(rate->shape, attention) &&
           rate + 1 < estimator->attention_rates + TIMED_ATTENTION_SHAPES) {
        rate++;
    }
    if (rate->shape == NULL) {
        rate->shape = attention;
        TRY(time_attention(estimator, rate));
    }
    const uint32_t tokens = depth->residency.tokens;
    const uint64_t seen = attention->window > 0 ? size_min(tokens, attention->window) : tokens;
    depth->attention_seconds += rate->seconds_per_position * (double)seen;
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
                            double streamed, Depth *depth) {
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
    depth->matmul_bytes += (uint64_t)(rows * row_bytes);
    depth->matmul_seconds += (*multiply_rate * rows + *repack_rate * repacked) * row_bytes;
    return SNUG_OK;
}

static snug_status time_pass(Estimator *estimator, Depth *depth) {
    const Plan *plan = depth->plan;
    const Graph *graph = plan->request.graph;
    for (const Op *op = graph->ops; op < graph->ops + graph_pass_op_count(graph); op++) {
        if (op_matrix(op) != NO_ID) {
            const Weight *weight = &graph->matrices[op_matrix(op)];
            const uint32_t resident = plan->placements[op_matrix(op)].resident_rows;
            TRY(add_rows(estimator, weight, weight->rows, weight->rows - resident, depth));
        }
        if (op_attention(op) != NULL && op->in[0] != NO_ID && depth->residency.tokens > 0) {
            TRY(add_attention(estimator, op_attention(op), depth));
        }
        for (size_t i = 0; op_neurons(graph, op) != NULL && i < NEURON_MATRICES; i++) {
            const GraphNeurons *layer = op_neurons(graph, op);
            if (layer->matrices[i].rows > 0) {
                TRY(add_rows(estimator, &layer->matrices[i], neurons_expected_from(layer, 0), 0,
                             depth));
            }
        }
        for (size_t i = 0; op_experts(op) != NULL && i < EXPERT_MATRICES; i++) {
            const Weight *weight = &graph->experts[op->experts.first].matrices[i];
            const double rows = (double)weight->rows * op_experts_used(graph, op);
            const double held = (double)plan->experts.slots[op - graph->ops] / op->experts.count;
            TRY(add_rows(estimator, weight, rows, rows * (1 - held), depth));
        }
    }
    return SNUG_OK;
}

static snug_status time_kernels(Estimator *estimator, Depth *depths, size_t count) {
    estimator->sample_bytes = size_min(SAMPLE_BYTES, estimator->room_bytes / 2);
    estimator->sample =
        ledger_alloc(estimator->ledger, size_max(estimator->sample_bytes, LEDGER_PAGED_BYTES));
    if (estimator->sample == NULL) {
        return FAIL_MEMORY(estimator->ledger, "timing the kernels", estimator->error);
    }
    os_pages_prefer_huge(estimator->sample, estimator->sample_bytes);
    memset(estimator->sample, SAMPLE_FILL, estimator->sample_bytes);
    snug_status status = SNUG_OK;
    for (size_t i = 0; i < count && status == SNUG_OK; i++) {
        status = time_pass(estimator, &depths[i]);
    }
    ledger_free(estimator->sample);
    return status;
}

/* ---- The disk, timed on the reads that the plan's passes would make ---- */

/* The reads of one kind that a pass makes. Nothing may be written, so reads of spilled pages are
 * imitated by reads of as many bytes of weights. */
typedef struct BulkReads {
    ReadKind kind;
    const Plan *plan;
    Ring ring;
    uint64_t bytes_per_token;
} BulkReads;

/* A plan may read both experts and dense rows. The kind that it reads more of is timed. */
static BulkReads weight_reads(const Plan *plan) {
    const uint64_t bytes = plan->streamed_bytes_per_token - plan->neurons.bytes_per_token;
    if (plan->experts.bytes_per_token > plan->streamed_bytes_per_token / 2) {
        return (BulkReads){READS_EXPERTS, plan, plan->memory.transit, bytes};
    }
    const Ring ring = plan->memory.ring;
    return (BulkReads){
        READS_ROWS, plan, {(uint32_t)size_min(ring.slots, READER_THREADS), ring.slot_bytes}, bytes};
}

static BulkReads page_reads(const Plan *plan, const snug_residency *residency) {
    const StateLayout layout = state_layout(&plan->request, plan->context, plan->batch);
    const uint64_t slot_bytes =
        size_round_up(size_max(layout.segment_bytes, 1), OS_DIRECT_ALIGNMENT);
    const uint64_t slots = state_stream_bytes(&layout, residency->cache_bytes) / slot_bytes;
    return (BulkReads){READS_PAGES,
                       plan,
                       {(uint32_t)size_min(size_max(slots, 1), READER_THREADS), slot_bytes},
                       residency->spilled_bytes};
}

/* Which rows of a matrix are read, and how many at once. */
static Placement timed_rows(const BulkReads *reads, MatrixId matrix) {
    if (reads->kind == READS_ROWS) {
        return reads->plan->placements[matrix];
    }
    const Weight *weight = &reads->plan->request.graph->matrices[matrix];
    const uint32_t rows = rows_per_group(weight, reads->ring.slot_bytes);
    const bool fits = row_group_measure(weight, 0, rows).slot <= reads->ring.slot_bytes;
    return (Placement){.resident_rows = fits ? 0 : weight->rows, .rows_per_group = rows};
}

/* Discards the oldest reads until at most `pending` are left. */
static snug_status discard_reads(ReadRing *ring, uint32_t pending, snug_error *error) {
    for (; ring_pending(ring) > pending; ring_pop(ring)) {
        TRY(ring_entry_wait(ring_at(ring, 0), error));
    }
    return SNUG_OK;
}

/* Requests what a pass would read for one op, until `*requested` exceeds `limit` bytes. */
static snug_status request_op(ReadRing *ring, const BulkReads *reads, const Op *op, uint64_t limit,
                              uint64_t *requested, snug_error *error) {
    const Graph *graph = reads->plan->request.graph;
    if (op_matrix(op) != NO_ID && reads->kind != READS_EXPERTS) {
        const Weight *weight = &graph->matrices[op_matrix(op)];
        const Placement placement = timed_rows(reads, op_matrix(op));
        for (uint32_t row = placement.resident_rows; row < weight->rows && *requested <= limit;) {
            TRY(discard_reads(ring, ring->shape.slots - 1, error));
            const uint32_t end = ring_push_rows(ring, 0, weight, row, placement.rows_per_group);
            *requested += row_group_measure(weight, row, end - row).read;
            row = end;
        }
    } else if (op_experts(op) != NULL && reads->kind == READS_EXPERTS) {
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
static snug_status time_samples(ReadRing *ring, const BulkReads *reads, double *best,
                                snug_error *error) {
    const Graph *graph = reads->plan->request.graph;
    /* All timings of dense rows together read at most what a pass does. A pass reads few experts,
     * so each timing of experts may read a whole pass's bytes. */
    const uint64_t max_bytes =
        size_min(reads->bytes_per_token / (reads->kind == READS_EXPERTS ? 1 : DISK_SAMPLES),
                 MOST_DISK_SAMPLE_BYTES);
    uint64_t limit = FIRST_DISK_SAMPLE_BYTES;
    for (uint32_t sample = 0; sample < DISK_SAMPLES; sample++) {
        const double started = os_seconds();
        uint64_t requested = 0;
        *ring->source->read_bytes = 0;
        for (uint32_t i = 0; i < graph->op_count; i++) {
            const Op *op =
                &graph->ops[(graph->op_count / DISK_SAMPLES * sample + i) % graph->op_count];
            TRY(request_op(ring, reads, op, limit, &requested, error));
        }
        TRY(discard_reads(ring, 0, error));
        *best = fmax(*best, (double)*ring->source->read_bytes / (os_seconds() - started));
        limit = (uint64_t)fmin(*best * DISK_SAMPLE_SECONDS, (double)max_bytes);
    }
    return SNUG_OK;
}

static snug_status time_row_groups(ReadSource *source, const BulkReads *reads, double *best,
                                   snug_error *error) {
    ReadRing ring = {0};
    snug_status status = ring_open(&ring, source, reads->ring, true, error);
    if (status == SNUG_OK) {
        status = time_samples(&ring, reads, best, error);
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

static bool spills_beside_model(const Estimator *estimator) {
    const LongText folder =
        spill_folder_nearest(text_format("%s", estimator->plan->request.spill_folder));
    OsFileInfo spill, model;
    return os_path_describe(folder.text, true, &spill) == 0 &&
           os_path_describe(snug_model_describe(estimator->model)->path, true, &model) == 0 &&
           spill.id.device == model.id.device;
}

/* Adds the time of a token's reads to `*seconds`. Each kind is timed once, at its first depth. */
static snug_status add_bulk_reads(Estimator *estimator, BulkReads reads, double *seconds) {
    double *rate = &estimator->disk_rates[reads.kind];
    if (reads.bytes_per_token == 0) {
        return SNUG_OK;
    }
    if (*rate == 0 && model_is_local(estimator->model) &&
        ring_cost(reads.ring) <= estimator->room_bytes) {
        TRY(time_row_groups(&estimator->source, &reads, rate, estimator->error));
    }
    if (*rate == 0) {
        *rate = ASSUMED_DISK_BYTES_PER_SECOND;
        estimator->speed.disk_assumed = true;
    }
    if (reads.kind == READS_PAGES && !spills_beside_model(estimator)) {
        *rate = fmin(*rate, ASSUMED_DISK_BYTES_PER_SECOND);
        estimator->speed.spill_disk_assumed = true;
    }
    *seconds += (double)reads.bytes_per_token / *rate;
    return SNUG_OK;
}

static snug_status add_neuron_reads(Estimator *estimator, const Plan *plan, double *seconds) {
    double *rate = &estimator->disk_rates[READS_NEURONS];
    if (plan->neurons.bytes_per_token == 0) {
        return SNUG_OK;
    }
    if (*rate == 0 && model_is_local(estimator->model)) {
        TRY(time_neurons(&estimator->source, plan, rate, estimator->error));
    }
    if (*rate == 0) {
        *rate = ASSUMED_SMALL_READS_BYTES_PER_SECOND;
        estimator->speed.disk_assumed = true;
    }
    *seconds += (double)plan->neurons.bytes_per_token / *rate;
    return SNUG_OK;
}

static snug_status estimate_depth(Estimator *estimator, const Depth *depth,
                                  double *tokens_per_second) {
    double disk_seconds = 0, neuron_seconds = 0;
    TRY(add_neuron_reads(estimator, depth->plan, &neuron_seconds));
    TRY(add_bulk_reads(estimator, weight_reads(depth->plan), &disk_seconds));
    TRY(add_bulk_reads(estimator, page_reads(estimator->plan, &depth->residency), &disk_seconds));
    /* Compute and streaming overlap but compete for memory and cores, so their times combine as a
     * hypotenuse. A layer has to wait for its uncached neurons, so that time is added whole. */
    const double compute_seconds = PASS_FACTOR * depth->matmul_seconds + depth->attention_seconds;
    *tokens_per_second = 1 / (hypot(compute_seconds, disk_seconds) + neuron_seconds);
    for (int kind = 0; kind < READ_KINDS && estimator->speed.disk_bytes_per_second == 0; kind++) {
        estimator->speed.disk_bytes_per_second = estimator->disk_rates[kind];
    }
    return SNUG_OK;
}

/* The first of `depths` is the start of the context, and the others are the caller's. */
static snug_status estimate_speed(Estimator *estimator, const snug_plan *plan,
                                  Depth depths[1 + SNUG_SPEED_DEPTHS]) {
    snug_speed *speed = &estimator->speed;
    for (size_t i = 0; i <= SNUG_SPEED_DEPTHS; i++) {
        Depth *depth = &depths[i];
        depth->residency.tokens = i > 0 ? speed->depths[i - 1] : 0;
        TRY(planning_residency(plan, &depth->residency, &depth->own_plan, estimator->error));
        depth->plan = depth->own_plan != NULL ? depth->own_plan : plan->plan;
    }
    TRY(time_kernels(estimator, depths, 1 + SNUG_SPEED_DEPTHS));
    speed->memory_bytes_per_second = (double)depths->matmul_bytes / depths->matmul_seconds;
    TRY(estimate_depth(estimator, depths, &speed->tokens_per_second));
    for (size_t i = 0; i < SNUG_SPEED_DEPTHS; i++) {
        TRY(estimate_depth(estimator, &depths[1 + i], &speed->tokens_per_second_at[i]));
    }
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
                           .speed = SNUG_SPEED_INIT,
                           .error = error};
    snug_speed given = SNUG_SPEED_INIT;
    sized_struct_copy(&given, speed);
    for (size_t i = 0; i < SNUG_SPEED_DEPTHS; i++) {
        estimator.speed.depths[i] = given.depths[i];
        if (given.depths[i] > plan->info.context) {
            return FAIL(error, SNUG_BAD_USAGE, "a depth of %u tokens exceeds the context of %u",
                        given.depths[i], plan->info.context);
        }
    }
    if (plan->model->engine == NULL) {
        TRY(engine_create_private(estimator.room_bytes + 64 * KIB, plan->info.threads,
                                  &estimator.engine, error));
        estimator.ledger = &estimator.engine->ledger;
    }
    estimator.source = (ReadSource){estimator.ledger, estimator.engine->reader,
                                    plan->model->checkpoint, &(uint64_t){0}, NULL};
    Depth depths[1 + SNUG_SPEED_DEPTHS] = {0};
    const snug_status status = estimate_speed(&estimator, plan, depths);
    for (size_t i = 0; i < COUNT_OF(depths); i++) {
        plan_free(depths[i].own_plan);
    }
    read_source_close(&estimator.source);
    if (plan->model->engine == NULL) {
        snug_engine_free(estimator.engine);
    }
    if (status == SNUG_OK) {
        sized_struct_copy(speed, &estimator.speed);
    }
    return status;
}
