#include "weights/timing.h"

#include "base/size.h"
#include "os/thread.h"
#include "plan/host/neurons.h"
#include "weights/ring.h"

#include <math.h>

/* The fastest of the samples counts, since one stall ruins a short sample. */
#define SAMPLES 3
#define FIRST_SAMPLE_BYTES (4 * MIB)
#define MAX_SAMPLE_BYTES (128 * MIB)
#define SAMPLE_SECONDS 0.04
#define TIMED_NEURON_LAYERS 4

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

uint64_t disk_timing_bytes(const Plan *plan) {
    return ring_cost(timed_ring(plan));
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

/* Each sample starts at another part of the model. Samples grow as the disk proves to be quick. */
static snug_status time_samples(ReadRing *ring, const Plan *plan, double *best, snug_error *error) {
    const Graph *graph = plan->request.graph;
    /* The samples of dense rows add up to one pass at most. A pass reads far fewer experts. */
    const uint64_t max_bytes = size_min(
        plan->streamed_bytes_per_token / (times_experts(plan) ? 1 : SAMPLES), MAX_SAMPLE_BYTES);
    uint64_t limit = FIRST_SAMPLE_BYTES;
    for (uint32_t sample = 0; sample < SAMPLES; sample++) {
        const double started = os_seconds();
        uint64_t requested = 0;
        *ring->source->read_bytes = 0;
        for (uint32_t i = 0; i < graph->op_count; i++) {
            const Op *op = &graph->ops[(graph->op_count / SAMPLES * sample + i) % graph->op_count];
            TRY(request_op(ring, plan, op, limit, &requested, error));
        }
        TRY(discard_reads(ring, 0, error));
        *best = fmax(*best, (double)*ring->source->read_bytes / (os_seconds() - started));
        limit = (uint64_t)fmin(*best * SAMPLE_SECONDS, (double)max_bytes);
    }
    return SNUG_OK;
}

snug_status disk_time_row_groups(Ledger *ledger, Reader *reader, const Checkpoint *checkpoint,
                                 const Plan *plan, double *bytes_per_second, snug_error *error) {
    ReadSource source = {ledger, reader, checkpoint, &(uint64_t){0}, NULL};
    ReadRing ring;
    *bytes_per_second = 0;
    snug_status status = ring_open(&ring, &source, timed_ring(plan), true, error);
    if (status == SNUG_OK) {
        status = time_samples(&ring, plan, bytes_per_second, error);
    }
    ring_close(&ring);
    read_source_close(&source);
    return status;
}

/* Reads as many evenly spread neurons as a token would miss in one layer. */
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

snug_status disk_time_neurons(Ledger *ledger, Reader *reader, const Checkpoint *checkpoint,
                              const Plan *plan, double *bytes_per_second, snug_error *error) {
    const Graph *graph = plan->request.graph;
    ReadSource source = {ledger, reader, checkpoint, &(uint64_t){0}, NULL};
    ScatterRead scatter;
    *bytes_per_second = 0;
    snug_status status =
        scatter_open(&scatter, &source, plan->memory.regions[REGION_NEURON_READS], error);
    for (uint32_t i = 0, timed = 0;
         status == SNUG_OK && i < graph->op_count && timed < TIMED_NEURON_LAYERS; i++) {
        if (op_neurons(graph, &graph->ops[i]) != NULL) {
            status = time_neuron_layer(&scatter, op_neurons(graph, &graph->ops[i]),
                                       plan->neurons.slots[i], bytes_per_second, error);
            timed++;
        }
    }
    row_buffer_shrink(&scatter.buffer, 0);
    read_source_close(&source);
    return status;
}
