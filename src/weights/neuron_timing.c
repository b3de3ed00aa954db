#include "weights/neuron_timing.h"

#include "base/size.h"
#include "os/thread.h"
#include "plan/host/neurons.h"
#include "weights/region.h"
#include "weights/scattered_rows.h"

#include <math.h>

#define TIMED_LAYERS 4

/* Reads as many rows, evenly spread, as a token would miss in one layer. */
static snug_status time_layer(scattered_reader *reader, const graph_neurons *layer, uint32_t slots,
                              double *bytes_per_second, snug_error *error) {
    const uint64_t each = neuron_read_bytes(layer, scattered_alignment(reader));
    const uint64_t count = size_min((uint64_t)neurons_expected_from(layer, slots) + 1,
                                    scattered_capacity(reader) / each);
    const uint64_t before = scattered_read_bytes(reader);
    const double started = os_seconds();
    scattered_begin(reader, scattered_capacity(reader));
    for (const weight *view = layer->matrices; view < layer->matrices + NEURON_MATRICES; view++) {
        for (uint64_t i = 0; view->rows > 0 && i < count; i++) {
            (void)scattered_request(reader, view, (uint32_t)(i * view->rows / count));
        }
    }
    TRY(scattered_finish(reader, error));
    const double rate = (double)(scattered_read_bytes(reader) - before) / (os_seconds() - started);
    *bytes_per_second = fmax(*bytes_per_second, rate);
    return SNUG_OK;
}

snug_status neuron_time_disk(ledger *book, const checkpoint *source, const plan *chosen,
                             double *bytes_per_second, snug_error *error) {
    const graph *model = chosen->request.model;
    uint8_t *memory;
    scattered_reader *reader;
    TRY(region_alloc(book, chosen, REGION_NEURON_READS, &memory, error));
    snug_status status = scattered_create(
        book, source, memory, chosen->memory.regions[REGION_NEURON_READS], &reader, error);
    *bytes_per_second = 0;
    for (uint32_t i = 0, timed = 0;
         status == SNUG_OK && i < model->op_count && timed < TIMED_LAYERS; i++) {
        if (model->ops[i].kind == OP_NEURONS) {
            status = time_layer(reader, neurons_of(model, &model->ops[i]), chosen->neurons.slots[i],
                                bytes_per_second, error);
            timed++;
        }
    }
    scattered_destroy(reader);
    ledger_free(memory);
    return status;
}
