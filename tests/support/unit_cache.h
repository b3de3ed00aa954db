/* A KV cache without a model. In place of keys, values and recurrent state it stores a hash of the
 * text up to each token, so a test can tell exactly what any sequence must contain. */
#ifndef SNUG_TESTS_SUPPORT_UNIT_CACHE_H
#define SNUG_TESTS_SUPPORT_UNIT_CACHE_H

#include "kv/page_stream.h"
#include "unit.h"

#ifndef UNIT_CONTEXT_PAGES
#define UNIT_CONTEXT_PAGES 10
#endif
#define UNIT_SPILL_FOLDER "/tmp"

enum { PAGE = CACHE_PAGE_TOKENS, CONTEXT = UNIT_CONTEXT_PAGES * PAGE, BATCH = 32, WINDOW = 70 };

/* Every cache has two layers of full attention. The first two flags add a layer each. */
enum { PAGES_ONLY = 0, WITH_WINDOW = 1, WITH_RECURRENCE = 2, CACHE_KINDS = 4, WITH_DISK = 4 };

typedef struct UnitCache {
    Ledger ledger;
    Op ops[4];
    GraphValue value;
    Graph graph;
    Plan plan;
    Reader *reader;
    KvCache cache;
    uint32_t streamed_parts; /* how many parts of scans came from the disk */
    snug_error error;        /* of the last pass that failed */
} UnitCache;

static inline void unit_cache_add_attention(UnitCache *unit, uint32_t kv_heads, uint32_t window) {
    const uint32_t state = unit->graph.op_count++;
    unit->ops[state] = (Op){.kind = OP_ATTENTION,
                            .attention = {.state = state,
                                          .heads = kv_heads,
                                          .kv_heads = kv_heads,
                                          .head_size = 32,
                                          .window = window}};
}

/* With 0 `pages`, each sequence has a whole context of them. */
static inline KvCache *unit_cache_init(UnitCache *unit, unsigned kind, uint32_t sequences,
                                       uint32_t snapshots, uint32_t pages) {
    *unit = (UnitCache){.graph = {.ops = unit->ops, .values = &unit->value}};
    ledger_init(&unit->ledger, 64 * MIB);
    unit_cache_add_attention(unit, 1, 0);
    if (kind & WITH_WINDOW) {
        unit_cache_add_attention(unit, 1, WINDOW);
    }
    if (kind & WITH_RECURRENCE) {
        const uint32_t state = unit->graph.op_count++;
        unit->ops[state] = (Op){.kind = OP_CONVOLVE, .convolve = {state, .columns = 8, .taps = 4}};
    }
    unit_cache_add_attention(unit, 2, 0);
    unit->graph.state_count = unit->graph.op_count;
    unit->plan = (Plan){.request = {.graph = &unit->graph,
                                    .sequences = sequences,
                                    .snapshots = snapshots,
                                    .shared_tokens = pages * PAGE,
                                    .cache = {TYPE_F16, TYPE_F16},
                                    .spill_folder = kind & WITH_DISK ? UNIT_SPILL_FOLDER : NULL},
                        .context = CONTEXT,
                        .batch = BATCH};
    assert_int_equal(reader_create(&unit->ledger, &unit->reader, NULL), SNUG_OK);
    assert_int_equal(kv_cache_init(&unit->cache, &unit->ledger, &unit->plan, unit->reader, NULL),
                     SNUG_OK);
    return &unit->cache;
}

static inline void unit_cache_free(UnitCache *unit) {
    kv_cache_release(&unit->cache);
    reader_destroy(unit->reader);
    assert_int_equal(atomic_load(&unit->ledger.used), 0);
}

static inline uint64_t unit_hash_step(uint64_t hash, int32_t token) {
    return unit_mix(hash ^ (uint32_t)token);
}

/* The hash of a text up to each of its tokens. */
typedef struct UnitHashes {
    uint64_t at[CONTEXT];
} UnitHashes;

static inline UnitHashes unit_hashes(const int32_t *tokens, uint32_t count) {
    UnitHashes hashes = {0};
    for (uint32_t i = 0; i < count; i++) {
        hashes.at[i] = unit_hash_step(i > 0 ? hashes.at[i - 1] : 0, tokens[i]);
    }
    return hashes;
}

/* A token's place in a layer's part of a page. The places are spread over the whole part. */
static inline uint64_t *unit_cell(const CacheLayer *layer, uint8_t *part, uint32_t position) {
    return (uint64_t *)(part + position % PAGE * (layer->part.bytes / PAGE));
}

static inline uint32_t unit_window_start(const Op *op, uint32_t position) {
    return op->attention.window != 0 ? (uint32_t)size_sub(position + 1, WINDOW) : 0;
}

/* ---- Passes ---- */

/* Stands in for attention: stores a span's tokens, and checks all that they read. */
static inline void unit_attend(UnitCache *unit, PageStream *stream, const Op *op, const Span *span,
                               const UnitHashes *hashes) {
    enum { SEGMENT = CACHE_SEGMENT_PAGES * PAGE };
    LayerScan scan = page_stream_scan(stream, op, span);
    uint8_t *const *pages = scan.span.pages;
    const uint32_t end = span->position + span->count;
    for (uint32_t at = span->position; at < end; at++) {
        uint64_t *cell = unit_cell(scan.layer, pages[at / PAGE % scan.span.page_count], at);
        cell[0] = hashes->at[at] + op_state(op);
    }
    uint32_t at = unit_window_start(op, span->position);
    while (scan.has_spilled ? page_stream_acquire(stream, &scan) : at < end) {
        assert_true(!scan.has_spilled || scan.first_segment == at / SEGMENT);
        unit->streamed_parts += scan.holds_slot;
        for (; at < end && (!scan.has_spilled || at / SEGMENT < scan.end_segment); at++) {
            const bool is_lost =
                kv_pass_page(&unit->cache, scan.layer, span->sequence, at / PAGE)->is_lost;
            assert_int_equal(*unit_cell(scan.layer, pages[at / PAGE % scan.span.page_count], at),
                             is_lost ? 0 : hashes->at[at] + op_state(op));
        }
    }
    assert_int_equal(at, end);
}

/* Stands in for one forward pass. `texts` has the tokens of each span's whole sequence. */
static inline snug_status unit_cache_pass(UnitCache *unit, const Span *spans,
                                          const int32_t *const *texts, uint32_t count) {
    KvCache *cache = &unit->cache;
    TRY(kv_pass_begin(cache, spans, count, &unit->error));
    PageStream stream;
    page_stream_begin(&stream, cache, &unit->graph, 0, unit->graph.op_count, spans, count);
    for (const Op *op = unit->ops; op < unit->ops + unit->graph.op_count; op++) {
        for (uint32_t i = 0; i < count; i++) {
            const uint32_t end = spans[i].position + spans[i].count;
            const UnitHashes hashes = unit_hashes(texts[i], end);
            if (op_attention(op) != NULL) {
                unit_attend(unit, &stream, op, &spans[i], &hashes);
                continue;
            }
            uint64_t *state = (uint64_t *)kv_pass_recurrent_state(cache, op_state(op), &spans[i]);
            for (uint32_t at = spans[i].position; at < end; at++) {
                *state = unit_hash_step(*state, texts[i][at]);
            }
            assert_int_equal(*state, hashes.at[end - 1]);
        }
    }
    assert_int_equal(stream.popped, stream.pushed);
    page_stream_end(&stream);
    kv_pass_end(cache, spans, count);
    unit->error = stream.failure;
    return stream.failure.status;
}

/* Lengthens a sequence to the first `end` of `tokens`, or until a pass fails. */
static inline snug_status unit_cache_try(UnitCache *unit, uint32_t sequence, const int32_t *tokens,
                                         uint32_t end) {
    for (uint32_t at = unit->cache.slots[sequence].length; at < end; at += BATCH) {
        const Span span = {
            .sequence = sequence, .position = at, .count = (uint32_t)size_min(end - at, BATCH)};
        TRY(unit_cache_pass(unit, &span, &tokens, 1));
    }
    return SNUG_OK;
}

static inline void unit_cache_evaluate(UnitCache *unit, uint32_t sequence, const int32_t *tokens,
                                       uint32_t end) {
    if (unit_cache_try(unit, sequence, tokens, end) != SNUG_OK) {
        fail_msg("%s", unit->error.message);
    }
}

/* ---- Checks, which leave the cache as it is ---- */

/* A layer's part of a page, wherever that is. A copy from the disk lasts until the next call. */
static inline uint8_t *unit_cache_peek(UnitCache *unit, const CacheLayer *layer, uint32_t sequence,
                                       uint32_t index) {
    static _Alignas(OS_DIRECT_ALIGNMENT) uint8_t copy[16 * KIB];
    const Page *page = kv_pass_page(&unit->cache, layer, sequence, index);
    if (page->memory != NULL) {
        return page->memory + layer->part.offset;
    }
    assert_true(page_is_spilled(page) && layer->part.bytes <= sizeof copy);
    assert_int_equal(spill_file_read_part(&unit->cache.store.files[layer->kind], layer->part,
                                          page->block, 1, copy),
                     0);
    return copy;
}

/* Asserts that a sequence has all that the token after the first `length` of `tokens` reads. */
static inline void unit_cache_check(UnitCache *unit, uint32_t sequence, const int32_t *tokens,
                                    uint32_t length) {
    assert_int_equal(unit->cache.slots[sequence].length, length);
    const UnitHashes hashes = unit_hashes(tokens, length);
    for (const Op *op = unit->ops; length > 0 && op < unit->ops + unit->graph.op_count; op++) {
        const CacheLayer *layer = &unit->cache.layers[op_state(op)];
        if (op_attention(op) == NULL) {
            assert_int_equal(*(uint64_t *)unit_cache_peek(unit, layer, sequence, 0),
                             hashes.at[length - 1]);
            continue;
        }
        uint8_t *part = NULL;
        for (uint32_t at = unit_window_start(op, length); at < length; at++) {
            part = part == NULL || at % PAGE == 0
                       ? unit_cache_peek(unit, layer, sequence, at / PAGE)
                       : part;
            assert_int_equal(*unit_cell(layer, part, at), hashes.at[at] + op_state(op));
        }
    }
}

/* How many entries of the page tables list a page. */
static inline uint32_t unit_cache_holders(const KvCache *cache, PageKind kind, uint32_t page) {
    const bool is_fixed = kind != PAGES_CONTEXT;
    uint32_t holders = 0;
    for (uint32_t slot = 0; slot < cache->sequences * (1 + is_fixed * cache->snapshots); slot++) {
        const uint32_t entries[PAGE_KINDS] = {cache_pages_for(cache->slots[slot].length),
                                              cache->layout.ring_pages, 1};
        for (uint32_t i = 0; i < entries[kind]; i++) {
            holders += *kv_cache_entry(cache, kind, slot, i) == page;
        }
    }
    return holders;
}

/* Asserts that the counts of the pools and of the store agree with the page tables and the pages.
 */
static inline void unit_cache_check_pool(const KvCache *cache) {
    const PageStore *store = &cache->store;
    uint64_t resident = store->stream_buffer.bytes, spilled = 0;
    for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
        const PagePool *pool = &store->pools[kind];
        uint32_t available = 0, cached = 0, blocks = 0, used_blocks = 0;
        for (uint32_t page = 0; page < pool->count; page++) {
            const Page *entry = &pool->pages[page];
            /* Most pages of a pool with a disk are never used, and are not worth a search. */
            if (pool->count < 1000 || entry->holders > 0 || entry->used_at != 0) {
                assert_int_equal(entry->holders, unit_cache_holders(cache, kind, page));
            }
            for (const PageName *name = entry->names; name < entry->names + PAGE_NAMES; name++) {
                if (name->is_set) {
                    assert_int_equal(page_pool_find(pool, name->key), page);
                    assert_true(entry->memory != NULL || entry->block != NO_BLOCK);
                }
            }
            if (entry->block != NO_BLOCK) {
                assert_true(store->files[kind].is_used[entry->block] && !page_is_empty(entry));
                blocks++;
            }
            used_blocks += store->files[kind].is_used[page];
            available += entry->holders == 0;
            cached += entry->holders == 0 && page_is_named(entry);
            resident += entry->memory != NULL ? store->files[kind].page_bytes : 0;
            spilled += page_is_spilled(entry) ? store->files[kind].page_bytes : 0;
        }
        assert_int_equal(pool->available, available);
        assert_int_equal(pool->cached, cached);
        assert_int_equal(used_blocks, blocks);
    }
    assert_int_equal(store->resident_bytes, resident);
    assert_int_equal(store->spilled_bytes, spilled);
    assert_in_range(resident, 0, store->room_bytes);
}

/* A text of CONTEXT tokens. Texts with different seeds share exactly their first `shared`. */
typedef struct UnitText {
    int32_t tokens[CONTEXT];
} UnitText;

static inline UnitText unit_text(uint32_t seed, uint32_t shared) {
    UnitText text;
    for (uint32_t i = 0; i < CONTEXT; i++) {
        text.tokens[i] = (int32_t)(i < shared ? i : (seed + 1) * CONTEXT + i);
    }
    return text;
}

#endif
