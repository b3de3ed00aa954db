#include "plan/cluster/division.h"

#include "base/size.h"
#include "plan/host/ladder.h"

#include <math.h>

typedef struct layer_cost {
    uint64_t weight_bytes, cache_bytes; /* of all layers before this one */
    uint64_t working_bytes;             /* that a runtime with this layer needs once */
} layer_cost;

/* Compared in this order. */
typedef struct burden {
    double excess;   /* of what cannot be streamed; squared, so that a lack is shared out */
    double streamed; /* bytes past the room, of weights */
    double imbalance;
} burden;

typedef struct choice {
    burden total; /* of the best stages that end before a layer */
    uint32_t first_layer;
} choice;

typedef struct divider {
    ledger *book;
    const layer_cuts *cuts;
    const stage_offer *offers;
    uint32_t stages, context;
    layer_cost *costs;
    choice *choices; /* a row for each place */
} divider;

static bool measure_layer(const divider *job, const plan_request *request, uint32_t layer) {
    arena memory = {.book = job->book};
    graph share;
    sizer sizes = {0};
    const bool made = share_make(&memory, job->cuts, layer, layer + 1, &share) &&
                      sizer_init(&sizes, job->book, &share);
    if (made) {
        plan_request alone = *request;
        alone.model = &share;
        alone.held_bytes = alone.token_bytes = alone.earlier_peak = 0;
        const footprint count =
            footprint_resident(&sizes, &alone, shape_of(request, job->context, LEAST_BATCH));
        layer_cost *cost = &job->costs[layer];
        cost->working_bytes = count.peak_bytes - count.use.weights - count.use.cache;
        cost[1].weight_bytes = size_add(cost->weight_bytes, count.use.weights);
        cost[1].cache_bytes = size_add(cost->cache_bytes, count.use.cache);
    }
    activation_placer_release(&sizes.placer);
    arena_release(&memory);
    return made;
}

static burden burden_of(const divider *job, uint32_t place, uint32_t first, uint32_t end) {
    const stage_offer *offer = &job->offers[place];
    const layer_cost *costs = job->costs;
    const uint64_t working = size_max(costs[first].working_bytes, costs[end - 1].working_bytes);
    const double fixed = (double)(costs[end].cache_bytes - costs[first].cache_bytes) +
                         (double)working + (double)offer->token_bytes * job->context;
    const double left = (double)offer->room_bytes - fixed;
    const double weights = (double)(costs[end].weight_bytes - costs[first].weight_bytes);
    const double layers = end - first;
    return (burden){left < 0 ? left * left : 0, fmax(weights - fmax(left, 0), 0),
                    layers * layers / offer->speed};
}

static bool is_lighter(burden a, burden b) {
    /* Which layer is a little larger must not outweigh the balance of a cluster that streams. */
    const double tolerance = fmin(a.streamed, b.streamed) / 100;
    if (a.excess != b.excess) {
        return a.excess < b.excess;
    }
    return fabs(a.streamed - b.streamed) > tolerance ? a.streamed < b.streamed
                                                     : a.imbalance < b.imbalance;
}

static choice *choice_at(const divider *job, uint32_t place, uint32_t end) {
    return &job->choices[(size_t)place * (job->cuts->layers + 1) + end];
}

static void choose_start(const divider *job, uint32_t place, uint32_t end) {
    choice best = {.total = {.excess = INFINITY}};
    for (uint32_t first = place; first < (place == 0 ? 1 : end); first++) {
        const burden before = place == 0 ? (burden){0} : choice_at(job, place - 1, first)->total;
        const burden own = burden_of(job, place, first, end);
        const burden total = {before.excess + own.excess, before.streamed + own.streamed,
                              before.imbalance + own.imbalance};
        if (!job->cuts->is_bound[first] && is_lighter(total, best.total)) {
            best = (choice){total, first};
        }
    }
    *choice_at(job, place, end) = best;
}

static snug_status divide(divider *job, const plan_request *request, uint32_t *first_layers,
                          snug_error *error) {
    const uint32_t layers = job->cuts->layers;
    for (uint32_t layer = 0; layer < layers; layer++) {
        if (!measure_layer(job, request, layer)) {
            return FAIL_MEMORY(job->book, "the plan", error);
        }
    }
    for (uint32_t place = 0; place < job->stages; place++) {
        for (uint32_t end = place + 1; end <= layers; end++) {
            choose_start(job, place, end);
        }
    }
    first_layers[job->stages] = layers;
    for (uint32_t place = job->stages; place-- > 0;) {
        first_layers[place] = choice_at(job, place, first_layers[place + 1])->first_layer;
    }
    return SNUG_OK;
}

snug_status division_choose(ledger *book, const layer_cuts *cuts, const plan_request *request,
                            const stage_offer *offers, uint32_t stages, uint32_t *first_layers,
                            snug_error *error) {
    uint32_t parts = 0;
    for (uint32_t layer = 0; layer < cuts->layers; layer++) {
        parts += !cuts->is_bound[layer];
    }
    if (parts < stages) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "there are %u ranks, but the model's layers can be divided among at most %u. "
                    "Start fewer",
                    stages, parts);
    }
    const uint64_t columns = (uint64_t)cuts->layers + 1;
    divider job = {.book = book,
                   .cuts = cuts,
                   .offers = offers,
                   .stages = stages,
                   .costs = ledger_alloc(book, columns * sizeof *job.costs),
                   .choices = ledger_alloc(book, columns * stages * sizeof *job.choices)};
    snug_status status =
        job.costs != NULL && job.choices != NULL ? SNUG_OK : FAIL_MEMORY(book, "the plan", error);
    /* Like one machine's ladder, it shortens the context before it streams. */
    const ladder_contexts aims = ladder_list_contexts(request);
    const uint32_t contexts[] = {aims.useful, aims.lean, aims.least};
    for (size_t i = 0; status == SNUG_OK && i < COUNT_OF(contexts); i++) {
        job.context = contexts[i];
        status = divide(&job, request, first_layers, error);
        const burden total = choice_at(&job, stages - 1, cuts->layers)->total;
        if (total.excess == 0 && (total.streamed == 0 || i > 0)) {
            break;
        }
    }
    ledger_free(job.costs);
    ledger_free(job.choices);
    return status;
}
