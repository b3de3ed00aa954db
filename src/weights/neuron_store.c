#include "weights/neuron_store.h"

#include "plan/host/neurons.h"
#include "plan/sizes.h"
#include "weights/region.h"
#include "weights/scattered_rows.h"

#include <string.h>

#define ON_DISK UINT32_MAX
#define ON_DEVICE (UINT32_MAX - 1)
/* Statistics weigh as much as this many passes, and the counts are halved after as many. */
#define REMEMBERED_PASSES 256
/* A neuron from the disk may replace the least used of this many. */
#define VICTIM_CHOICES 8
#define LOADED_AT_ONCE 256

typedef struct HeldLayer {
    const GraphNeurons *neurons;
    const uint8_t *mapped[NEURON_MATRICES];
    /* The rest is for a layer that is not mapped. */
    uint8_t *slots;
    uint32_t *slot_of;   /* for each neuron */
    uint32_t *occupants; /* of each slot */
    uint16_t *uses;      /* for each neuron, the recent passes that wanted it */
    uint32_t slot_count, next_victim, passes;
} HeldLayer;

_Static_assert(2 * sizeof(uint32_t) + sizeof(uint16_t) <= NEURON_TABLE_BYTES, "the plan counts it");

struct NeuronStore {
    Ledger *ledger;
    const Checkpoint *checkpoint;
    const Plan *plan;
    uint8_t *slot_memory, *read_memory;
    uint64_t slot_bytes_given;
    ScatteredReader *reader; /* NULL if every layer is mapped */
    HeldLayer layers[];      /* in the order of their ops */
};

snug_status neuron_store_create(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                                NeuronStore **created, snug_error *error) {
    NeuronStore *store = *created =
        ledger_alloc(ledger, sizeof *store + plan->neurons.layers * sizeof(HeldLayer));
    if (store == NULL) {
        return FAIL_MEMORY(ledger, "the table of neurons", error);
    }
    store->ledger = ledger;
    store->checkpoint = checkpoint;
    store->plan = plan;
    TRY(region_alloc(ledger, plan, REGION_NEURONS, &store->slot_memory, error));
    TRY(region_alloc(ledger, plan, REGION_NEURON_READS, &store->read_memory, error));
    return store->read_memory == NULL
               ? SNUG_OK
               : scattered_create(ledger, checkpoint, store->read_memory,
                                  plan->memory.regions[REGION_NEURON_READS], &store->reader, error);
}

void neuron_store_destroy(NeuronStore *store) {
    if (store == NULL) {
        return;
    }
    scattered_destroy(store->reader);
    for (uint32_t i = 0; i < store->plan->neurons.layers; i++) {
        ledger_free(store->layers[i].slot_of);
    }
    ledger_free(store->slot_memory);
    ledger_free(store->read_memory);
    ledger_free(store);
}

uint64_t neuron_store_read_bytes(const NeuronStore *store) {
    return store->reader != NULL ? scattered_read_bytes(store->reader) : 0;
}

/* A layer's own place, or the first free one. */
static HeldLayer *find_layer(NeuronStore *store, const Op *op) {
    const GraphNeurons *neurons = neurons_of(store->plan->request.graph, op);
    HeldLayer *layer = store->layers;
    while (layer->neurons != NULL && layer->neurons != neurons) {
        layer++;
    }
    layer->neurons = neurons;
    return layer;
}

static uint64_t row_bytes(const HeldLayer *layer, size_t matrix) {
    return layer->neurons->matrices[matrix].format.bytes;
}

/* The slots hold one matrix's rows after another's. */
static uint8_t *slot_row(const HeldLayer *layer, size_t matrix, uint32_t slot) {
    uint64_t offset = slot * row_bytes(layer, matrix);
    for (size_t earlier = 0; earlier < matrix; earlier++) {
        offset += layer->slot_count * row_bytes(layer, earlier);
    }
    return layer->slots + offset;
}

static uint64_t bytes_to_read(const NeuronStore *store, const HeldLayer *layer) {
    return neuron_read_bytes(layer->neurons, scattered_alignment(store->reader));
}

/* Half of the memory is left for the gaps between rows. */
static uint32_t most_in_flight(const NeuronStore *store, const HeldLayer *layer) {
    return (uint32_t)(scattered_capacity(store->reader) / 2 / bytes_to_read(store, layer));
}

/* ---- Loading ---- */

static snug_status fill_slots(NeuronStore *store, const HeldLayer *layer, size_t matrix,
                              snug_error *error) {
    const uint32_t step = (uint32_t)size_min(most_in_flight(store, layer), LOADED_AT_ONCE);
    for (uint32_t first = 0; first < layer->slot_count; first += step) {
        const uint32_t count = (uint32_t)size_min(layer->slot_count - first, step);
        const uint8_t *rows[LOADED_AT_ONCE];
        scattered_begin(store->reader, count * bytes_to_read(store, layer));
        for (uint32_t i = 0; i < count; i++) {
            rows[i] = scattered_request(store->reader, &layer->neurons->matrices[matrix],
                                        layer->occupants[first + i]);
        }
        TRY(scattered_finish(store->reader, error));
        for (uint32_t i = 0; i < count; i++) {
            memcpy(slot_row(layer, matrix, first + i), rows[i], row_bytes(layer, matrix));
        }
    }
    return SNUG_OK;
}

/* Slots go by rising id, so that they are read in the file's order. */
static void assign_slots(HeldLayer *layer, uint32_t on_device) {
    const GraphNeurons *neurons = layer->neurons;
    for (uint32_t rank = 0; rank < neurons_count(neurons); rank++) {
        const uint32_t id = neurons_id_at(neurons, rank);
        layer->slot_of[id] = rank < on_device                       ? ON_DEVICE
                             : rank < on_device + layer->slot_count ? 0
                                                                    : ON_DISK;
        if (neurons->order != NULL) {
            layer->uses[id] = (uint16_t)(neurons->rates[rank / NEURON_BLOCK] * REMEMBERED_PASSES);
        }
    }
    for (uint32_t id = 0, slot = 0; id < neurons_count(neurons); id++) {
        if (layer->slot_of[id] == 0) {
            layer->occupants[slot] = id;
            layer->slot_of[id] = slot++;
        }
    }
}

static snug_status make_slots(NeuronStore *store, const Op *op, HeldLayer *layer,
                              snug_error *error) {
    const uint64_t count = neurons_count(layer->neurons);
    layer->slot_of = ledger_alloc(store->ledger, count * NEURON_TABLE_BYTES);
    if (layer->slot_of == NULL) {
        return FAIL_MEMORY(store->ledger, "the table of neurons", error);
    }
    layer->occupants = layer->slot_of + count;
    layer->uses = (uint16_t *)(layer->occupants + count);
    layer->slot_count = store->plan->neurons.slots[op - store->plan->request.graph->ops];
    if (layer->slot_count > 0) {
        layer->slots = store->slot_memory + store->slot_bytes_given;
        store->slot_bytes_given += layer->slot_count * neuron_slot_bytes(layer->neurons);
    }
    assign_slots(layer, op->neurons.on_device);
    return SNUG_OK;
}

snug_status neuron_store_load(NeuronStore *store, const Op *op, Mappings *mapped,
                              snug_error *error) {
    HeldLayer *layer = find_layer(store, op);
    const bool has_slots = store->plan->neurons.on_demand || op->neurons.on_device > 0;
    if (has_slots) {
        TRY(make_slots(store, op, layer, error));
    }
    for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
        const Weight *weight = &layer->neurons->matrices[matrix];
        if (weight->rows > 0 && has_slots) {
            TRY(fill_slots(store, layer, matrix, error));
        } else if (weight->rows > 0) {
            const Extent stored = plain_extent(weight);
            TRY(mappings_add(mapped, store->checkpoint->files[stored.file], stored.offset,
                             stored.run_bytes, &layer->mapped[matrix], error));
        }
    }
    return SNUG_OK;
}

/* ---- Running ---- */

/* Takes the wanted neurons from `*next` on. Returns how many of them are on the disk. */
static uint32_t list_wave(const NeuronStore *store, HeldLayer *layer, NeuronsRun *run,
                          uint32_t *next) {
    const uint32_t end = neurons_count(layer->neurons);
    const uint32_t most_missing = layer->slot_of != NULL ? most_in_flight(store, layer) : 1;
    uint32_t id = *next, count = 0, missing = 0;
    for (; id < end && count < NEURON_WAVE && missing < most_missing; id++) {
        run->ids[count] = id;
        if (layer->slot_of == NULL) {
            count += run->wanted[id];
        } else if (run->wanted[id] && layer->slot_of[id] != ON_DEVICE) {
            layer->uses[id]++;
            missing += layer->slot_of[id] == ON_DISK;
            count++;
        }
    }
    *next = id;
    run->wave_count = count;
    return missing;
}

/* Past the gate, only the rows of neurons that fire are read. */
static void find_rows(NeuronStore *store, const HeldLayer *layer, const NeuronsRun *run,
                      size_t matrix) {
    const Weight *weight = &layer->neurons->matrices[matrix];
    for (uint32_t i = 0; weight->rows > 0 && i < run->wave_count; i++) {
        const uint32_t id = run->ids[i];
        const uint8_t **row = &run->rows[matrix][i];
        if (layer->slot_of == NULL) {
            *row = layer->mapped[matrix] + id * weight->format.bytes;
        } else if (layer->slot_of[id] != ON_DISK) {
            *row = slot_row(layer, matrix, layer->slot_of[id]);
        } else if (matrix == NEURON_GATE || run->firing[i]) {
            *row = scattered_request(store->reader, weight, id);
        }
    }
}

static uint32_t choose_victim(HeldLayer *layer) {
    uint32_t victim = layer->next_victim;
    for (uint32_t i = 0; i < VICTIM_CHOICES; i++) {
        const uint32_t slot = layer->next_victim = (layer->next_victim + 1) % layer->slot_count;
        if (layer->uses[layer->occupants[slot]] < layer->uses[layer->occupants[victim]]) {
            victim = slot;
        }
    }
    return victim;
}

/* A margin keeps neurons that fire about equally often from trading places by chance. */
static void keep_frequent(HeldLayer *layer, const NeuronsRun *run, const uint32_t *missed,
                          uint32_t count) {
    for (const uint32_t *place = missed; place < missed + count; place++) {
        const uint32_t id = run->ids[*place];
        const uint32_t slot = choose_victim(layer);
        const uint32_t uses = layer->uses[layer->occupants[slot]];
        if (layer->uses[id] <= uses + uses / 4) {
            continue;
        }
        for (size_t matrix = 0; matrix < NEURON_MATRICES; matrix++) {
            if (row_bytes(layer, matrix) > 0) {
                memcpy(slot_row(layer, matrix, slot), run->rows[matrix][*place],
                       row_bytes(layer, matrix));
            }
        }
        layer->slot_of[layer->occupants[slot]] = ON_DISK;
        layer->slot_of[id] = slot;
        layer->occupants[slot] = id;
    }
}

static void learn_from_wave(HeldLayer *layer, const NeuronsRun *run) {
    /* Listed first, since a neuron that loses its slot below was not read. */
    uint32_t missed[NEURON_WAVE];
    uint32_t count = 0;
    for (uint32_t i = 0; layer->slot_count > 0 && i < run->wave_count; i++) {
        missed[count] = i;
        count += run->firing[i] && layer->slot_of[run->ids[i]] == ON_DISK;
    }
    keep_frequent(layer, run, missed, count);
}

static snug_status run_wave(NeuronStore *store, HeldLayer *layer, const NeuronsRun *run,
                            uint32_t missing, snug_error *error) {
    if (missing > 0) {
        scattered_begin(store->reader, missing * bytes_to_read(store, layer));
    }
    find_rows(store, layer, run, NEURON_GATE);
    TRY(missing > 0 ? scattered_finish(store->reader, error) : SNUG_OK);
    cpu_neurons_fire(run);
    find_rows(store, layer, run, NEURON_UP);
    find_rows(store, layer, run, NEURON_DOWN);
    TRY(missing > 0 ? scattered_finish(store->reader, error) : SNUG_OK);
    cpu_neurons_add(run);
    if (missing > 0) {
        learn_from_wave(layer, run);
    }
    return SNUG_OK;
}

snug_status neuron_store_run(NeuronStore *store, const Op *op, NeuronsRun *run, snug_error *error) {
    HeldLayer *layer = find_layer(store, op);
    const uint32_t count = neurons_count(layer->neurons);
    cpu_neurons_begin(run);
    for (uint32_t next = 0; next < count;) {
        const uint32_t missing = list_wave(store, layer, run, &next);
        TRY(run_wave(store, layer, run, missing, error));
    }
    if (layer->uses != NULL && ++layer->passes % REMEMBERED_PASSES == 0) {
        for (uint32_t id = 0; id < count; id++) {
            layer->uses[id] /= 2;
        }
    }
    return SNUG_OK;
}
