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

static uint32_t matrix_count(const GraphNeurons *layer) {
    return 1U + (layer->matrices[NEURON_GATE].rows > 0) + (layer->matrices[NEURON_UP].rows > 0);
}

uint64_t neuron_slot_bytes(const GraphNeurons *layer) {
    uint64_t bytes = 0;
    for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
        bytes += layer->matrices[matrix].format.bytes;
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
    return neurons_count(neurons_of(graph, op)) - op->neurons.on_device;
}

static uint32_t host_count_above(const Graph *graph, const Op *op, double rate) {
    return (uint32_t)size_sub(neurons_hotter_than(neurons_of(graph, op), rate),
                              op->neurons.on_device);
}

void neuron_sizes_add(NeuronSizes *sizes, const Graph *graph, const Op *op) {
    const GraphNeurons *layer = neurons_of(graph, op);
    const uint64_t slot = neuron_slot_bytes(layer);
    const uint64_t slots = slot * host_count(graph, op);
    for (const Weight *weight = layer->matrices; weight < layer->matrices + NEURON_MATRICES;
         weight++) {
        if (weight->rows > 0 && op->neurons.on_device == 0) {
            const Extent stored = plain_extent(weight);
            sizes->mapped_bytes += mapped_bytes(stored.offset, stored.run_bytes);
        }
    }
    sizes->owned_bytes += op->neurons.on_device > 0 ? slots : 0;
    sizes->all_slot_bytes += slots;
    const double even_rate = (double)slot / (double)(slot + READ_COST_BYTES * matrix_count(layer));
    sizes->hot_bytes += slot * host_count_above(graph, op, even_rate);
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
static uint64_t keep_above(Plan *plan, double rate) {
    const Graph *graph = plan->request.graph;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        if (op->kind == OP_NEURONS) {
            plan->neurons.slots[i] = host_count_above(graph, op, rate);
            bytes += plan->neurons.slots[i] * neuron_slot_bytes(neurons_of(graph, op));
        }
    }
    return bytes;
}

/* Neurons of equal rate may be more than fit, so the layers take turns at the rest of the room. */
static uint64_t fill_up(Plan *plan, uint64_t kept, uint64_t room) {
    const Graph *graph = plan->request.graph;
    for (uint64_t before = SIZE_HUGE; before != kept;) {
        before = kept;
        for (uint32_t i = 0; i < graph->op_count; i++) {
            const Op *op = &graph->ops[i];
            if (op->kind == OP_NEURONS) {
                const uint64_t slot = neuron_slot_bytes(neurons_of(graph, op));
                const uint64_t more =
                    size_min(size_min(host_count(graph, op) - plan->neurons.slots[i], NEURON_BLOCK),
                             (room - kept) / slot);
                plan->neurons.slots[i] += (uint32_t)more;
                kept += more * slot;
            }
        }
    }
    return kept;
}

static void add_up(Plan *plan) {
    const Graph *graph = plan->request.graph;
    NeuronPlan *neurons = &plan->neurons;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        if (op->kind != OP_NEURONS) {
            continue;
        }
        const GraphNeurons *layer = neurons_of(graph, op);
        const double misses =
            neurons_expected_from(layer, op->neurons.on_device + neurons->slots[i]);
        const uint64_t bytes = neuron_read_bytes(layer, USUAL_ALIGNMENT / 2);
        neurons->bytes_per_token += (uint64_t)(misses * (double)bytes);
        neurons->layers++;
        neurons->count += host_count(graph, op);
        neurons->slot_count += neurons->slots[i];
    }
}

void neurons_keep_all(Plan *plan) {
    (void)keep_above(plan, -1);
    add_up(plan);
}

uint64_t neurons_keep_hottest(Plan *plan, uint64_t room) {
    double too_low = 0;
    double fitting = 1;
    for (int i = 0; i < RATE_HALVINGS; i++) {
        const double rate = (too_low + fitting) / 2;
        *(keep_above(plan, rate) <= room ? &fitting : &too_low) = rate;
    }
    const uint64_t kept = fill_up(plan, keep_above(plan, fitting), room);
    plan->neurons.on_demand = true;
    add_up(plan);
    return kept;
}
