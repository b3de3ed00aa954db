#include "weights/neuron_timing.h"

#include "base/size.h"
#include "os/thread.h"
#include "plan/host/neurons.h"
#include "weights/region.h"
#include "weights/scattered_rows.h"

#include <math.h>

#define TIMED_LAYERS 4

/* Reads as many rows, evenly spread, as a token would miss in one layer. */
static snug_status time_layer(ScatteredReader *reader, const GraphNeurons *layer, uint32_t slots,
                              double *bytes_per_second, snug_error *error) {
    const uint64_t each = neuron_read_bytes(layer, scattered_alignment(reader));
    const uint64_t count = size_min((uint64_t)neurons_expected_from(layer, slots) + 1,
                                    scattered_capacity(reader) / each);
    const uint64_t before = scattered_read_bytes(reader);
    const double started = os_seconds();
    scattered_begin(reader, scattered_capacity(reader));
    for (const Weight *weight = layer->matrices; weight < layer->matrices + NEURON_MATRICES;
         weight++) {
        for (uint64_t i = 0; weight->rows > 0 && i < count; i++) {
            (void)scattered_request(reader, weight, (uint32_t)(i * weight->rows / count));
        }
    }
    TRY(scattered_finish(reader, error));
    const double rate = (double)(scattered_read_bytes(reader) - before) / (os_seconds() - started);
    *bytes_per_second = fmax(*bytes_per_second, rate);
    return SNUG_OK;
}

snug_status neuron_time_disk(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                             double *bytes_per_second, snug_error *error) {
    const Graph *graph = plan->request.graph;
    uint8_t *memory;
    ScatteredReader *reader;
    TRY(region_alloc(ledger, plan, REGION_NEURON_READS, &memory, error));
    snug_status status = scattered_create(
        ledger, checkpoint, memory, plan->memory.regions[REGION_NEURON_READS], &reader, error);
    *bytes_per_second = 0;
    for (uint32_t i = 0, timed = 0;
         status == SNUG_OK && i < graph->op_count && timed < TIMED_LAYERS; i++) {
        if (graph->ops[i].kind == OP_NEURONS) {
            status = time_layer(reader, neurons_of(graph, &graph->ops[i]), plan->neurons.slots[i],
                                bytes_per_second, error);
            timed++;
        }
    }
    scattered_destroy(reader);
    ledger_free(memory);
    return status;
}
