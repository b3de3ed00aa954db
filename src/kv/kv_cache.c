#include "kv/kv_cache.h"

#include <string.h>

#define EACH_LAYER(cache, layer)                                                                   \
    for (const CacheLayer *(layer) = (cache)->layers;                                              \
         (layer) < (cache)->layers + (cache)->layer_count; (layer)++)

_Static_assert(sizeof(CacheSlot) + sizeof(SequenceUse) <= STATE_SLOT_ENTRY_BYTES,
               "the plan counts slots");

static uint32_t slot_count(const KvCache *cache) {
    return cache->sequences * (1 + cache->snapshots);
}

static uint32_t fixed_entries(const KvCache *cache) {
    return cache->layout.ring_pages + 1;
}

static uint32_t *fixed_table(const KvCache *cache, uint32_t slot) {
    return cache->fixed_tables + (size_t)slot * fixed_entries(cache);
}

static PageKind fixed_kind(const KvCache *cache, uint32_t entry) {
    return entry < cache->layout.ring_pages ? PAGES_WINDOW : PAGES_RECURRENT;
}

static void place_layers(KvCache *cache, const Plan *plan) {
    /* Layers on a device or another rank limit trimming too, so the whole model is scanned. */
    const Graph *whole = plan_whole_model(plan);
    for (const Op *op = whole->ops; op < whole->ops + whole->op_count; op++) {
        if (op_stores_state(op)) {
            const OpMemory sizes = state_of_op(op, cache->types, plan->context, plan->batch);
            cache->layers[op_state(op)] =
                (CacheLayer){.kind = state_kind(sizes),
                             .window = sizes.ring_pages > 0 ? op->attention.window : 0,
                             .ring_pages = sizes.ring_pages};
            cache->has_rings |= sizes.ring_pages > 0;
            cache->is_recurrent |= !op_stores_pages(op);
        }
    }
    const Graph *local = plan->request.graph;
    PagePart *next = cache->parts;
    for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
        SpillFile *file = &cache->store.files[kind];
        *file = (SpillFile){.parts = next, .page_bytes = cache->layout.page_bytes[kind]};
        uint64_t offset = 0;
        for (const Op *op = local->ops; op < local->ops + local->op_count; op++) {
            if (op_stores_state(op) && cache->layers[op_state(op)].kind == kind) {
                const OpMemory sizes = state_of_op(op, cache->types, plan->context, plan->batch);
                *next = cache->layers[op_state(op)].part =
                    (PagePart){offset, state_part_bytes(sizes)};
                offset += next++->bytes;
                file->part_count++;
            }
        }
    }
}

snug_status kv_cache_init(KvCache *cache, Ledger *ledger, const Plan *plan, Reader *reader,
                          snug_error *error) {
    const PlanRequest *request = &plan->request;
    *cache = (KvCache){.store = {.ledger = ledger, .spill_folder = request->spill_folder},
                       .layout = state_layout(request, plan->context, plan->batch),
                       .layer_count = request->graph->state_count,
                       .types = request->cache,
                       .sequences = request->sequences,
                       .snapshots = request->snapshots,
                       .table_pages = cache_pages_for(plan->context),
                       .can_copy = !plan_uses_devices(plan)};
    const uint64_t entries = (uint64_t)cache->sequences * cache->table_pages;
    const uint64_t fixed_bytes =
        (uint64_t)slot_count(cache) * fixed_entries(cache) * sizeof(uint32_t);
    cache->layers = ledger_alloc(ledger, cache->layer_count * sizeof *cache->layers);
    cache->parts = ledger_alloc(ledger, cache->layer_count * sizeof *cache->parts);
    cache->slots = ledger_alloc(ledger, slot_count(cache) * sizeof *cache->slots);
    cache->uses = ledger_alloc(ledger, cache->sequences * sizeof *cache->uses);
    cache->tables = ledger_alloc(ledger, entries * sizeof *cache->tables);
    cache->addresses = (uint8_t **)ledger_alloc(ledger, entries * sizeof *cache->addresses);
    cache->fixed_tables = ledger_alloc(ledger, fixed_bytes);
    if (cache->layers == NULL || cache->parts == NULL || cache->slots == NULL ||
        cache->uses == NULL || cache->tables == NULL || cache->addresses == NULL ||
        cache->fixed_tables == NULL) {
        return FAIL_MEMORY(ledger, "the KV cache's tables", error);
    }
    memset(cache->fixed_tables, UINT8_MAX, fixed_bytes); /* makes every entry NO_PAGE */
    cache->store.room_bytes = cache->layout.most_bytes;
    place_layers(cache, plan);
    return page_store_init(&cache->store, reader, cache->layout.page_counts)
               ? SNUG_OK
               : FAIL_MEMORY(ledger, "the KV cache's tables", error);
}

void kv_cache_release(KvCache *cache) {
    page_store_release(&cache->store);
    ledger_free(cache->layers);
    ledger_free(cache->parts);
    ledger_free(cache->slots);
    ledger_free(cache->uses);
    ledger_free(cache->tables);
    ledger_free((void *)cache->addresses);
    ledger_free(cache->fixed_tables);
}

PageRange kv_cache_range(const KvCache *cache, PageKind kind, uint32_t position, uint32_t end) {
    const uint32_t pages = cache_pages_for(end);
    if (kind == PAGES_CONTEXT || pages == 0) {
        return (PageRange){0, pages};
    }
    if (cache->layout.page_bytes[kind] == 0) {
        return (PageRange){pages, pages};
    }
    const uint64_t first = size_sub(position + 1, cache->layout.window) / CACHE_PAGE_TOKENS;
    return (PageRange){kind == PAGES_WINDOW ? (uint32_t)size_min(first, pages) : pages - 1, pages};
}

uint32_t *kv_cache_entry(const KvCache *cache, PageKind kind, uint32_t slot, uint32_t index) {
    const uint32_t ring_pages = cache->layout.ring_pages;
    return kind == PAGES_CONTEXT
               ? &kv_cache_page_table(cache, slot % cache->sequences)[index]
               : &fixed_table(cache, slot)[kind == PAGES_WINDOW ? index % ring_pages : ring_pages];
}

uint32_t kv_cache_pages_wanted(const KvCache *cache, uint32_t sequence, uint32_t end) {
    const uint32_t length = cache->slots[sequence].length;
    const uint32_t *last = &kv_cache_page_table(cache, sequence)[length / CACHE_PAGE_TOKENS];
    return cache_pages_for(end) - cache_pages_for(length) +
           (length % CACHE_PAGE_TOKENS != 0 && kv_cache_pool(cache)->pages[*last].holders > 1);
}

bool kv_cache_has_lost_page(const KvCache *cache, uint32_t sequence) {
    bool any = false;
    for (uint32_t i = 0; i < cache_pages_for(cache->slots[sequence].length); i++) {
        any |= kv_cache_pool(cache)->pages[kv_cache_page_table(cache, sequence)[i]].is_lost;
    }
    for (uint32_t slot = sequence; slot < slot_count(cache); slot += cache->sequences) {
        for (uint32_t i = 0; i < fixed_entries(cache); i++) {
            const uint32_t page = fixed_table(cache, slot)[i];
            any |= page != NO_PAGE && cache->store.pools[fixed_kind(cache, i)].pages[page].is_lost;
        }
    }
    return any;
}

/* ---- Edits ---- */

static void clear_slot(KvCache *cache, uint32_t slot) {
    uint32_t *table = fixed_table(cache, slot);
    for (uint32_t i = 0; i < fixed_entries(cache); i++) {
        if (table[i] != NO_PAGE) {
            page_pool_release(&cache->store.pools[fixed_kind(cache, i)], table[i]);
            table[i] = NO_PAGE;
        }
    }
    cache->slots[slot] = (CacheSlot){0};
}

static void release_pages_from(KvCache *cache, uint32_t sequence, uint32_t first) {
    /* The last page is released first, so that a cached prefix is evicted from its end. */
    for (uint32_t i = cache_pages_for(cache->slots[sequence].length); i-- > first;) {
        page_pool_release(&cache->store.pools[PAGES_CONTEXT],
                          kv_cache_page_table(cache, sequence)[i]);
    }
}

void kv_cache_cut(KvCache *cache, uint32_t sequence, uint32_t position) {
    release_pages_from(cache, sequence, cache_pages_for(position));
    cache->slots[sequence].length = position;
    for (uint32_t i = sequence; i < slot_count(cache); i += cache->sequences) {
        CacheSlot *slot = &cache->slots[i];
        /* A sliding-window snapshot can be cut back to `position`. A recurrent one cannot. */
        if (position == 0 || (slot->length > position && cache->is_recurrent)) {
            clear_slot(cache, i);
        }
        slot->length = (uint32_t)size_min(slot->length, position);
    }
}

void kv_cache_restore(KvCache *cache, uint32_t sequence, uint32_t kept_pages, uint32_t length) {
    release_pages_from(cache, sequence, kept_pages);
    cache->is_replaced[sequence] = true;
    for (uint32_t i = sequence; i < slot_count(cache); i += cache->sequences) {
        clear_slot(cache, i);
    }
    const PageRange ring = kv_cache_range(cache, PAGES_WINDOW, length, length);
    cache->slots[sequence] = (CacheSlot){length, length, cache->has_rings ? ring.first : 0};
}

static void share(KvCache *cache, uint32_t sequence, uint32_t source, uint32_t position) {
    for (uint32_t i = 0; i < cache_pages_for(position); i++) {
        const uint32_t page = kv_cache_page_table(cache, source)[i];
        kv_cache_page_table(cache, sequence)[i] = page;
        page_pool_hold(&cache->store.pools[PAGES_CONTEXT], page);
    }
    cache->is_replaced[sequence] = true;
    cache->slots[sequence].length = position;
}

static void copy_slot(KvCache *cache, uint32_t to, uint32_t from, uint32_t position) {
    clear_slot(cache, to);
    for (uint32_t i = 0; i < fixed_entries(cache); i++) {
        const uint32_t page = fixed_table(cache, to)[i] = fixed_table(cache, from)[i];
        if (page != NO_PAGE) {
            page_pool_hold(&cache->store.pools[fixed_kind(cache, i)], page);
        }
    }
    cache->slots[to] = cache->slots[from];
    cache->slots[to].length = position;
}

void kv_cache_apply(KvCache *cache, const CacheEdit *edit) {
    switch (edit->kind) {
    case EDIT_CUT:
        kv_cache_cut(cache, edit->to, edit->position);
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

static uint64_t first_kept_page(CacheSlot slot, uint32_t ring_pages) {
    return size_max(size_sub(cache_pages_for(slot.furthest), ring_pages), slot.first_page);
}

bool kv_cache_ring_has(const KvCache *cache, uint32_t slot, uint32_t index) {
    return index >= first_kept_page(cache->slots[slot], cache->layout.ring_pages);
}

/* Whether `slot` has the sliding-window or recurrent state to continue from `position`. */
static bool slot_serves(const KvCache *cache, CacheSlot slot, uint32_t position) {
    if (cache->is_recurrent && position != slot.length) {
        return false;
    }
    EACH_LAYER(cache, layer) {
        const uint64_t overwritten_pages = first_kept_page(slot, layer->ring_pages);
        if (layer->window != 0 &&
            size_sub(position + 1, layer->window) < overwritten_pages * CACHE_PAGE_TOKENS) {
            return false;
        }
    }
    return true;
}

uint32_t kv_cache_find_slot(const KvCache *cache, uint32_t sequence, uint32_t *position) {
    uint32_t best = NO_CACHE_SLOT;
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
    (void)kv_cache_find_slot(cache, sequence, &position);
    return position;
}

static void copy_fixed_state(KvCache *cache, uint32_t to, uint32_t from, uint32_t position) {
    if (from != NO_CACHE_SLOT && from != to && (cache->has_rings || cache->is_recurrent)) {
        kv_cache_apply(cache, &(CacheEdit){EDIT_COPY, to, from, position});
    }
}

uint32_t kv_cache_trim(KvCache *cache, uint32_t sequence, uint32_t position) {
    const uint32_t slot = kv_cache_find_slot(cache, sequence, &position);
    if (position < cache->slots[sequence].length) {
        kv_cache_apply(cache, &(CacheEdit){EDIT_CUT, sequence, sequence, position});
    }
    copy_fixed_state(cache, sequence, slot, position);
    return position;
}

uint32_t kv_cache_fork(KvCache *cache, uint32_t sequence, uint32_t source, uint32_t position) {
    const uint32_t slot = kv_cache_find_slot(cache, source, &position);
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

static bool is_writable(const Page *page) {
    return page->memory != NULL && !page_is_shared(page);
}

bool kv_cache_rewind(KvCache *cache, uint32_t sequence, uint32_t position, uint32_t length) {
    const uint32_t slot = cache->snapshots * cache->sequences + sequence;
    if (cache->on_edit != NULL || cache->has_rings || position == 0 ||
        cache->slots[slot].length != position) {
        return false;
    }
    PageStore *store = &cache->store;
    Page *pages = store->pools[PAGES_RECURRENT].pages;
    uint32_t *live = kv_cache_entry(cache, PAGES_RECURRENT, sequence, 0);
    uint32_t *saved = kv_cache_entry(cache, PAGES_RECURRENT, slot, 0);
    if (is_writable(&pages[*saved])) { /* the snapshot has served, so its page needs no copy */
        const uint32_t rejected = *live;
        *live = *saved;
        *saved = rejected;
        (void)page_store_open(store, &pages[*live], true, NULL);
    } else {
        const CacheTrouble trouble = store->trouble;
        if (!is_writable(&pages[*live]) ||
            page_store_copy(store, &pages[*live], &pages[*saved], NULL) != SNUG_OK) {
            store->trouble = trouble;
            return false;
        }
    }
    page_store_close(store, &pages[*live]);
    clear_slot(cache, slot);
    kv_cache_cut(cache, sequence, length);
    return true;
}

uint32_t kv_cache_common_pages(const KvCache *cache, uint32_t first, uint32_t second) {
    const uint64_t most =
        size_min(cache->slots[first].length, cache->slots[second].length) / CACHE_PAGE_TOKENS;
    uint32_t common = 0;
    while (common < most && kv_cache_page_table(cache, first)[common] ==
                                kv_cache_page_table(cache, second)[common]) {
        common++;
    }
    return common;
}
