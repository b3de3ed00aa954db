#include "plan/cluster/division.h"

#include "base/size.h"
#include "plan/host/search.h"
#include "plan/host/state.h"

#include <math.h>

typedef struct LayerBytes {
    uint64_t weight_bytes, cache_bytes; /* each is summed over the layers before this one */
    uint64_t written_bytes; /* likewise: the pages that one pass writes, which cannot spill */
    uint64_t stream_bytes;  /* the least buffer for reading this layer's spilled pages */
    uint64_t working_bytes; /* scratch and overhead, which a stage needs only once */
} LayerBytes;

/* The cost of giving a range of layers to a stage. Costs are compared field by field, in order. */
typedef struct StageCost {
    double excess;   /* bytes lacking even with no weights; squared, to spread them */
    double streamed; /* the bytes of weights and pages that do not fit, and are streamed */
    double imbalance;
} StageCost;

typedef struct BestStart {
    StageCost total; /* summed over this stage and the earlier ones */
    uint32_t first_layer;
} BestStart;

typedef struct Divider {
    Ledger *ledger;
    const LayerCuts *cuts;
    const RankCapacity *capacities;
    uint32_t stages, context;
    LayerBytes *layer_bytes;
    BestStart *best_starts; /* the dynamic program's table, by stage and end layer */
} Divider;

static bool measure_layer(const Divider *divider, const PlanRequest *request, uint32_t layer) {
    Arena arena = {.ledger = divider->ledger};
    Graph share;
    Sizer sizer = {0};
    PlanRequest alone = *request;
    alone.graph = &share;
    alone.cotenant = NULL;
    alone.held_bytes = alone.token_bytes = alone.earlier_peak = 0;
    alone.whole = request->graph;
    const bool ready = share_make(&arena, divider->cuts, layer, layer + 1, &share) &&
                       sizer_init(&sizer, divider->ledger, &alone);
    if (ready) {
        const PlanShape shape = plan_shape(request, divider->context, MIN_BATCH);
        const Footprint footprint = footprint_complete(&sizer, &alone, shape, shape.context,
                                                       footprint_start(&sizer, RESIDENCY_FULL));
        LayerBytes *bytes = &divider->layer_bytes[layer];
        bytes->working_bytes = footprint.peak_bytes - footprint.use.weights - footprint.use.cache;
        bytes[1].weight_bytes = size_add(bytes->weight_bytes, footprint.use.weights);
        bytes[1].cache_bytes = size_add(bytes->cache_bytes, footprint.use.cache);
        alone.spill_folder = ""; /* other ranks may have a disk, even if this one has none */
        const StateLayout layout = state_layout(&alone, shape.context, shape.batch);
        bytes->stream_bytes = state_stream_bytes(&layout, 0);
        bytes[1].written_bytes =
            size_add(bytes->written_bytes, size_sub(layout.least_bytes, bytes->stream_bytes));
    }
    sizer_release(&sizer);
    arena_release(&arena);
    return ready;
}

static StageCost stage_cost(const Divider *divider, uint32_t stage, uint32_t first, uint32_t end) {
    const RankCapacity *capacity = &divider->capacities[stage];
    const LayerBytes *layer_bytes = divider->layer_bytes;
    const uint64_t working =
        size_max(layer_bytes[first].working_bytes, layer_bytes[end - 1].working_bytes);
    const double cache = (double)(layer_bytes[end].cache_bytes - layer_bytes[first].cache_bytes);
    /* A cache that spills needs room for only a few pages, and the rest is read as weights are. */
    const uint64_t least =
        layer_bytes[end].written_bytes - layer_bytes[first].written_bytes +
        size_max(layer_bytes[first].stream_bytes, layer_bytes[end - 1].stream_bytes);
    const double kept = capacity->spills ? fmin((double)least, cache) : cache;
    const double fixed = kept + (double)working + (double)capacity->token_bytes * divider->context;
    const double left = (double)capacity->room_bytes - fixed;
    const double weights =
        (double)(layer_bytes[end].weight_bytes - layer_bytes[first].weight_bytes);
    const double layers = end - first;
    return (StageCost){left < 0 ? left * left : 0, fmax(weights + cache - kept - fmax(left, 0), 0),
                       layers * layers / capacity->speed};
}

static bool is_cheaper(StageCost a, StageCost b) {
    /* Streamed bytes within 1% count as equal, so that the stages' balance decides such cases. */
    const double tolerance = fmin(a.streamed, b.streamed) / 100;
    if (a.excess != b.excess) {
        return a.excess < b.excess;
    }
    return fabs(a.streamed - b.streamed) > tolerance ? a.streamed < b.streamed
                                                     : a.imbalance < b.imbalance;
}

static BestStart *best_start_at(const Divider *divider, uint32_t stage, uint32_t end) {
    return &divider->best_starts[(size_t)stage * (divider->cuts->layers + 1) + end];
}

static void choose_start(const Divider *divider, uint32_t stage, uint32_t end) {
    BestStart best = {.total = {.excess = INFINITY}};
    for (uint32_t first = stage; first < (stage == 0 ? 1 : end); first++) {
        const StageCost before =
            stage == 0 ? (StageCost){0} : best_start_at(divider, stage - 1, first)->total;
        const StageCost own = stage_cost(divider, stage, first, end);
        const StageCost total = {before.excess + own.excess, before.streamed + own.streamed,
                                 before.imbalance + own.imbalance};
        if (!divider->cuts->is_tied[first] && is_cheaper(total, best.total)) {
            best = (BestStart){total, first};
        }
    }
    *best_start_at(divider, stage, end) = best;
}

/* Fills `first_layers` with the cheapest division. Returns false if memory runs out. */
static bool divide(const Divider *divider, const PlanRequest *request, uint32_t *first_layers) {
    const uint32_t layers = divider->cuts->layers;
    for (uint32_t layer = 0; layer < layers; layer++) {
        if (!measure_layer(divider, request, layer)) {
            return false;
        }
    }
    for (uint32_t stage = 0; stage < divider->stages; stage++) {
        for (uint32_t end = stage + 1; end <= layers; end++) {
            choose_start(divider, stage, end);
        }
    }
    first_layers[divider->stages] = layers;
    for (uint32_t stage = divider->stages; stage-- > 0;) {
        first_layers[stage] = best_start_at(divider, stage, first_layers[stage + 1])->first_layer;
    }
    return true;
}

snug_status division_choose(Ledger *ledger, const LayerCuts *cuts, const PlanRequest *request,
                            const RankCapacity *capacities, uint32_t stages, uint32_t *first_layers,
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
    LayerBytes *layer_bytes = ledger_alloc(ledger, columns * sizeof *layer_bytes);
    BestStart *best_starts = ledger_alloc(ledger, columns * stages * sizeof *best_starts);
    bool ready = layer_bytes != NULL && best_starts != NULL;
    /* Like the planner for one machine, this shortens the context before it streams weights. */
    const ContextTargets targets = search_context_targets(request);
    const uint32_t contexts[] = {targets.useful, targets.lean, targets.least};
    for (size_t i = 0; ready && i < COUNT_OF(contexts); i++) {
        const Divider divider = {ledger,      cuts,        capacities, stages,
                                 contexts[i], layer_bytes, best_starts};
        ready = divide(&divider, request, first_layers);
        const StageCost total = best_start_at(&divider, stages - 1, cuts->layers)->total;
        if (total.excess == 0 && (total.streamed == 0 || i > 0)) {
            break;
        }
    }
    ledger_free(layer_bytes);
    ledger_free(best_starts);
    return ready ? SNUG_OK : FAIL_MEMORY(ledger, "the plan", error);
}
