#include "plan/host/neurons.h"

#include "os/file.h"
#include "plan/sizes.h"

/* A small read keeps a disk busy for as long as this many bytes of a large one. */
#define READ_COST_BYTES (32 * KIB)
/* The sector of most disks, for the estimate of what a token reads. */
#define USUAL_ALIGNMENT 512
#define LEAST_NEURONS_IN_FLIGHT 16
#define BEST_NEURONS_IN_FLIGHT 512
#define RATE_HALVINGS 30

static uint32_t matrix_count(const graph_neurons *layer) {
    return 1U + (layer->matrices[NEURON_GATE].rows > 0) + (layer->matrices[NEURON_UP].rows > 0);
}

uint64_t neuron_slot_bytes(const graph_neurons *layer) {
    uint64_t bytes = 0;
    for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
        bytes += layer->matrices[matrix].format.bytes;
    }
    return bytes;
}

uint64_t neuron_read_bytes(const graph_neurons *layer, uint64_t alignment) {
    return neuron_slot_bytes(layer) + 2 * alignment * matrix_count(layer);
}

uint32_t neurons_hotter_than(const graph_neurons *layer, double rate) {
    uint64_t low = 0;
    for (uint64_t high = size_div_up(neurons_count(layer), NEURON_BLOCK); low < high;) {
        const uint64_t middle = (low + high) / 2;
        if (layer->rates[middle] > rate) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return (uint32_t)size_min(low * NEURON_BLOCK, neurons_count(layer));
}

double neurons_expected_from(const graph_neurons *layer, uint32_t rank) {
    double expected = 0;
    for (; rank < neurons_count(layer); rank++) {
        expected += layer->rates[rank / NEURON_BLOCK];
    }
    return expected;
}

static uint32_t host_count(const graph *model, const op *step) {
    return neurons_count(neurons_of(model, step)) - step->neurons.on_device;
}

static uint32_t host_count_above(const graph *model, const op *step, double rate) {
    return (uint32_t)size_sub(neurons_hotter_than(neurons_of(model, step), rate),
                              step->neurons.on_device);
}

void neuron_sizes_add(neuron_sizes *sizes, const graph *model, const op *step) {
    const graph_neurons *layer = neurons_of(model, step);
    const uint64_t slot = neuron_slot_bytes(layer);
    const uint64_t slots = slot * host_count(model, step);
    for (const weight *view = layer->matrices; view < layer->matrices + NEURON_MATRICES; view++) {
        if (view->rows > 0 && step->neurons.on_device == 0) {
            const extent stored = plain_extent(view);
            sizes->mapped_bytes += mapped_bytes(stored.offset, stored.run_bytes);
        }
    }
    sizes->owned_bytes += step->neurons.on_device > 0 ? slots : 0;
    sizes->all_slot_bytes += slots;
    const double even_rate = (double)slot / (double)(slot + READ_COST_BYTES * matrix_count(layer));
    sizes->hot_bytes += slot * host_count_above(model, step, even_rate);
    sizes->table_bytes += ledger_cost((uint64_t)neurons_count(layer) * NEURON_TABLE_BYTES);
    const uint64_t least = neuron_read_bytes(layer, OS_DIRECT_ALIGNMENT) * LEAST_NEURONS_IN_FLIGHT +
                           OS_DIRECT_ALIGNMENT;
    const uint64_t best = neuron_read_bytes(layer, USUAL_ALIGNMENT) * 2 * BEST_NEURONS_IN_FLIGHT;
    sizes->least_read_bytes = size_max(sizes->least_read_bytes, least);
    sizes->best_read_bytes =
        size_max(sizes->best_read_bytes, size_max(least, size_min(best, slots / 2)));
    sizes->layers++;
}

/* Returns the bytes of the slots. */
static uint64_t keep_above(plan *made, double rate) {
    const graph *model = made->request.model;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < model->op_count; i++) {
        const op *step = &model->ops[i];
        if (step->kind == OP_NEURONS) {
            made->neurons.slots[i] = host_count_above(model, step, rate);
            bytes += made->neurons.slots[i] * neuron_slot_bytes(neurons_of(model, step));
        }
    }
    return bytes;
}

/* Neurons of equal rate may be more than fit, so the layers take turns at the rest of the room. */
static uint64_t fill_up(plan *made, uint64_t kept, uint64_t room) {
    const graph *model = made->request.model;
    for (uint64_t before = SIZE_HUGE; before != kept;) {
        before = kept;
        for (uint32_t i = 0; i < model->op_count; i++) {
            const op *step = &model->ops[i];
            if (step->kind == OP_NEURONS) {
                const uint64_t slot = neuron_slot_bytes(neurons_of(model, step));
                const uint64_t more = size_min(
                    size_min(host_count(model, step) - made->neurons.slots[i], NEURON_BLOCK),
                    (room - kept) / slot);
                made->neurons.slots[i] += (uint32_t)more;
                kept += more * slot;
            }
        }
    }
    return kept;
}

static void add_up(plan *made) {
    const graph *model = made->request.model;
    neuron_plan *neurons = &made->neurons;
    for (uint32_t i = 0; i < model->op_count; i++) {
        const op *step = &model->ops[i];
        if (step->kind != OP_NEURONS) {
            continue;
        }
        const graph_neurons *layer = neurons_of(model, step);
        const double misses =
            neurons_expected_from(layer, step->neurons.on_device + neurons->slots[i]);
        const uint64_t bytes = neuron_read_bytes(layer, USUAL_ALIGNMENT / 2);
        neurons->bytes_per_token += (uint64_t)(misses * (double)bytes);
        neurons->layers++;
        neurons->count += host_count(model, step);
        neurons->slot_count += neurons->slots[i];
    }
}

void neurons_keep_all(plan *made) {
    (void)keep_above(made, -1);
    add_up(made);
}

uint64_t neurons_keep_hottest(plan *made, uint64_t room) {
    double too_low = 0;
    double fitting = 1;
    for (int i = 0; i < RATE_HALVINGS; i++) {
        const double rate = (too_low + fitting) / 2;
        *(keep_above(made, rate) <= room ? &fitting : &too_low) = rate;
    }
    const uint64_t kept = fill_up(made, keep_above(made, fitting), room);
    made->neurons.on_demand = true;
    add_up(made);
    return kept;
}
