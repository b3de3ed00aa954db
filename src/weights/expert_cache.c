#include "weights/expert_cache.h"

#include "plan/sizes.h"
#include "weights/expert_loads.h"
#include "weights/expert_policy.h"
#include "weights/region.h"

#define MOST_HITS_AT_ONCE 64
/* While misses wait for a transit slot, long runs of hits would leave the disk idle. */
#define HITS_BETWEEN_MISSES 2

typedef struct layer {
    const graph_expert *experts;
    expert_layer_size size;
    uint8_t *slots;
    expert_policy policy;
    expert_rows *rows; /* of each expert with a slot, once it has arrived */
} layer;

struct expert_cache {
    const checkpoint *source;
    const plan *chosen;
    pool *workers;
    uint8_t *slots;
    expert_standing *standings;
    expert_rows *rows;
    uint32_t *layer_of_op;
    expert_loads loads;
    expert_use use;
    layer layers[];
};

static layer *layer_of(expert_cache *cache, const op *step) {
    return &cache->layers[cache->layer_of_op[step - cache->chosen->request.model->ops]];
}

static bool is_mapped(const expert_cache *cache, const layer *own) {
    return !cache->chosen->experts.on_demand && own->size.range_count > 0;
}

static void lay_out(expert_cache *cache) {
    const graph *model = cache->chosen->request.model;
    uint8_t *next = fetch_align(cache->slots);
    layer *own = cache->layers;
    for (uint32_t i = 0; i < model->op_count; i++) {
        const experts_op *step = &model->ops[i].experts;
        if (model->ops[i].kind != OP_EXPERTS) {
            continue;
        }
        const uint32_t slots = cache->chosen->experts.slots[i];
        *own = (layer){model->experts + step->first, expert_layer_measure(model, step), next,
                       expert_policy_make(cache->standings + step->first, step->count, slots),
                       cache->rows + step->first};
        if (slots > 0 && !is_mapped(cache, own)) {
            next += slots * own->size.slot_bytes;
        }
        cache->layer_of_op[i] = (uint32_t)(own++ - cache->layers);
    }
}

static snug_status allocate(expert_cache *cache, ledger *book, snug_error *error) {
    const graph *model = cache->chosen->request.model;
    cache->standings = ledger_alloc(book, model->expert_count * sizeof *cache->standings);
    cache->rows = ledger_alloc(book, model->expert_count * sizeof *cache->rows);
    cache->layer_of_op = ledger_alloc(book, model->op_count * sizeof *cache->layer_of_op);
    if (cache->standings == NULL || cache->rows == NULL || cache->layer_of_op == NULL) {
        return FAIL_MEMORY(book, "the table of experts", error);
    }
    TRY(region_alloc(book, cache->chosen, REGION_EXPERTS, &cache->slots, error));
    lay_out(cache);
    return expert_loads_init(&cache->loads, book, cache->source, cache->chosen, error);
}

snug_status expert_cache_create(ledger *book, const checkpoint *source, const plan *chosen,
                                pool *workers, expert_cache **created, snug_error *error) {
    *created = NULL;
    expert_cache *cache =
        ledger_alloc(book, sizeof *cache + chosen->experts.layers * sizeof *cache->layers);
    if (cache == NULL) {
        return FAIL_MEMORY(book, "the table of experts", error);
    }
    cache->source = source;
    cache->chosen = chosen;
    cache->workers = workers;
    const snug_status status = allocate(cache, book, error);
    if (status != SNUG_OK) {
        expert_cache_destroy(cache);
        return status;
    }
    *created = cache;
    return SNUG_OK;
}

void expert_cache_destroy(expert_cache *cache) {
    if (cache != NULL) {
        expert_loads_release(&cache->loads); /* first, since reads may be under way */
        ledger_free(cache->slots);
        ledger_free(cache->standings);
        ledger_free(cache->rows);
        ledger_free(cache->layer_of_op);
        ledger_free(cache);
    }
}

expert_use expert_cache_use(const expert_cache *cache) {
    expert_use use = cache->use;
    use.read_bytes = cache->loads.read_bytes;
    return cache->chosen->experts.on_demand ? use : (expert_use){0};
}

static void start_load(expert_cache *cache, layer *own, uint32_t id, uint32_t slot) {
    own->policy.experts[id].loading = true;
    expert_loads_start(&cache->loads, &own->experts[id], id, own->size.repacks,
                       slot != NO_SLOT ? own->slots + slot * own->size.slot_bytes : NULL);
}

static snug_status finish_load(const expert_cache *cache, layer *own, expert_load *load,
                               snug_error *error) {
    own->policy.experts[load->id].loading = false;
    return expert_load_finish(load, cache->workers, &own->rows[load->id], error);
}

static snug_status end_oldest_load(expert_cache *cache, layer *own, snug_error *error) {
    TRY(finish_load(cache, own, expert_loads_at(&cache->loads, 0), error));
    expert_loads_end(&cache->loads, 1);
    return SNUG_OK;
}

static snug_status end_all_loads(expert_cache *cache, layer *own, snug_error *error) {
    while (expert_loads_pending(&cache->loads) > 0) {
        TRY(end_oldest_load(cache, own, error));
    }
    return SNUG_OK;
}

/* ---- Loading all at the start ---- */

static snug_status map_range(const expert_cache *cache, layer *own, const file_range *range,
                             mappings *mapped, snug_error *error) {
    const uint8_t *memory;
    TRY(mappings_add(mapped, cache->source->files[range->file], range->offset, range->bytes,
                     &memory, error));
    for (uint32_t id = 0; id < own->policy.count; id++) {
        for (size_t i = 0; i < EXPERT_MATRICES; i++) {
            const extent stored = plain_extent(&own->experts[id].matrices[i]);
            if (stored.file == range->file && stored.offset >= range->offset &&
                stored.offset + stored.run_bytes <= range->offset + range->bytes) {
                own->rows[id].matrices[i] = memory + (stored.offset - range->offset);
            }
        }
    }
    return SNUG_OK;
}

static snug_status map_layer(const expert_cache *cache, layer *own, mappings *mapped,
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

snug_status expert_cache_load(expert_cache *cache, const op *step, mappings *mapped,
                              snug_error *error) {
    layer *own = layer_of(cache, step);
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

void expert_cache_guess(expert_cache *cache, const op *step, const float *ids, uint32_t count) {
    layer *own = layer_of(cache, step);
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

typedef struct visit {
    expert_cache *cache;
    layer *own;
    const experts_run *run;
    uint32_t next_miss, next_hit; /* where to look for them, among the chosen */
    expert_rows ready[MOST_HITS_AT_ONCE + MOST_TRANSIT_SLOTS];
    uint32_t ready_count, arrived_count;
} visit;

static void start_misses(visit *state) {
    for (; state->next_miss < state->run->chosen_count; state->next_miss++) {
        const uint32_t id = state->run->chosen[state->next_miss];
        const expert_standing *standing = &state->own->policy.experts[id];
        if (!standing->wanted || standing->loading || standing->slot != NO_SLOT) {
            continue;
        }
        if (!expert_loads_have_room(&state->cache->loads)) {
            return;
        }
        start_load(state->cache, state->own, id, expert_policy_admit(&state->own->policy, id));
    }
}

static void take_hits(visit *state) {
    const experts_run *run = state->run;
    const uint32_t most =
        state->next_miss < run->chosen_count ? HITS_BETWEEN_MISSES : MOST_HITS_AT_ONCE;
    for (; state->next_hit < run->wave_end && state->ready_count < most; state->next_hit++) {
        const uint32_t id = run->chosen[state->next_hit];
        const expert_standing *standing = &state->own->policy.experts[id];
        if (standing->wanted && !standing->loading && standing->slot != NO_SLOT) {
            state->ready[state->ready_count++] = state->own->rows[id];
            state->cache->use.hits++;
        }
    }
}

/* Waits only if there is nothing else to compute. */
static snug_status take_arrivals(visit *state, snug_error *error) {
    expert_loads *loads = &state->cache->loads;
    const uint32_t last_of_wave = state->run->chosen[state->run->wave_end - 1];
    for (; state->arrived_count < expert_loads_pending(loads); state->arrived_count++) {
        expert_load *load = expert_loads_at(loads, state->arrived_count);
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

static snug_status run_wave(visit *state, snug_error *error) {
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

snug_status expert_cache_run(expert_cache *cache, const op *step, experts_run *run,
                             snug_error *error) {
    visit state = {.cache = cache, .own = layer_of(cache, step), .run = run};
    cpu_experts_begin(run);
    expert_policy_note(&state.own->policy, run->starts, run->tokens);
    start_misses(&state);
    while (cpu_experts_next_wave(run)) {
        TRY(run_wave(&state, error));
    }
    return end_all_loads(cache, state.own, error); /* of wrong guesses */
}
