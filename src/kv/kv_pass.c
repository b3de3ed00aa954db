#include "kv/kv_pass.h"

#include <string.h>

/* A sequence counts as in use for this many passes after its last one, since jobs take turns. */
#define IN_USE_PASSES 16
/* Without a disk, a page that gives way must be computed again, which costs as much as streaming
 * weights in its place for about this many passes. */
#define STALE_PASSES 1024
#define TICKS_PER_PASS 2

static Page *page_at(const KvCache *cache, PageKind kind, uint32_t page) {
    return &cache->store.pools[kind].pages[page];
}

static bool was_used_within(const KvCache *cache, uint32_t sequence, uint32_t passes) {
    const uint32_t clock = cache->uses[sequence].clock;
    return clock != 0 && cache->store.clock - clock <= passes * TICKS_PER_PASS;
}

void kv_pass_rest(KvCache *cache, uint32_t sequence) {
    if (cache->store.spill_folder != NULL) {
        cache->uses[sequence].clock = 0;
    }
}

bool kv_pass_is_stale(const KvCache *cache, uint32_t sequence) {
    return cache->store.spill_folder == NULL && !was_used_within(cache, sequence, STALE_PASSES);
}

/* ---- The demand for room ---- */

/* Touches what the sequences in use have so far, and returns its size. With `only_last`, that is
 * just the pages that they will write next, which should be the last to go. */
static uint64_t touch_pages_in_use(KvCache *cache, bool only_last) {
    uint64_t bytes = 0;
    for (uint32_t sequence = 0; sequence < cache->sequences; sequence++) {
        const uint32_t length =
            (uint32_t)size_min(cache->uses[sequence].position, cache->slots[sequence].length);
        for (PageKind kind = 0;
             kind < PAGE_KINDS && length > 0 && was_used_within(cache, sequence, IN_USE_PASSES);
             kind++) {
            const PageRange range = kv_cache_range(cache, kind, length, length);
            for (uint64_t i = size_max(range.first, only_last ? range.end - 1 : 0); i < range.end;
                 i++) {
                const uint32_t page = *kv_cache_entry(cache, kind, sequence, (uint32_t)i);
                bytes += page != NO_PAGE
                             ? page_store_touch(&cache->store, page_at(cache, kind, page))
                             : 0;
            }
        }
    }
    return bytes;
}

static PageRange written_range(const KvCache *cache, PageKind kind, const Span *span) {
    PageRange range = kv_cache_range(cache, kind, span->position, span->position + span->count);
    range.first = (uint32_t)size_max(range.first, span->position / CACHE_PAGE_TOKENS);
    return range;
}

/* Whether a page that a span writes also holds what came before the span. */
static bool is_continued(PageKind kind, const Span *span, uint32_t index) {
    return span->position > (kind == PAGES_RECURRENT ? 0 : index * CACHE_PAGE_TOKENS);
}

static uint64_t new_bytes_for(const KvCache *cache, const Span *span) {
    uint64_t bytes = 0;
    for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
        const PageRange range = written_range(cache, kind, span);
        for (uint32_t i = range.first; i < range.end; i++) {
            const bool is_new = !is_continued(kind, span, i) ||
                                page_is_shared(page_at(
                                    cache, kind, *kv_cache_entry(cache, kind, span->sequence, i)));
            bytes += is_new ? cache->layout.page_bytes[kind] : 0;
        }
    }
    return bytes;
}

static snug_status ask_for_room(KvCache *cache, const Span *spans, uint32_t count,
                                snug_error *error) {
    PageStore *store = &cache->store;
    uint64_t new_bytes = 0;
    for (const Span *next = spans; next < spans + count;) {
        const Span span = span_take_branches(&next, spans + count);
        cache->uses[span.sequence] = (SequenceUse){store->clock, span.position};
        new_bytes += new_bytes_for(cache, &span);
    }
    uint64_t wanted = new_bytes + touch_pages_in_use(cache, false);
    (void)touch_pages_in_use(cache, true);
    if (store->spill_folder == NULL) {
        wanted += page_store_recent_bytes(store, STALE_PASSES * TICKS_PER_PASS);
    }
    TRY(page_store_ask(store, wanted, new_bytes, error));
    /* A stream buffer that was sized for more room would keep the pass's own pages out. */
    const bool is_oversized =
        store->stream_buffer.bytes > state_stream_bytes(&cache->layout, store->room_bytes);
    return is_oversized || wanted <= store->room_bytes ? page_store_size_stream(store, 0, error)
                                                       : SNUG_OK;
}

/* ---- Pages to write ---- */

/* Copy on write: replaces `*entry` by a copy if it is shared. If only its names share it, and there
 * is no room for a copy, it loses them instead. */
static snug_status unshare(KvCache *cache, PageKind kind, uint32_t *entry, snug_error *error) {
    PagePool *pool = &cache->store.pools[kind];
    Page *original = &pool->pages[*entry];
    if (page_is_shared(original) && (original->holders > 1 || pool->available > 0)) {
        const uint32_t copy = page_pool_allocate(pool);
        const snug_status status =
            page_store_copy(&cache->store, &pool->pages[copy], original, error);
        page_pool_release(pool, status == SNUG_OK ? *entry : copy);
        if (status == SNUG_OK) {
            *entry = copy;
        }
        if (status == SNUG_OK || original->holders > 1 || original->is_lost ||
            cache->store.trouble == TROUBLE_NONE) {
            return status;
        }
        cache->store.trouble = TROUBLE_NONE;
    }
    page_pool_forget(pool, *entry);
    return SNUG_OK;
}

snug_status kv_pass_lengthen(KvCache *cache, uint32_t sequence, uint32_t end, snug_error *error) {
    CacheSlot *slot = &cache->slots[sequence];
    uint32_t *table = kv_cache_page_table(cache, sequence);
    if (end <= slot->length) {
        return SNUG_OK;
    }
    if (kv_cache_pages_wanted(cache, sequence, end) > kv_cache_pool(cache)->available) {
        return FAIL(error, SNUG_FAILED,
                    "the KV cache has run out of pages, which is a bug in Snug");
    }
    if (slot->length % CACHE_PAGE_TOKENS != 0) {
        TRY(unshare(cache, PAGES_CONTEXT, &table[slot->length / CACHE_PAGE_TOKENS], error));
    }
    for (uint32_t i = cache_pages_for(slot->length); i < cache_pages_for(end); i++) {
        table[i] = page_pool_allocate(&cache->store.pools[PAGES_CONTEXT]);
    }
    slot->length = end;
    slot->furthest = (uint32_t)size_max(slot->furthest, end);
    return SNUG_OK;
}

static snug_status open_page(KvCache *cache, PageKind kind, const Span *span, uint32_t index,
                             snug_error *error) {
    PagePool *pool = &cache->store.pools[kind];
    uint32_t *entry = kv_cache_entry(cache, kind, span->sequence, index);
    const bool continues = is_continued(kind, span, index);
    /* kv_pass_lengthen has taken all that a span may take from the pool of the whole context. In a
     * cluster a fork may share the page since then, but only its tokens before the span. */
    if (kind != PAGES_CONTEXT && continues) {
        TRY(unshare(cache, kind, entry, error));
    } else if (kind != PAGES_CONTEXT) {
        if (*entry != NO_PAGE) {
            page_pool_release(pool, *entry);
        }
        *entry = page_pool_allocate(pool);
    }
    Page *page = &pool->pages[*entry];
    /* What a private job or another user left in this memory must not reach the prompt cache. */
    if (!continues && page->memory != NULL && kind != PAGES_RECURRENT) {
        memset(page->memory, 0, cache->layout.page_bytes[kind]);
    }
    return page_store_open(&cache->store, page, continues, error);
}

/* Opens the span's pages of the first `kinds` kinds. */
static snug_status open_span(KvCache *cache, const Span *span, uint32_t kinds, snug_error *error) {
    TRY(kv_pass_lengthen(cache, span->sequence, span->position + span->count, error));
    for (PageKind kind = 0; kind < kinds; kind++) {
        const PageRange range = written_range(cache, kind, span);
        for (uint32_t i = range.first; i < range.end; i++) {
            TRY(open_page(cache, kind, span, i, error));
        }
    }
    return SNUG_OK;
}

/* ---- Pages to read ---- */

/* Loads the spilled pages of the spans for which there is room, and says whether others are left.
 */
static snug_status load_spilled(KvCache *cache, const Span *spans, uint32_t count, bool *any_left,
                                snug_error *error) {
    *any_left = false;
    for (const Span *span = spans; span < spans + count && !*any_left; span++) {
        for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
            const PageRange range =
                kv_cache_range(cache, kind, span->position, span->position + span->count);
            for (uint32_t i = range.end; i-- > range.first && !*any_left;) {
                Page *page = page_at(cache, kind, *kv_cache_entry(cache, kind, span->sequence, i));
                TRY(page_is_spilled(page) ? page_store_try_load(&cache->store, page, error)
                                          : SNUG_OK);
                *any_left = page_is_spilled(page);
            }
        }
    }
    return SNUG_OK;
}

static snug_status ready_reads(KvCache *cache, const Span *spans, uint32_t count,
                               snug_error *error) {
    PageStore *store = &cache->store;
    bool any_left = false;
    TRY(store->spilled_bytes > 0 ? load_spilled(cache, spans, count, &any_left, error) : SNUG_OK);
    const uint64_t bytes = state_stream_bytes(&cache->layout, store->room_bytes);
    return any_left ? page_store_size_stream(store, bytes, error) : SNUG_OK;
}

static snug_status begin(KvCache *cache, const Span *spans, uint32_t count, uint32_t written_kinds,
                         snug_error *error) {
    cache->store.trouble = TROUBLE_NONE;
    cache->store.clock++;
    for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
        spill_file_trim(&cache->store.files[kind]);
    }
    snug_status status = ask_for_room(cache, spans, count, error);
    for (const Span *next = spans; next < spans + count && status == SNUG_OK;) {
        const Span span = span_take_branches(&next, spans + count);
        status = open_span(cache, &span, written_kinds, error);
    }
    status = status == SNUG_OK ? ready_reads(cache, spans, count, error) : status;
    for (const Span *next = spans; next < spans + count && status != SNUG_OK;) {
        const Span span = span_take_branches(&next, spans + count);
        kv_cache_cut(cache, span.sequence, span.position);
    }
    cache->store.clock += status != SNUG_OK;
    return status;
}

snug_status kv_pass_begin(KvCache *cache, const Span *spans, uint32_t count, snug_error *error) {
    return begin(cache, spans, count, PAGE_KINDS, error);
}

snug_status kv_pass_begin_draft(KvCache *cache, const Span *spans, uint32_t count,
                                snug_error *error) {
    return begin(cache, spans, count, spans[0].count > 0 ? PAGES_CONTEXT + 1 : 0, error);
}

void kv_pass_end_draft(KvCache *cache, const Span *spans, uint32_t count) {
    for (const Span *span = spans; span < spans + count; span++) {
        kv_cache_cut(cache, span->sequence, span->position);
    }
    cache->store.clock++;
}

void kv_pass_end(KvCache *cache, const Span *spans, uint32_t count) {
    for (const Span *next = spans; next < spans + count;) {
        const Span span = span_take_branches(&next, spans + count);
        cache->uses[span.sequence].position += span.count;
    }
    cache->store.clock++;
}

Page *kv_pass_page(const KvCache *cache, const CacheLayer *layer, uint32_t sequence,
                   uint32_t index) {
    return page_at(cache, layer->kind, *kv_cache_entry(cache, layer->kind, sequence, index));
}

float *kv_pass_recurrent_state(const KvCache *cache, uint32_t state, const Span *span) {
    const CacheLayer *layer = &cache->layers[state];
    uint8_t *memory = kv_pass_page(cache, layer, span->sequence, 0)->memory + layer->part.offset;
    if (span->position == 0) {
        memset(memory, 0, layer->part.bytes);
    }
    return (float *)memory;
}
