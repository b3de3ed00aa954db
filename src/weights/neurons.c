/* Delivers the neurons of a sparse layer. The slots start with the hottest neurons by the model's
 * statistics, and then follow the neurons that really fire. */
#include "weights/store_parts.h"

#include "base/size.h"

#include <math.h>
#include <string.h>

/* This entry in `slot_of` marks a neuron that a device computes. */
#define ON_DEVICE (NO_SLOT - 1)
/* The model's firing statistics count as this many passes. Scores halve at the same interval. */
#define REMEMBERED_PASSES 256
#define LOADED_AT_ONCE 256

/* A layer has too many slots to search them all for each miss. The margin keeps neurons that fire
 * about equally often from trading places by chance. */
static const EvictionRule NEURON_EVICTION = {9, 1.25F};

/* The most bytes of the read buffer, `store->scatter`, that one neuron's rows take. */
static uint64_t bytes_to_read(const WeightStore *store, const CachedLayer *layer) {
    return neuron_read_bytes(op_neurons(store->graph, layer->op), store->scatter.alignment);
}

/* The most neurons to read at once. Half of the scatter buffer is left for gaps between rows. */
static uint32_t max_in_flight(const WeightStore *store, const CachedLayer *layer) {
    return (uint32_t)(store->scatter.buffer.bytes / 2 / bytes_to_read(store, layer));
}

/* ---- Resizing ---- */

void neurons_seed_policy(const GraphNeurons *neurons, CachedLayer *layer) {
    for (uint32_t rank = 0; rank < neurons_count(neurons); rank++) {
        const uint32_t id = neurons_id_at(neurons, rank);
        if (rank < layer->op->neurons.on_device) {
            layer->policy.slot_of[id] = ON_DEVICE;
        } else if (neurons->order != NULL) {
            layer->policy.scores[id] =
                floorf(neurons->rates[rank / NEURON_BLOCK] * REMEMBERED_PASSES);
        }
    }
}

/* Reads one matrix's rows for the slots from `first` on. */
static snug_status fill_slots(WeightStore *store, const CachedLayer *layer, size_t matrix,
                              uint32_t first, snug_error *error) {
    const Weight *weight = &op_neurons(store->graph, layer->op)->matrices[matrix];
    const uint32_t step = (uint32_t)size_min(max_in_flight(store, layer), LOADED_AT_ONCE);
    for (; weight->rows > 0 && first < layer->policy.filled; first += step) {
        const uint32_t count = (uint32_t)size_min(layer->policy.filled - first, step);
        const uint8_t *rows[LOADED_AT_ONCE];
        scatter_begin(&store->scatter, count * bytes_to_read(store, layer));
        for (uint32_t i = 0; i < count; i++) {
            rows[i] = scatter_add(&store->scatter, weight, layer->policy.occupants[first + i]);
        }
        TRY(scatter_wait(&store->scatter, error));
        TRY(store_check_shed(store, error));
        for (uint32_t i = 0; i < count; i++) {
            memcpy(layer_slot(layer, matrix, first + i), rows[i], weight->format.bytes);
        }
    }
    return SNUG_OK;
}

snug_status neurons_load(WeightStore *store, CachedLayer *layer, snug_error *error) {
    const uint32_t first = layer->policy.filled;
    frequency_fill(&layer->policy, op_neurons(store->graph, layer->op)->order);
    for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
        TRY(fill_slots(store, layer, matrix, first, error));
    }
    return SNUG_OK;
}

/* ---- Passes ---- */

/* Lists in `run->ids` the next selected neurons: up to NEURON_WAVE, or what can be read at once. */
static void list_wave(const WeightStore *store, const CachedLayer *layer, NeuronScan *scan) {
    NeuronsRun *run = scan->run;
    const FrequencyPolicy *policy = &layer->policy;
    const uint32_t end = neurons_count(run->layer);
    const uint32_t max_missing = layer->mapped ? 1 : max_in_flight(store, layer);
    uint32_t id = scan->next, count = 0, missing = 0;
    for (; id < end && count < NEURON_WAVE && missing < max_missing; id++) {
        run->ids[count] = id;
        if (layer->mapped) {
            count += run->selected[id];
        } else if (run->selected[id] && policy->slot_of[id] != ON_DEVICE) {
            policy->scores[id]++;
            missing += policy->slot_of[id] == NO_SLOT;
            count++;
        }
    }
    scan->next = id;
    scan->missing = missing;
    run->wave_count = count;
}

/* Sets the run's row pointers for one matrix. Up and down rows are read only for firing neurons. */
static void locate_rows(WeightStore *store, const CachedLayer *layer, const NeuronsRun *run,
                        size_t matrix) {
    const Weight *weight = &run->layer->matrices[matrix];
    for (uint32_t i = 0; weight->rows > 0 && i < run->wave_count; i++) {
        const uint32_t id = run->ids[i];
        const uint32_t slot = layer->mapped ? id : layer->policy.slot_of[id];
        if (slot != NO_SLOT) {
            run->rows[matrix][i] = layer_slot(layer, matrix, slot);
        } else if (matrix == NEURON_GATE || run->firing[i]) {
            run->rows[matrix][i] = scatter_add(&store->scatter, weight, id);
        }
    }
}

snug_status weight_store_acquire_gates(WeightStore *store, NeuronScan *scan, snug_error *error) {
    const CachedLayer *layer = store_find_layer(store, scan->op);
    list_wave(store, layer, scan);
    scatter_begin(&store->scatter, scan->missing * bytes_to_read(store, layer));
    locate_rows(store, layer, scan->run, NEURON_GATE);
    return scatter_wait(&store->scatter, error);
}

snug_status weight_store_acquire_firing(WeightStore *store, NeuronScan *scan, snug_error *error) {
    const CachedLayer *layer = store_find_layer(store, scan->op);
    locate_rows(store, layer, scan->run, NEURON_UP);
    locate_rows(store, layer, scan->run, NEURON_DOWN);
    return scatter_wait(&store->scatter, error);
}

/* Copies the neurons that were just read into the slots that the policy grants them. */
static void admit_misses(CachedLayer *layer, const NeuronsRun *run) {
    /* The misses are listed first, because a neuron that is evicted below has not been read. */
    uint32_t misses[NEURON_WAVE];
    uint32_t count = 0;
    for (uint32_t i = 0; i < run->wave_count; i++) {
        if (run->firing[i] && layer->policy.slot_of[run->ids[i]] == NO_SLOT) {
            misses[count++] = i;
        }
    }
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t slot =
            frequency_admit(&layer->policy, run->ids[misses[i]], NEURON_EVICTION, NULL);
        for (size_t matrix = 0; slot != NO_SLOT && matrix < NEURON_MATRICES; matrix++) {
            if (layer->slot_bytes[matrix] > 0) {
                memcpy(layer_slot(layer, matrix, slot), run->rows[matrix][misses[i]],
                       layer->slot_bytes[matrix]);
            }
        }
    }
}

void weight_store_release_neurons(WeightStore *store, const NeuronScan *scan) {
    CachedLayer *layer = store_find_layer(store, scan->op);
    if (scan->missing > 0) {
        admit_misses(layer, scan->run);
    }
    if (scan->next == neurons_count(scan->run->layer) && ++layer->passes % REMEMBERED_PASSES == 0) {
        frequency_decay(&layer->policy, 0.5F);
    }
}
