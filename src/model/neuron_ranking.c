/* Orders each layer's neurons by how often they fire. */
#include "base/size.h"
#include "format/torch/firing_counts.h"
#include "model/model.h"

#include <math.h>
#include <stdlib.h>

#define ADVICE                                                                                     \
    "copy activation/ from the model's repository, or make it by running `snug sparsify` on "      \
    "the original checkpoint"
/* Without statistics, this fraction of the neurons is assumed to fire on every token, and the rates
 * of the rest to fall as 1 / rank. About a tenth then fire, skewed as in trained models. */
#define TYPICAL_ALWAYS_ON 0.02F

typedef struct CountedNeuron {
    float count;
    uint32_t id;
} CountedNeuron;

static int compare_hottest_first(const void *a, const void *b) {
    const CountedNeuron *one = a, *other = b;
    if (one->count != other->count) {
        return one->count > other->count ? -1 : 1;
    }
    return (one->id > other->id) - (one->id < other->id);
}

static uint32_t block_count(const GraphNeurons *layer) {
    return (uint32_t)size_div_up(neurons_count(layer), NEURON_BLOCK);
}

typedef struct Ranking {
    Graph *graph;
    float *counts; /* `counts` and `sorted` hold one layer at a time */
    CountedNeuron *sorted;
    float *rates; /* a rate for each block of neurons of every layer */
    float highest;
} Ranking;

/* Sorts a layer's neurons, and puts each block's mean firing count in `ranking->rates`. */
static bool rank_layer(Ranking *ranking, uint32_t index) {
    GraphNeurons *layer = &ranking->graph->neurons[index];
    const uint32_t count = neurons_count(layer);
    uint32_t *order = arena_alloc(&ranking->graph->arena, count * sizeof *order);
    for (uint32_t id = 0; id < count; id++) {
        ranking->sorted[id] = (CountedNeuron){ranking->counts[id], id};
    }
    qsort(ranking->sorted, count, sizeof *ranking->sorted, compare_hottest_first);
    float *rates = ranking->rates + (size_t)index * block_count(layer);
    for (uint32_t rank = 0; order && rank < count; rank++) {
        order[rank] = ranking->sorted[rank].id;
        rates[rank / NEURON_BLOCK] += ranking->sorted[rank].count / NEURON_BLOCK;
    }
    ranking->highest = fmaxf(ranking->highest, ranking->sorted[0].count);
    layer->order = order;
    return order != NULL;
}

static snug_status rank_layers(Ranking *ranking, const Checkpoint *checkpoint, snug_error *error) {
    Ledger *ledger = ranking->graph->arena.ledger;
    for (uint32_t i = 0; i < ranking->graph->layers; i++) {
        bool found;
        TRY(firing_counts_read(ledger, checkpoint, i, neurons_count(ranking->graph->neurons),
                               ranking->counts, &found, error));
        if (!found) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "there is no activation/activation_%u.pt beside the model", i);
        }
        if (!rank_layer(ranking, i)) {
            return FAIL_MEMORY(ledger, "the neurons' statistics", error);
        }
    }
    return ranking->highest > 0 ? SNUG_OK
                                : FAIL(error, SNUG_BAD_MODEL, "every count in activation/ is 0");
}

/* Sets firing rates. The statistics do not say how many tokens were counted, so the highest count
 * stands in for that number: some neuron fires on nearly every token. */
static void set_rates(const Ranking *ranking, bool measured) {
    const uint32_t blocks = block_count(ranking->graph->neurons);
    for (uint32_t i = 0; i < ranking->graph->layers; i++) {
        float *rates = ranking->rates + (size_t)i * blocks;
        for (uint32_t block = 0; block < blocks; block++) {
            const float typical = TYPICAL_ALWAYS_ON * (float)blocks / ((float)block + 0.5F);
            rates[block] = fminf(measured ? rates[block] / ranking->highest : typical, 1);
        }
        ranking->graph->neurons[i].rates = rates;
        ranking->graph->neurons[i].order = measured ? ranking->graph->neurons[i].order : NULL;
    }
}

snug_status model_rank_neurons(const Checkpoint *checkpoint, Graph *graph, snug_error *note,
                               snug_error *error) {
    if (!graph->neurons) {
        return SNUG_OK;
    }
    Ledger *ledger = graph->arena.ledger;
    const uint64_t count = neurons_count(graph->neurons);
    Ranking ranking = {graph, ledger_alloc(ledger, count * sizeof *ranking.counts),
                       ledger_alloc(ledger, count * sizeof *ranking.sorted),
                       arena_alloc(&graph->arena, sizeof *ranking.rates * graph->layers *
                                                      block_count(graph->neurons)),
                       0};
    snug_error cause;
    const bool ready = ranking.counts && ranking.sorted && ranking.rates;
    const snug_status status = ready ? rank_layers(&ranking, checkpoint, &cause) : SNUG_NO_FIT;
    ledger_free(ranking.counts);
    ledger_free(ranking.sorted);
    if (status == SNUG_NO_FIT) {
        return FAIL_MEMORY(ledger, "the neurons' statistics", error);
    }
    /* Statistics change the speed and never the answers, so the model runs without them. */
    if (status != SNUG_OK) {
        error_set(note, SNUG_OK, "neurons are placed without statistics (%.700s); " ADVICE,
                  cause.message);
    }
    set_rates(&ranking, status == SNUG_OK);
    return SNUG_OK;
}
