#include "plan/host/neurons.h"

#include "os/file.h"
#include "plan/sizes.h"

/* A small read keeps a disk busy for as long as this many bytes of a large one. */
#define READ_COST_BYTES (32 * KIB)
/* The estimate of what a token reads assumes this sector size, which most disks have. */
#define USUAL_ALIGNMENT 512
#define MIN_NEURONS_IN_FLIGHT 16
#define BEST_NEURONS_IN_FLIGHT 512
#define BISECTION_STEPS 30

static uint32_t matrix_count(const GraphNeurons *layer) {
    return 1U + (layer->matrices[NEURON_GATE].rows > 0) + (layer->matrices[NEURON_UP].rows > 0);
}

/* The bytes of all rows of one neuron. */
static uint64_t neuron_slot_bytes(const GraphNeurons *layer) {
    uint64_t bytes = 0;
    for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
        bytes += layer->matrices[matrix].format.bytes;
    }
    return bytes;
}

/* The memory for caching `slots` of a layer's neurons, in whole pages for each matrix. */
static uint64_t layer_bytes(const GraphNeurons *layer, uint32_t slots) {
    uint64_t bytes = 0;
    for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
        bytes += mapped_bytes(0, slots * layer->matrices[matrix].format.bytes);
    }
    return bytes;
}

uint64_t neuron_read_bytes(const GraphNeurons *layer, uint64_t alignment) {
    return neuron_slot_bytes(layer) + 2 * alignment * matrix_count(layer);
}

uint32_t neurons_hotter_than(const GraphNeurons *layer, double rate) {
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

double neurons_expected_from(const GraphNeurons *layer, uint32_t rank) {
    double expected = 0;
    for (; rank < neurons_count(layer); rank++) {
        expected += layer->rates[rank / NEURON_BLOCK];
    }
    return expected;
}

static uint32_t host_count(const Graph *graph, const Op *op) {
    return neurons_count(op_neurons(graph, op)) - op->neurons.on_device;
}

static uint32_t host_count_above(const Graph *graph, const Op *op, double rate) {
    return (uint32_t)size_sub(neurons_hotter_than(op_neurons(graph, op), rate),
                              op->neurons.on_device);
}

void neuron_sizes_add(NeuronSizes *sizes, const Graph *graph, const Op *op) {
    const GraphNeurons *layer = op_neurons(graph, op);
    const uint64_t slot = neuron_slot_bytes(layer);
    const uint64_t slots = slot * host_count(graph, op);
    for (size_t i = 0; i < NEURON_MATRICES && op->neurons.on_device == 0; i++) {
        const Weight *weight = &layer->matrices[i];
        sizes->mapped_bytes += weight->rows > 0 ? plain_mapped_bytes(weight) : 0;
    }
    sizes->owned_bytes += op->neurons.on_device > 0 ? layer_bytes(layer, host_count(graph, op)) : 0;
    sizes->all_slot_bytes += slots;
    /* A neuron that fires at this rate costs as much disk time as streaming its bytes would. */
    const double break_even_rate =
        (double)slot / (double)(slot + READ_COST_BYTES * matrix_count(layer));
    sizes->hot_bytes += slot * host_count_above(graph, op, break_even_rate);
    sizes->table_bytes += ledger_cost((uint64_t)neurons_count(layer) * POLICY_ENTRY_BYTES);
    const uint64_t least =
        neuron_read_bytes(layer, OS_DIRECT_ALIGNMENT) * MIN_NEURONS_IN_FLIGHT + OS_DIRECT_ALIGNMENT;
    const uint64_t best = neuron_read_bytes(layer, USUAL_ALIGNMENT) * 2 * BEST_NEURONS_IN_FLIGHT;
    sizes->least_read_bytes = size_max(sizes->least_read_bytes, least);
    sizes->best_read_bytes =
        size_max(sizes->best_read_bytes, size_max(least, size_min(best, slots / 2)));
    sizes->layers++;
}

/* Gives slots to the neurons that fire more often than `rate`, and returns the bytes taken. */
static uint64_t keep_above(Plan *plan, double rate) {
    const Graph *graph = plan->request.graph;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        if (op_neurons(graph, op) != NULL) {
            plan->neurons.slots[i] = host_count_above(graph, op, rate);
            bytes += layer_bytes(op_neurons(graph, op), plan->neurons.slots[i]);
        }
    }
    return bytes;
}

/* Caches up to NEURON_BLOCK more neurons of an op, within `*room` bytes. Returns false if none. */
static bool add_block(Plan *plan, uint32_t op_index, uint64_t *room) {
    const Graph *graph = plan->request.graph;
    const Op *op = &graph->ops[op_index];
    const GraphNeurons *layer = op_neurons(graph, op);
    const uint32_t before = plan->neurons.slots[op_index];
    const uint64_t allowed = size_add(layer_bytes(layer, before), *room);
    uint32_t slots = (uint32_t)size_min(before + NEURON_BLOCK, host_count(graph, op));
    while (layer_bytes(layer, slots) > allowed) {
        slots--;
    }
    plan->neurons.slots[op_index] = slots;
    *room = allowed - layer_bytes(layer, slots);
    return slots > before;
}

static void sum_layers(Plan *plan) {
    const Graph *graph = plan->request.graph;
    SlotPlan *neurons = &plan->neurons;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        if (op_neurons(graph, op) == NULL) {
            continue;
        }
        const GraphNeurons *layer = op_neurons(graph, op);
        const double misses =
            neurons_expected_from(layer, op->neurons.on_device + neurons->slots[i]);
        const uint64_t bytes = neuron_read_bytes(layer, USUAL_ALIGNMENT / 2);
        neurons->bytes_per_token += (uint64_t)(misses * (double)bytes);
        neurons->layers++;
        neurons->count += host_count(graph, op);
        neurons->slot_count += neurons->slots[i];
    }
}

uint64_t neurons_keep_hottest(Plan *plan, uint64_t room) {
    double too_low = 0;
    double fitting = 1;
    for (int i = 0; i < BISECTION_STEPS; i++) {
        const double rate = (too_low + fitting) / 2;
        *(keep_above(plan, rate) <= room ? &fitting : &too_low) = rate;
    }
    /* The neurons with the next lower rate may not all fit, so layers take turns adding blocks. */
    const Graph *graph = plan->request.graph;
    uint64_t left = room - keep_above(plan, fitting);
    for (bool added = true; added;) {
        added = false;
        for (uint32_t i = 0; i < graph->op_count; i++) {
            added |= op_neurons(graph, &graph->ops[i]) != NULL && add_block(plan, i, &left);
        }
    }
    sum_layers(plan);
    plan->neurons.on_demand = plan->neurons.layers > 0 && room != SIZE_HUGE;
    return room - left;
}
