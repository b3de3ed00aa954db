/* Delivers the experts of a layer: resident ones at once, and missing ones as they arrive. */
#include "weights/store_parts.h"

#include "os/file.h"
#include "os/pages.h"
#include "weights/rows.h"

#include <string.h>

/* While some reads of experts have yet to start, one call delivers at most this many resident
 * experts, so that the caller returns soon and the disk stays busy. */
#define HITS_BETWEEN_MISSES 2

/* The bits of `expert_flags`. */
enum {
    EXPERT_NEEDED = 1, /* the current pass has yet to compute the expert */
    EXPERT_LOADING = 2
};

/* An expert read from the disk evicts the layer's lowest-scoring one, if it scores higher. */
static const EvictionRule EXPERT_EVICTION = {CPU_MAX_EXPERTS, 1};

static const GraphExpert *expert_at(const WeightStore *store, const CachedLayer *layer,
                                    uint32_t id) {
    return &store->graph->experts[layer->op->experts.first + id];
}

static bool is_resident(const CachedLayer *layer, uint32_t id) {
    return layer->mapped || layer->policy.slot_of[id] != NO_SLOT;
}

static const uint8_t *find_mapped_matrix(const CachedLayer *layer, const Weight *weight) {
    const FileRange stored = plain_file_range(weight);
    size_t i = 0;
    while (stored.file != layer->ranges[i].file ||
           stored.offset - layer->ranges[i].offset >= layer->ranges[i].bytes) {
        i++;
    }
    return layer->buffers[i].data + (stored.offset - layer->ranges[i].offset);
}

/* Locates the matrices of an expert in the mapped file, in its slot, or else at `uncached`. A
 * matrix that needs no repacking starts where direct I/O put it, just past an aligned address. */
static ExpertRows locate_expert(const WeightStore *store, const CachedLayer *layer, uint32_t id,
                                const uint8_t *uncached) {
    const Weight *weights = expert_at(store, layer, id)->matrices;
    ExpertRows rows = {.id = id};
    if (layer->mapped) {
        for (size_t i = 0; i < EXPERT_MATRICES; i++) {
            rows.matrices[i] = find_mapped_matrix(layer, &weights[i]);
        }
        return rows;
    }
    const uint8_t *next =
        is_resident(layer, id) ? layer_slot(layer, 0, layer->policy.slot_of[id]) : uncached;
    for (size_t i = 0; i < EXPERT_MATRICES; i++) {
        const Weight *weight = &weights[i];
        rows.matrices[i] =
            next + (layer->repacks ? 0 : weight_offset(weight) % OS_DIRECT_ALIGNMENT);
        next += layer->repacks ? repacked_matrix_bytes(weight)
                               : row_group_measure(weight, 0, weight->rows).slot;
    }
    return rows;
}

/* Starts to read an expert that has this slot, or NO_SLOT. */
static void start_read(WeightStore *store, CachedLayer *layer, uint32_t id, uint32_t slot) {
    store->expert_flags[id] |= EXPERT_LOADING;
    store->transit_layer = layer;
    ring_push_expert(&store->transit, id, expert_at(store, layer, id),
                     slot != NO_SLOT && !layer->repacks ? layer_slot(layer, 0, slot) : NULL);
}

/* Starts to read a missing expert, and gives it a slot if the frequency policy grants one. */
static void start_load(WeightStore *store, CachedLayer *layer, uint32_t id) {
    start_read(store, layer, id,
               frequency_admit(&layer->policy, id, EXPERT_EVICTION, store->expert_flags));
}

/* Waits for an expert, and repacks it if its layout needs that. */
static snug_status finish_load(WeightStore *store, const CachedLayer *layer, RingEntry *entry,
                               ExpertRows *rows, snug_error *error) {
    TRY(ring_entry_wait(entry, error));
    store->expert_flags[entry->id] &= EXPERT_NEEDED;
    *rows =
        locate_expert(store, layer, entry->id,
                      layer->repacks ? entry->ring_slot + layer->repack_offset : entry->ring_slot);
    for (size_t i = 0; layer->repacks && i < EXPERT_MATRICES; i++) {
        const RowRead *read = &entry->reads[i];
        rows_repack(store->pool, read->weight, &read->rows, NULL, 0, read->weight->rows,
                    (uint8_t *)rows->matrices[i]);
    }
    return SNUG_OK;
}

/* Finishes the oldest loads until at most `pending` are left. */
static snug_status drain_loads(WeightStore *store, const CachedLayer *layer, uint32_t pending,
                               snug_error *error) {
    for (; ring_pending(&store->transit) > pending; ring_pop(&store->transit)) {
        ExpertRows rows;
        TRY(finish_load(store, layer, ring_at(&store->transit, 0), &rows, error));
    }
    return SNUG_OK;
}

snug_status experts_load(WeightStore *store, CachedLayer *layer, snug_error *error) {
    uint32_t slot = layer->policy.filled;
    frequency_fill(&layer->policy, NULL);
    for (; slot < layer->policy.filled; slot++) {
        TRY(drain_loads(store, layer, store->transit.shape.slots - 1, error));
        /* Otherwise the queued reads would take memory that no check has seen. */
        os_pages_touch(layer_slot(layer, 0, slot), layer->slot_bytes[0]);
        TRY(store_check_shed(store, error));
        start_read(store, layer, layer->policy.occupants[slot], slot);
    }
    return drain_loads(store, layer, 0, error);
}

snug_status experts_settle(WeightStore *store, snug_error *error) {
    TRY(drain_loads(store, store->transit_layer, 0, error));
    memset(store->expert_flags, 0, sizeof store->expert_flags);
    return SNUG_OK;
}

void weight_store_prefetch_experts(WeightStore *store, const Op *op, const float *ids,
                                   uint32_t count) {
    CachedLayer *layer = store_find_layer(store, op);
    for (uint32_t i = 0; i < count; i++) {
        store->expert_flags[(uint32_t)ids[i]] |= EXPERT_NEEDED;
    }
    /* Only the likeliest uncached expert is read, as one read lasts about as long as attention. */
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t id = (uint32_t)ids[i];
        if (!is_resident(layer, id)) {
            /* The expert competes for a slot as if the token had already used it. */
            const float score = layer->policy.scores[id]++;
            start_load(store, layer, id);
            layer->policy.scores[id] = score;
            return;
        }
    }
}

static void start_misses(WeightStore *store, ExpertScan *scan) {
    for (; scan->next_miss < scan->run->chosen_count; scan->next_miss++) {
        const uint32_t id = scan->run->chosen[scan->next_miss];
        if (store->expert_flags[id] == EXPERT_NEEDED && !is_resident(scan->layer, id)) {
            if (!ring_has_room(&store->transit)) {
                return;
            }
            start_load(store, scan->layer, id);
        }
    }
}

void weight_store_begin_experts(WeightStore *store, const Op *op, const ExpertsRun *run,
                                ExpertScan *scan) {
    *scan = (ExpertScan){.layer = store_find_layer(store, op), .run = run};
    for (uint32_t id = 0; id < op->experts.count; id++) {
        store->expert_flags[id] &= EXPERT_LOADING;
        store->expert_flags[id] |= run->starts[id + 1] > run->starts[id] ? EXPERT_NEEDED : 0;
    }
    frequency_count_batch(&scan->layer->policy, run->starts, run->tokens);
    start_misses(store, scan);
}

static void take_hits(WeightStore *store, ExpertScan *scan) {
    const ExpertsRun *run = scan->run;
    const uint32_t limit =
        scan->next_miss < run->chosen_count ? HITS_BETWEEN_MISSES : MAX_HITS_AT_ONCE;
    for (; scan->next_hit < run->wave_end && scan->count < limit; scan->next_hit++) {
        const uint32_t id = run->chosen[scan->next_hit];
        if (store->expert_flags[id] == EXPERT_NEEDED && is_resident(scan->layer, id)) {
            scan->experts[scan->count++] = locate_expert(store, scan->layer, id, NULL);
            store->use.expert_hits += store->plan->experts.on_demand;
        }
    }
}

snug_status weight_store_acquire_experts(WeightStore *store, ExpertScan *scan, snug_error *error) {
    scan->count = 0;
    take_hits(store, scan);
    const uint32_t last_of_wave = scan->run->chosen[scan->run->wave_end - 1];
    for (scan->arrived = 0; scan->arrived < ring_pending(&store->transit); scan->arrived++) {
        RingEntry *entry = ring_at(&store->transit, scan->arrived);
        const bool needed = (store->expert_flags[entry->id] & EXPERT_NEEDED) != 0;
        /* The scan waits for a read only if the caller has nothing else to compute. */
        if ((needed && entry->id > last_of_wave) ||
            (scan->count > 0 && !ring_entry_has_arrived(entry))) {
            break;
        }
        TRY(finish_load(store, scan->layer, entry, &scan->experts[scan->count], error));
        scan->count += needed;
        store->use.expert_misses += needed;
    }
    return SNUG_OK;
}

void weight_store_release_experts(WeightStore *store, ExpertScan *scan) {
    for (uint32_t i = 0; i < scan->count; i++) {
        store->expert_flags[scan->experts[i].id] = 0;
    }
    for (; scan->arrived > 0; scan->arrived--) {
        ring_pop(&store->transit);
    }
    start_misses(store, scan);
}

snug_status weight_store_end_experts(WeightStore *store, const ExpertScan *scan,
                                     snug_error *error) {
    return drain_loads(store, scan->layer, 0, error);
}
