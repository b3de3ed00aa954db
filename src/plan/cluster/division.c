#include "plan/cluster/division.h"

#include "base/size.h"
#include "plan/host/ladder.h"

#include <math.h>

typedef struct LayerCost {
    uint64_t weight_bytes, cache_bytes; /* of all layers before this one */
    uint64_t working_bytes;             /* that a runtime with this layer needs once */
} LayerCost;

/* Compared in this order. */
typedef struct Burden {
    double excess;   /* of what cannot be streamed; squared, so that a lack is shared out */
    double streamed; /* bytes past the room, of weights */
    double imbalance;
} Burden;

typedef struct Choice {
    Burden total; /* of the best stages that end before a layer */
    uint32_t first_layer;
} Choice;

typedef struct Divider {
    Ledger *ledger;
    const LayerCuts *cuts;
    const StageOffer *offers;
    uint32_t stages, context;
    LayerCost *costs;
    Choice *choices; /* a row for each place */
} Divider;

static bool measure_layer(const Divider *divider, const PlanRequest *request, uint32_t layer) {
    Arena arena = {.ledger = divider->ledger};
    Graph share;
    Sizer sizer = {0};
    PlanRequest alone = *request;
    alone.graph = &share;
    alone.cotenant = NULL;
    alone.held_bytes = alone.token_bytes = alone.earlier_peak = 0;
    const bool made = share_make(&arena, divider->cuts, layer, layer + 1, &share) &&
                      sizer_init(&sizer, divider->ledger, &alone);
    if (made) {
        const Footprint footprint =
            footprint_resident(&sizer, &alone, shape_of(request, divider->context, LEAST_BATCH));
        LayerCost *cost = &divider->costs[layer];
        cost->working_bytes = footprint.peak_bytes - footprint.use.weights - footprint.use.cache;
        cost[1].weight_bytes = size_add(cost->weight_bytes, footprint.use.weights);
        cost[1].cache_bytes = size_add(cost->cache_bytes, footprint.use.cache);
    }
    sizer_release(&sizer);
    arena_release(&arena);
    return made;
}

static Burden burden_of(const Divider *divider, uint32_t place, uint32_t first, uint32_t end) {
    const StageOffer *offer = &divider->offers[place];
    const LayerCost *costs = divider->costs;
    const uint64_t working = size_max(costs[first].working_bytes, costs[end - 1].working_bytes);
    const double fixed = (double)(costs[end].cache_bytes - costs[first].cache_bytes) +
                         (double)working + (double)offer->token_bytes * divider->context;
    const double left = (double)offer->room_bytes - fixed;
    const double weights = (double)(costs[end].weight_bytes - costs[first].weight_bytes);
    const double layers = end - first;
    return (Burden){left < 0 ? left * left : 0, fmax(weights - fmax(left, 0), 0),
                    layers * layers / offer->speed};
}

static bool is_lighter(Burden a, Burden b) {
    /* Which layer is a little larger must not outweigh the balance of a cluster that streams. */
    const double tolerance = fmin(a.streamed, b.streamed) / 100;
    if (a.excess != b.excess) {
        return a.excess < b.excess;
    }
    return fabs(a.streamed - b.streamed) > tolerance ? a.streamed < b.streamed
                                                     : a.imbalance < b.imbalance;
}

static Choice *choice_at(const Divider *divider, uint32_t place, uint32_t end) {
    return &divider->choices[(size_t)place * (divider->cuts->layers + 1) + end];
}

static void choose_start(const Divider *divider, uint32_t place, uint32_t end) {
    Choice best = {.total = {.excess = INFINITY}};
    for (uint32_t first = place; first < (place == 0 ? 1 : end); first++) {
        const Burden before =
            place == 0 ? (Burden){0} : choice_at(divider, place - 1, first)->total;
        const Burden own = burden_of(divider, place, first, end);
        const Burden total = {before.excess + own.excess, before.streamed + own.streamed,
                              before.imbalance + own.imbalance};
        if (!divider->cuts->is_tied[first] && is_lighter(total, best.total)) {
            best = (Choice){total, first};
        }
    }
    *choice_at(divider, place, end) = best;
}

static snug_status divide(Divider *divider, const PlanRequest *request, uint32_t *first_layers,
                          snug_error *error) {
    const uint32_t layers = divider->cuts->layers;
    for (uint32_t layer = 0; layer < layers; layer++) {
        if (!measure_layer(divider, request, layer)) {
            return FAIL_MEMORY(divider->ledger, "the plan", error);
        }
    }
    for (uint32_t place = 0; place < divider->stages; place++) {
        for (uint32_t end = place + 1; end <= layers; end++) {
            choose_start(divider, place, end);
        }
    }
    first_layers[divider->stages] = layers;
    for (uint32_t place = divider->stages; place-- > 0;) {
        first_layers[place] = choice_at(divider, place, first_layers[place + 1])->first_layer;
    }
    return SNUG_OK;
}

snug_status division_choose(Ledger *ledger, const LayerCuts *cuts, const PlanRequest *request,
                            const StageOffer *offers, uint32_t stages, uint32_t *first_layers,
                            snug_error *error) {
    uint32_t parts = 0;
    for (uint32_t layer = 0; layer < cuts->layers; layer++) {
        parts += !cuts->is_tied[layer];
    }
    if (parts < stages) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "there are %u ranks, but the model's layers can be divided among at most %u. "
                    "Start fewer",
                    stages, parts);
    }
    const uint64_t columns = (uint64_t)cuts->layers + 1;
    Divider divider = {.ledger = ledger,
                       .cuts = cuts,
                       .offers = offers,
                       .stages = stages,
                       .costs = ledger_alloc(ledger, columns * sizeof *divider.costs),
                       .choices = ledger_alloc(ledger, columns * stages * sizeof *divider.choices)};
    snug_status status = divider.costs != NULL && divider.choices != NULL
                             ? SNUG_OK
                             : FAIL_MEMORY(ledger, "the plan", error);
    /* Like one machine's ladder, it shortens the context before it streams. */
    const LadderContexts aims = ladder_list_contexts(request);
    const uint32_t contexts[] = {aims.useful, aims.lean, aims.least};
    for (size_t i = 0; status == SNUG_OK && i < COUNT_OF(contexts); i++) {
        divider.context = contexts[i];
        status = divide(&divider, request, first_layers, error);
        const Burden total = choice_at(&divider, stages - 1, cuts->layers)->total;
        if (total.excess == 0 && (total.streamed == 0 || i > 0)) {
            break;
        }
    }
    ledger_free(divider.costs);
    ledger_free(divider.choices);
    return status;
}
