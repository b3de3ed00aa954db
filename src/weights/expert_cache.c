#include "weights/expert_cache.h"

#include "plan/sizes.h"
#include "weights/expert_loads.h"
#include "weights/expert_policy.h"
#include "weights/region.h"

#define MOST_HITS_AT_ONCE 64
/* While misses wait for a transit slot, long runs of hits would leave the disk idle. */
#define HITS_BETWEEN_MISSES 2

typedef struct Layer {
    const GraphExpert *experts;
    ExpertLayerSize size;
    uint8_t *slots;
    ExpertPolicy policy;
    ExpertRows *rows; /* of each expert with a slot, once it has arrived */
} Layer;

struct ExpertCache {
    const Checkpoint *checkpoint;
    const Plan *plan;
    Pool *pool;
    uint8_t *slots;
    ExpertStanding *standings;
    ExpertRows *rows;
    uint32_t *layer_of_op;
    ExpertLoads loads;
    ExpertUse use;
    Layer layers[];
};

static Layer *layer_of(ExpertCache *cache, const Op *op) {
    return &cache->layers[cache->layer_of_op[op - cache->plan->request.graph->ops]];
}

static bool is_mapped(const ExpertCache *cache, const Layer *own) {
    return !cache->plan->experts.on_demand && own->size.range_count > 0;
}

static void lay_out(ExpertCache *cache) {
    const Graph *graph = cache->plan->request.graph;
    uint8_t *next = fetch_align(cache->slots);
    Layer *own = cache->layers;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const ExpertsOp *step = &graph->ops[i].experts;
        if (graph->ops[i].kind != OP_EXPERTS) {
            continue;
        }
        const uint32_t slots = cache->plan->experts.slots[i];
        *own = (Layer){graph->experts + step->first, expert_layer_measure(graph, step), next,
                       expert_policy_make(cache->standings + step->first, step->count, slots),
                       cache->rows + step->first};
        if (slots > 0 && !is_mapped(cache, own)) {
            next += slots * own->size.slot_bytes;
        }
        cache->layer_of_op[i] = (uint32_t)(own++ - cache->layers);
    }
}

static snug_status allocate(ExpertCache *cache, Ledger *ledger, snug_error *error) {
    const Graph *graph = cache->plan->request.graph;
    cache->standings = ledger_alloc(ledger, graph->expert_count * sizeof *cache->standings);
    cache->rows = ledger_alloc(ledger, graph->expert_count * sizeof *cache->rows);
    cache->layer_of_op = ledger_alloc(ledger, graph->op_count * sizeof *cache->layer_of_op);
    if (cache->standings == NULL || cache->rows == NULL || cache->layer_of_op == NULL) {
        return FAIL_MEMORY(ledger, "the table of experts", error);
    }
    TRY(region_alloc(ledger, cache->plan, REGION_EXPERTS, &cache->slots, error));
    lay_out(cache);
    return expert_loads_init(&cache->loads, ledger, cache->checkpoint, cache->plan, error);
}

snug_status expert_cache_create(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                                Pool *pool, ExpertCache **created, snug_error *error) {
    *created = NULL;
    ExpertCache *cache =
        ledger_alloc(ledger, sizeof *cache + plan->experts.layers * sizeof *cache->layers);
    if (cache == NULL) {
        return FAIL_MEMORY(ledger, "the table of experts", error);
    }
    cache->checkpoint = checkpoint;
    cache->plan = plan;
    cache->pool = pool;
    const snug_status status = allocate(cache, ledger, error);
    if (status != SNUG_OK) {
        expert_cache_destroy(cache);
        return status;
    }
    *created = cache;
    return SNUG_OK;
}

void expert_cache_destroy(ExpertCache *cache) {
    if (cache != NULL) {
        expert_loads_release(&cache->loads); /* first, since reads may be under way */
        ledger_free(cache->slots);
        ledger_free(cache->standings);
        ledger_free(cache->rows);
        ledger_free(cache->layer_of_op);
        ledger_free(cache);
    }
}

ExpertUse expert_cache_use(const ExpertCache *cache) {
    ExpertUse use = cache->use;
    use.read_bytes = cache->loads.read_bytes;
    return cache->plan->experts.on_demand ? use : (ExpertUse){0};
}

static void start_load(ExpertCache *cache, Layer *own, uint32_t id, uint32_t slot) {
    own->policy.experts[id].loading = true;
    expert_loads_start(&cache->loads, &own->experts[id], id, own->size.repacks,
                       slot != NO_SLOT ? own->slots + slot * own->size.slot_bytes : NULL);
}

static snug_status finish_load(const ExpertCache *cache, Layer *own, ExpertLoad *load,
                               snug_error *error) {
    own->policy.experts[load->id].loading = false;
    return expert_load_finish(load, cache->pool, &own->rows[load->id], error);
}

static snug_status end_oldest_load(ExpertCache *cache, Layer *own, snug_error *error) {
    TRY(finish_load(cache, own, expert_loads_at(&cache->loads, 0), error));
    expert_loads_end(&cache->loads, 1);
    return SNUG_OK;
}

static snug_status end_all_loads(ExpertCache *cache, Layer *own, snug_error *error) {
    while (expert_loads_pending(&cache->loads) > 0) {
        TRY(end_oldest_load(cache, own, error));
    }
    return SNUG_OK;
}

/* ---- Loading all at the start ---- */

static snug_status map_range(const ExpertCache *cache, Layer *own, const FileRange *range,
                             Mappings *mapped, snug_error *error) {
    const uint8_t *memory;
    TRY(mappings_add(mapped, cache->checkpoint->files[range->file], range->offset, range->bytes,
                     &memory, error));
    for (uint32_t id = 0; id < own->policy.count; id++) {
        for (size_t i = 0; i < EXPERT_MATRICES; i++) {
            const Extent stored = plain_extent(&own->experts[id].matrices[i]);
            if (stored.file == range->file && stored.offset >= range->offset &&
                stored.offset + stored.run_bytes <= range->offset + range->bytes) {
                own->rows[id].matrices[i] = memory + (stored.offset - range->offset);
            }
        }
    }
    return SNUG_OK;
}

static snug_status map_layer(const ExpertCache *cache, Layer *own, Mappings *mapped,
                             snug_error *error) {
    for (uint32_t id = 0; id < own->policy.count; id++) {
        own->rows[id].id = id;
        (void)expert_policy_admit(&own->policy, id);
    }
    for (uint32_t i = 0; i < own->size.range_count; i++) {
        TRY(map_range(cache, own, &own->size.ranges[i], mapped, error));
    }
    return SNUG_OK;
}

snug_status expert_cache_load(ExpertCache *cache, const Op *op, Mappings *mapped,
                              snug_error *error) {
    Layer *own = layer_of(cache, op);
    if (is_mapped(cache, own)) {
        return map_layer(cache, own, mapped, error);
    }
    for (uint32_t id = 0; id < own->policy.count; id++) {
        if (!expert_loads_have_room(&cache->loads)) {
            TRY(end_oldest_load(cache, own, error));
        }
        start_load(cache, own, id, expert_policy_admit(&own->policy, id));
    }
    return end_all_loads(cache, own, error);
}

/* ---- Running an op ---- */

void expert_cache_guess(ExpertCache *cache, const Op *op, const float *ids, uint32_t count) {
    Layer *own = layer_of(cache, op);
    for (uint32_t i = 0; i < count; i++) {
        own->policy.experts[(uint32_t)ids[i]].wanted = true;
    }
    /* One read fills the time of attention. More were measured to gain nothing. */
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t id = (uint32_t)ids[i];
        if (own->policy.experts[id].slot == NO_SLOT) {
            start_load(cache, own, id, expert_policy_admit_early(&own->policy, id));
            return;
        }
    }
}

typedef struct Visit {
    ExpertCache *cache;
    Layer *own;
    const ExpertsRun *run;
    uint32_t next_miss, next_hit; /* where to look for them, among the chosen */
    ExpertRows ready[MOST_HITS_AT_ONCE + MOST_TRANSIT_SLOTS];
    uint32_t ready_count, arrived_count;
} Visit;

static void start_misses(Visit *state) {
    for (; state->next_miss < state->run->chosen_count; state->next_miss++) {
        const uint32_t id = state->run->chosen[state->next_miss];
        const ExpertStanding *standing = &state->own->policy.experts[id];
        if (!standing->wanted || standing->loading || standing->slot != NO_SLOT) {
            continue;
        }
        if (!expert_loads_have_room(&state->cache->loads)) {
            return;
        }
        start_load(state->cache, state->own, id, expert_policy_admit(&state->own->policy, id));
    }
}

static void take_hits(Visit *state) {
    const ExpertsRun *run = state->run;
    const uint32_t most =
        state->next_miss < run->chosen_count ? HITS_BETWEEN_MISSES : MOST_HITS_AT_ONCE;
    for (; state->next_hit < run->wave_end && state->ready_count < most; state->next_hit++) {
        const uint32_t id = run->chosen[state->next_hit];
        const ExpertStanding *standing = &state->own->policy.experts[id];
        if (standing->wanted && !standing->loading && standing->slot != NO_SLOT) {
            state->ready[state->ready_count++] = state->own->rows[id];
            state->cache->use.hits++;
        }
    }
}

/* Waits only if there is nothing else to compute. */
static snug_status take_arrivals(Visit *state, snug_error *error) {
    ExpertLoads *loads = &state->cache->loads;
    const uint32_t last_of_wave = state->run->chosen[state->run->wave_end - 1];
    for (; state->arrived_count < expert_loads_pending(loads); state->arrived_count++) {
        ExpertLoad *load = expert_loads_at(loads, state->arrived_count);
        const bool wanted = state->own->policy.experts[load->id].wanted;
        if ((wanted && load->id > last_of_wave) ||
            (state->ready_count > 0 && !expert_load_has_arrived(load))) {
            break;
        }
        TRY(finish_load(state->cache, state->own, load, error));
        if (wanted) {
            state->ready[state->ready_count++] = state->own->rows[load->id];
            state->cache->use.misses++;
        }
    }
    return SNUG_OK;
}

static snug_status run_wave(Visit *state, snug_error *error) {
    for (uint32_t done = state->run->wave; done < state->run->wave_end;
         done += state->ready_count) {
        state->ready_count = state->arrived_count = 0;
        take_hits(state);
        TRY(take_arrivals(state, error));
        cpu_experts_compute(state->run, state->ready, state->ready_count);
        for (uint32_t i = 0; i < state->ready_count; i++) {
            state->own->policy.experts[state->ready[i].id].wanted = false;
        }
        expert_loads_end(&state->cache->loads, state->arrived_count);
        start_misses(state);
    }
    return SNUG_OK;
}

snug_status expert_cache_run(ExpertCache *cache, const Op *op, ExpertsRun *run, snug_error *error) {
    Visit state = {.cache = cache, .own = layer_of(cache, op), .run = run};
    cpu_experts_begin(run);
    expert_policy_note(&state.own->policy, run->starts, run->tokens);
    start_misses(&state);
    while (cpu_experts_next_wave(run)) {
        TRY(run_wave(&state, error));
    }
    return end_all_loads(cache, state.own, error); /* of wrong guesses */
}
