#include "kv/kv_cache.h"

#include "weights/memory.h"

#include <string.h>

#define NO_SLOT UINT32_MAX

#define EACH_LAYER(cache, layer)                                                                   \
    for (const CacheLayer *(layer) = (cache)->layers;                                              \
         (layer) < (cache)->layers + (cache)->layer_count; (layer)++)
#define EACH_LOCAL_LAYER(cache, layer) EACH_LAYER(cache, layer) if ((layer)->memory != NULL)

_Static_assert(sizeof(Page) + sizeof(uint32_t) <= STATE_PAGE_ENTRY_BYTES, "the plan counts pages");

static uint32_t slot_count(const KvCache *cache) {
    return cache->sequences * (1 + cache->snapshots);
}

static uint8_t *page_memory(const CacheLayer *layer, uint32_t page) {
    return layer->memory + page * layer->sizes.pool_page_bytes;
}

static uint8_t *slot_memory(const CacheLayer *layer, uint32_t slot) {
    return layer->memory + slot * layer->sizes.fixed_bytes;
}

static void place_layers(KvCache *cache, const Plan *plan) {
    /* Layers on a device or another rank limit trimming too, so the whole model is scanned. */
    const Graph *whole = plan_whole_model(plan);
    for (const Op *op = whole->ops; op < whole->ops + whole->op_count; op++) {
        if (op_stores_state(op)) {
            const OpMemory sizes = state_of_op(op, cache->types, plan->context, plan->batch);
            cache->layers[op_state(op)] = (CacheLayer){
                .sizes = sizes, .window = sizes.ring_pages > 0 ? op->attention.window : 0};
            cache->has_rings |= sizes.ring_pages > 0;
            cache->is_recurrent |= !op_stores_pages(op);
        }
    }
    const Graph *local = plan->request.graph;
    uint8_t *next = cache->memory;
    for (const Op *op = local->ops; op < local->ops + local->op_count; op++) {
        if (op_stores_state(op)) {
            CacheLayer *layer = &cache->layers[op_state(op)];
            layer->memory = next;
            next += layer->sizes.pool_page_bytes * cache->pool.count +
                    layer->sizes.fixed_bytes * slot_count(cache);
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
                       .can_copy = !plan_uses_devices(plan)};
    cache->layers = ledger_alloc(ledger, cache->layer_count * sizeof *cache->layers);
    cache->slots = ledger_alloc(ledger, slot_count(cache) * sizeof *cache->slots);
    cache->tables = ledger_alloc(ledger, state_page_table_bytes(request, plan->context));
    if (cache->layers == NULL || cache->slots == NULL || cache->tables == NULL ||
        !page_pool_init(&cache->pool, ledger, (uint32_t)state_pool_pages(request, plan->context))) {
        return FAIL_MEMORY(ledger, "the KV cache's tables", error);
    }
    TRY(region_alloc(ledger, plan, REGION_CACHE, &cache->memory, error));
    for (uint32_t i = 0; i < cache->table_pages; i++) {
        kv_cache_page_table(cache, cache->sequences)[i] = i;
    }
    place_layers(cache, plan);
    return SNUG_OK;
}

void kv_cache_release(KvCache *cache) {
    page_pool_free(&cache->pool);
    ledger_free(cache->memory);
    ledger_free(cache->layers);
    ledger_free(cache->slots);
    ledger_free(cache->tables);
}

/* Returns the table's entry for the page that a sequence ends inside, or NULL at a boundary. */
static uint32_t *partial_page(const KvCache *cache, uint32_t sequence) {
    const uint32_t length = cache->slots[sequence].length;
    return length % CACHE_PAGE_TOKENS != 0
               ? &kv_cache_page_table(cache, sequence)[length / CACHE_PAGE_TOKENS]
               : NULL;
}

/* Copy on write: replaces `*entry` by a copy if another sequence holds that page, or it is cached
 * under a key. If the pool has no other page, the same page comes back without its key. */
static void make_writable(KvCache *cache, uint32_t *entry) {
    const uint32_t original = *entry;
    if (cache->pool.pages[original].holders == 1 && !cache->pool.pages[original].has_key) {
        return;
    }
    page_pool_release(&cache->pool, original);
    *entry = page_pool_allocate(&cache->pool);
    EACH_LOCAL_LAYER(cache, layer) {
        memmove(page_memory(layer, *entry), page_memory(layer, original),
                layer->sizes.pool_page_bytes);
    }
}

uint32_t kv_cache_pages_wanted(const KvCache *cache, uint32_t sequence, uint32_t end) {
    const uint32_t *last = partial_page(cache, sequence);
    return cache_pages_for(end) - cache_pages_for(cache->slots[sequence].length) +
           (last != NULL && cache->pool.pages[*last].holders > 1);
}

void kv_cache_note(KvCache *cache, uint32_t sequence, uint32_t end) {
    CacheSlot *slot = &cache->slots[sequence];
    if (end <= slot->length) {
        return;
    }
    uint32_t *last = partial_page(cache, sequence);
    if (last != NULL) {
        make_writable(cache, last);
    }
    for (uint32_t i = cache_pages_for(slot->length); i < cache_pages_for(end); i++) {
        kv_cache_page_table(cache, sequence)[i] = page_pool_allocate(&cache->pool);
    }
    *slot = (CacheSlot){end, (uint32_t)size_max(slot->furthest, end)};
}

AttentionSpan kv_cache_open(KvCache *cache, uint32_t state, uint32_t sequence, uint32_t position,
                            uint32_t count) {
    const CacheLayer *layer = &cache->layers[state];
    const bool is_ring = layer->sizes.ring_pages > 0;
    kv_cache_note(cache, sequence, position + count);
    return (AttentionSpan){.position = position,
                           .tokens = count,
                           .cache = slot_memory(layer, sequence),
                           .pages =
                               kv_cache_page_table(cache, is_ring ? cache->sequences : sequence),
                           .page_count = is_ring ? layer->sizes.ring_pages : cache->table_pages,
                           .types = cache->types};
}

float *kv_cache_open_recurrent(KvCache *cache, uint32_t state, uint32_t sequence, uint32_t position,
                               uint32_t count) {
    const CacheLayer *layer = &cache->layers[state];
    uint8_t *memory = slot_memory(layer, sequence);
    kv_cache_note(cache, sequence, position + count);
    if (position == 0) {
        memset(memory, 0, layer->sizes.fixed_bytes);
    }
    return (float *)memory;
}

static void cut(KvCache *cache, uint32_t sequence, uint32_t position) {
    /* The last page is released first, so that a cached prefix is evicted from its end. */
    for (uint32_t i = cache_pages_for(cache->slots[sequence].length);
         i-- > cache_pages_for(position);) {
        page_pool_release(&cache->pool, kv_cache_page_table(cache, sequence)[i]);
    }
    cache->slots[sequence].length = position;
    for (uint32_t i = sequence; i < slot_count(cache); i += cache->sequences) {
        CacheSlot *slot = &cache->slots[i];
        /* A sliding-window snapshot can be cut back to `position`. A recurrent one cannot. */
        if (position == 0 || (slot->length > position && cache->is_recurrent)) {
            *slot = (CacheSlot){0};
        }
        slot->length = (uint32_t)size_min(slot->length, position);
    }
}

void kv_cache_append_page(KvCache *cache, uint32_t sequence, uint32_t page) {
    CacheSlot *slot = &cache->slots[sequence];
    kv_cache_page_table(cache, sequence)[slot->length / CACHE_PAGE_TOKENS] = page;
    page_pool_hold(&cache->pool, page);
    slot->length += CACHE_PAGE_TOKENS;
}

static void share(KvCache *cache, uint32_t sequence, uint32_t source, uint32_t position) {
    for (uint32_t i = 0; i < cache_pages_for(position); i++) {
        kv_cache_append_page(cache, sequence, kv_cache_page_table(cache, source)[i]);
    }
    cache->slots[sequence].length = position;
}

/* How many bytes to copy of a recurrent state, or of a sliding window's ring of pages. Of a ring,
 * only the pages that `furthest` tokens have written count. */
static uint64_t written_fixed_bytes(const CacheLayer *layer, uint32_t furthest) {
    const uint32_t pages = layer->sizes.ring_pages;
    return pages > 0 ? layer->sizes.fixed_bytes / pages * size_min(pages, cache_pages_for(furthest))
                     : layer->sizes.fixed_bytes;
}

static void copy_slot(KvCache *cache, uint32_t to, uint32_t from, uint32_t position) {
    const uint32_t furthest = cache->slots[from].furthest;
    EACH_LOCAL_LAYER(cache, layer) {
        memcpy(slot_memory(layer, to), slot_memory(layer, from),
               written_fixed_bytes(layer, furthest));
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
        copy_slot(cache, edit->to, edit->from, edit->position);
        break;
    }
    if (cache->on_edit != NULL) {
        cache->on_edit(cache->user, edit);
    }
}

/* Whether `slot` has the sliding-window or recurrent state to continue from `position`. */
static bool slot_serves(const KvCache *cache, CacheSlot slot, uint32_t position) {
    if (cache->is_recurrent && position != slot.length) {
        return false;
    }
    EACH_LAYER(cache, layer) {
        const uint64_t overwritten_pages =
            size_sub(cache_pages_for(slot.furthest), layer->sizes.ring_pages);
        if (layer->window != 0 &&
            size_sub(position + 1, layer->window) < overwritten_pages * CACHE_PAGE_TOKENS) {
            return false;
        }
    }
    return true;
}

/* Lowers `*position` as kv_cache_reach does. Returns the slot with that state, or NO_SLOT. */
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

static void copy_fixed_state(KvCache *cache, uint32_t to, uint32_t from, uint32_t position) {
    if (from != NO_SLOT && from != to && (cache->has_rings || cache->is_recurrent)) {
        kv_cache_apply(cache, &(CacheEdit){EDIT_COPY, to, from, position});
    }
}

uint32_t kv_cache_trim(KvCache *cache, uint32_t sequence, uint32_t position) {
    const uint32_t slot = find_slot(cache, sequence, &position);
    if (position < cache->slots[sequence].length) {
        kv_cache_apply(cache, &(CacheEdit){EDIT_CUT, sequence, sequence, position});
    }
    copy_fixed_state(cache, sequence, slot, position);
    return position;
}

uint32_t kv_cache_fork(KvCache *cache, uint32_t sequence, uint32_t source, uint32_t position) {
    const uint32_t slot = find_slot(cache, source, &position);
    (void)kv_cache_trim(cache, sequence, 0);
    kv_cache_apply(cache, &(CacheEdit){EDIT_SHARE, sequence, source, position});
    copy_fixed_state(cache, sequence, slot, position);
    return position;
}

void kv_cache_save(KvCache *cache, uint32_t sequence, uint32_t snapshot) {
    if (cache->can_copy && snapshot < cache->snapshots) {
        copy_fixed_state(cache, (snapshot + 1) * cache->sequences + sequence, sequence,
                         cache->slots[sequence].length);
    }
}

/* Sequences come to share pages only by forking, so the shared ones are all at the start. */
uint32_t kv_cache_common_pages(const KvCache *cache, uint32_t first, uint32_t second) {
    uint32_t low = 0;
    uint32_t high = (uint32_t)size_min(cache->slots[first].length, cache->slots[second].length) /
                    CACHE_PAGE_TOKENS;
    while (low < high) {
        const uint32_t middle = (low + high) / 2;
        if (kv_cache_page_table(cache, first)[middle] ==
            kv_cache_page_table(cache, second)[middle]) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

uint64_t kv_cache_page_bytes(const KvCache *cache) {
    uint64_t bytes = 0;
    EACH_LOCAL_LAYER(cache, layer) {
        bytes += layer->sizes.pool_page_bytes;
    }
    return bytes;
}

void kv_cache_export_page(const KvCache *cache, uint32_t page, uint8_t *out) {
    EACH_LOCAL_LAYER(cache, layer) {
        memcpy(out, page_memory(layer, page), layer->sizes.pool_page_bytes);
        out += layer->sizes.pool_page_bytes;
    }
}

void kv_cache_import_page(KvCache *cache, uint32_t page, const uint8_t *in) {
    EACH_LOCAL_LAYER(cache, layer) {
        memcpy(page_memory(layer, page), in, layer->sizes.pool_page_bytes);
        in += layer->sizes.pool_page_bytes;
    }
}

uint64_t kv_cache_fixed_state_bytes(const KvCache *cache) {
    uint64_t bytes = sizeof(CacheSlot);
    EACH_LOCAL_LAYER(cache, layer) {
        bytes += layer->sizes.fixed_bytes;
    }
    return bytes;
}

void kv_cache_export_fixed_state(const KvCache *cache, uint32_t sequence, uint8_t *out) {
    EACH_LOCAL_LAYER(cache, layer) {
        memcpy(out, slot_memory(layer, sequence), layer->sizes.fixed_bytes);
        out += layer->sizes.fixed_bytes;
    }
    memcpy(out, &cache->slots[sequence], sizeof(CacheSlot));
}

void kv_cache_import_fixed_state(KvCache *cache, uint32_t sequence, const uint8_t *in) {
    EACH_LOCAL_LAYER(cache, layer) {
        memcpy(slot_memory(layer, sequence), in, layer->sizes.fixed_bytes);
        in += layer->sizes.fixed_bytes;
    }
    memcpy(&cache->slots[sequence], in, sizeof(CacheSlot));
}
