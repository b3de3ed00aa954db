#include "kv/kv_cache.h"

#include "plan/sizes.h"
#include "weights/region.h"

#include <string.h>

#define NO_SLOT UINT32_MAX

static uint32_t *table_of(const KvCache *cache, uint32_t sequence) {
    return cache->tables + (size_t)sequence * cache->table_pages;
}

static uint32_t slot_count(const KvCache *cache) {
    return cache->sequences * (1 + cache->snapshots);
}

static bool keeps_state(const Op *op) {
    return op_stores_pages(op) || op_recurrent_floats(op) > 0;
}

static void place_layers(KvCache *cache, const Plan *plan) {
    /* A layer limits rewinding like any other, though its memory is not here. */
    const Graph *whole = plan_whole_model(plan);
    for (const Op *op = whole->ops; op < whole->ops + whole->op_count; op++) {
        if (keeps_state(op)) {
            const OpMemory needs = state_of_op(op, cache->types, plan->context, plan->batch);
            cache->layers[op_state(op)] = (CacheLayer){
                .needs = needs, .window = needs.ring_pages > 0 ? op->attention.window : 0};
            cache->has_rings |= needs.ring_pages > 0;
            cache->is_recurrent |= !op_stores_pages(op);
        }
    }
    const Graph *graph = plan->request.graph;
    uint8_t *next = cache->memory;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (keeps_state(op)) {
            CacheLayer *layer = &cache->layers[op_state(op)];
            layer->memory = next;
            next += layer->needs.pool_page_bytes * cache->pool_pages +
                    layer->needs.fixed_bytes * slot_count(cache);
        }
    }
}

snug_status kv_cache_init(KvCache *cache, Ledger *ledger, const Plan *plan, snug_error *error) {
    const PlanRequest *request = &plan->request;
    *cache = (KvCache){.layer_count = request->graph->state_count,
                       .types = request->cache,
                       .sequences = request->sequences,
                       .snapshots = request->snapshots,
                       .table_pages = cache_pages_for(plan->context),
                       .pool_pages = (uint32_t)state_pool_pages(request, plan->context),
                       .can_copy = !plan_uses_devices(plan)};
    cache->layers = ledger_alloc(ledger, cache->layer_count * sizeof *cache->layers);
    cache->slots = ledger_alloc(ledger, slot_count(cache) * sizeof *cache->slots);
    cache->tables =
        ledger_alloc(ledger, state_table_entries(request, plan->context) * sizeof *cache->tables);
    if (cache->layers == NULL || cache->slots == NULL || cache->tables == NULL) {
        return FAIL_MEMORY(ledger, "the cache's tables", error);
    }
    for (uint32_t i = 0; i < cache->table_pages; i++) {
        table_of(cache, cache->sequences)[i] = i;
    }
    cache->page_users = table_of(cache, cache->sequences + 1);
    cache->free_pages = cache->page_users + cache->pool_pages;
    for (; cache->free_count < cache->pool_pages; cache->free_count++) {
        cache->free_pages[cache->free_count] = cache->pool_pages - 1 - cache->free_count;
    }
    TRY(region_alloc(ledger, plan, REGION_CACHE, &cache->memory, error));
    place_layers(cache, plan);
    return SNUG_OK;
}

void kv_cache_release(KvCache *cache) {
    ledger_free(cache->memory);
    ledger_free(cache->layers);
    ledger_free(cache->slots);
    ledger_free(cache->tables);
}

static uint32_t take_page(KvCache *cache) {
    const uint32_t page = cache->free_pages[--cache->free_count];
    cache->page_users[page] = 1;
    return page;
}

static bool ends_in_shared_page(const KvCache *cache, uint32_t sequence) {
    const uint32_t length = cache->slots[sequence].length;
    return length % CACHE_PAGE_TOKENS != 0 &&
           cache->page_users[table_of(cache, sequence)[length / CACHE_PAGE_TOKENS]] > 1;
}

static void copy_page(KvCache *cache, uint32_t *page) {
    const uint32_t shared = *page;
    cache->page_users[shared]--;
    *page = take_page(cache);
    for (const CacheLayer *at = cache->layers; at < cache->layers + cache->layer_count; at++) {
        const uint64_t bytes = at->needs.pool_page_bytes;
        if (at->memory != NULL) {
            memcpy(at->memory + *page * bytes, at->memory + shared * bytes, bytes);
        }
    }
}

uint32_t kv_cache_pages_wanted(const KvCache *cache, uint32_t sequence, uint32_t end) {
    return cache_pages_for(end) - cache_pages_for(cache->slots[sequence].length) +
           ends_in_shared_page(cache, sequence);
}

void kv_cache_note(KvCache *cache, uint32_t sequence, uint32_t end) {
    CacheSlot *slot = &cache->slots[sequence];
    if (end <= slot->length) {
        return;
    }
    uint32_t *table = table_of(cache, sequence);
    if (ends_in_shared_page(cache, sequence)) {
        copy_page(cache, &table[slot->length / CACHE_PAGE_TOKENS]);
    }
    for (uint32_t i = cache_pages_for(slot->length); i < cache_pages_for(end); i++) {
        table[i] = take_page(cache);
    }
    *slot = (CacheSlot){end, (uint32_t)size_max(slot->furthest, end)};
}

AttentionSpan kv_cache_open(KvCache *cache, uint32_t state, uint32_t sequence, uint32_t position,
                            uint32_t count) {
    const CacheLayer *layer = &cache->layers[state];
    const bool is_ring = layer->needs.ring_pages > 0;
    kv_cache_note(cache, sequence, position + count);
    return (AttentionSpan){.position = position,
                           .tokens = count,
                           .cache = layer->memory + sequence * layer->needs.fixed_bytes,
                           .pages = table_of(cache, is_ring ? cache->sequences : sequence),
                           .page_count = is_ring ? layer->needs.ring_pages : cache->table_pages,
                           .types = cache->types};
}

float *kv_cache_open_recurrent(KvCache *cache, uint32_t state, uint32_t sequence, uint32_t position,
                               uint32_t count) {
    const CacheLayer *layer = &cache->layers[state];
    uint8_t *memory = layer->memory + sequence * layer->needs.fixed_bytes;
    kv_cache_note(cache, sequence, position + count);
    if (position == 0) {
        memset(memory, 0, layer->needs.fixed_bytes);
    }
    return (float *)memory;
}

static void cut(KvCache *cache, uint32_t sequence, uint32_t position) {
    CacheSlot *own = &cache->slots[sequence];
    for (uint32_t i = cache_pages_for(own->length); i-- > cache_pages_for(position);) {
        const uint32_t page = table_of(cache, sequence)[i];
        if (--cache->page_users[page] == 0) {
            cache->free_pages[cache->free_count++] = page;
        }
    }
    own->length = position;
    for (uint32_t i = sequence; i < slot_count(cache); i += cache->sequences) {
        CacheSlot *slot = &cache->slots[i];
        /* A snapshot of rings is still good for the tokens that stay. */
        if (position == 0 || (slot->length > position && cache->is_recurrent)) {
            *slot = (CacheSlot){0};
        }
        slot->length = (uint32_t)size_min(slot->length, position);
    }
}

static void share(KvCache *cache, uint32_t sequence, uint32_t source, uint32_t position) {
    for (uint32_t i = 0; i < cache_pages_for(position); i++) {
        cache->page_users[table_of(cache, sequence)[i] = table_of(cache, source)[i]]++;
    }
    cache->slots[sequence].length = position;
}

static void copy_fixed_part(KvCache *cache, uint32_t to, uint32_t from, uint32_t position) {
    const uint32_t furthest = cache->slots[from].furthest;
    for (const CacheLayer *at = cache->layers; at < cache->layers + cache->layer_count; at++) {
        const uint64_t stride = at->needs.fixed_bytes;
        const uint32_t pages = at->needs.ring_pages;
        const uint64_t used =
            pages > 0 ? stride / pages * size_min(pages, cache_pages_for(furthest)) : stride;
        if (at->memory != NULL) {
            memcpy(at->memory + to * stride, at->memory + from * stride, used);
        }
    }
    cache->slots[to] = (CacheSlot){position, furthest};
}

void kv_cache_apply(KvCache *cache, const CacheEdit *edit) {
    switch (edit->kind) {
    case EDIT_CUT:
        cut(cache, edit->to, edit->position);
        break;
    case EDIT_SHARE:
        share(cache, edit->to, edit->from, edit->position);
        break;
    case EDIT_COPY:
        copy_fixed_part(cache, edit->to, edit->from, edit->position);
        break;
    }
    if (cache->on_edit != NULL) {
        cache->on_edit(cache->user, edit);
    }
}

static bool slot_serves(const KvCache *cache, CacheSlot slot, uint32_t position) {
    if (cache->is_recurrent && position != slot.length) {
        return false;
    }
    for (const CacheLayer *at = cache->layers; at < cache->layers + cache->layer_count; at++) {
        const uint64_t lost_pages = size_sub(cache_pages_for(slot.furthest), at->needs.ring_pages);
        if (at->window != 0 &&
            size_sub(position + 1, at->window) < lost_pages * CACHE_PAGE_TOKENS) {
            return false;
        }
    }
    return true;
}

/* Lowers `*position` to the reach. Returns the slot that has the fixed part for it. */
static uint32_t find_slot(const KvCache *cache, uint32_t sequence, uint32_t *position) {
    uint32_t best = NO_SLOT;
    uint32_t reach = 0;
    for (uint32_t i = sequence; i < slot_count(cache); i += cache->sequences) {
        const uint32_t offered = (uint32_t)size_min(*position, cache->slots[i].length);
        if (offered > reach && slot_serves(cache, cache->slots[i], offered)) {
            best = i;
            reach = offered;
        }
    }
    *position = reach;
    return best;
}

uint32_t kv_cache_reach(const KvCache *cache, uint32_t sequence, uint32_t position) {
    (void)find_slot(cache, sequence, &position);
    return position;
}

static void take_fixed_part(KvCache *cache, uint32_t to, uint32_t from, uint32_t position) {
    if (from != NO_SLOT && from != to && (cache->has_rings || cache->is_recurrent)) {
        kv_cache_apply(cache, &(CacheEdit){EDIT_COPY, to, from, position});
    }
}

uint32_t kv_cache_rewind(KvCache *cache, uint32_t sequence, uint32_t position) {
    const uint32_t slot = find_slot(cache, sequence, &position);
    if (position < cache->slots[sequence].length) {
        kv_cache_apply(cache, &(CacheEdit){EDIT_CUT, sequence, sequence, position});
    }
    take_fixed_part(cache, sequence, slot, position);
    return position;
}

uint32_t kv_cache_fork(KvCache *cache, uint32_t sequence, uint32_t source, uint32_t position) {
    const uint32_t slot = find_slot(cache, source, &position);
    (void)kv_cache_rewind(cache, sequence, 0);
    kv_cache_apply(cache, &(CacheEdit){EDIT_SHARE, sequence, source, position});
    take_fixed_part(cache, sequence, slot, position);
    return position;
}

void kv_cache_save(KvCache *cache, uint32_t sequence, uint32_t snapshot) {
    if (cache->can_copy && snapshot < cache->snapshots) {
        take_fixed_part(cache, (snapshot + 1) * cache->sequences + sequence, sequence,
                        cache->slots[sequence].length);
    }
}

uint32_t kv_cache_common_pages(const KvCache *cache, uint32_t first, uint32_t second) {
    uint32_t low = 0;
    uint32_t high = (uint32_t)size_min(cache->slots[first].length, cache->slots[second].length) /
                    CACHE_PAGE_TOKENS;
    while (low < high) {
        const uint32_t middle = (low + high) / 2;
        if (table_of(cache, first)[middle] == table_of(cache, second)[middle]) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}
