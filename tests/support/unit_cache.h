/* A KV cache without a model. In place of keys, values and recurrent state it stores a hash of the
 * text up to each token, so a test can tell exactly what any sequence must contain. */
#ifndef SNUG_TESTS_SUPPORT_UNIT_CACHE_H
#define SNUG_TESTS_SUPPORT_UNIT_CACHE_H

#include "kv/kv_cache.h"
#include "unit.h"

enum { PAGE = CACHE_PAGE_TOKENS, CONTEXT = 10 * PAGE, BATCH = 32, WINDOW = 70 };

/* Every cache has two layers of full attention. These flags add a layer each. */
enum { PAGES_ONLY = 0, WITH_WINDOW = 1, WITH_RECURRENCE = 2, CACHE_KINDS = 4 };

typedef struct UnitCache {
    Ledger ledger;
    Op ops[4];
    Graph graph;
    Plan plan;
    KvCache cache;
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
    *unit = (UnitCache){.graph = {.ops = unit->ops}};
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
                                    .cache = {TYPE_F16, TYPE_F16}},
                        .context = CONTEXT,
                        .batch = BATCH};
    unit->plan.memory.regions[REGION_CACHE] =
        state_bytes(&unit->graph, &unit->plan.request, CONTEXT, BATCH);
    assert_int_equal(kv_cache_init(&unit->cache, &unit->ledger, &unit->plan, NULL), SNUG_OK);
    return &unit->cache;
}

static inline void unit_cache_free(UnitCache *unit) {
    kv_cache_release(&unit->cache);
    assert_int_equal(atomic_load(&unit->ledger.used), 0);
}

/* A token's place in an attention layer. The places are spread over the whole page. */
static inline uint64_t *unit_cache_cell(UnitCache *unit, const Op *op, uint32_t sequence,
                                        uint32_t position) {
    const AttentionSpan span = kv_cache_open(&unit->cache, op_state(op), sequence, position, 1);
    const uint64_t page_bytes = cpu_cache_page_bytes(&op->attention, span.types);
    const uint32_t page = span.pages[position / PAGE % span.page_count];
    return (uint64_t *)(span.cache + page * page_bytes + position % PAGE * (page_bytes / PAGE));
}

static inline uint64_t unit_hash_step(uint64_t hash, int32_t token) {
    return unit_mix(hash ^ (uint32_t)token);
}

/* Stands in for the forward passes that lengthen a sequence to the first `end` of `tokens`. */
static inline void unit_cache_evaluate(UnitCache *unit, uint32_t sequence, const int32_t *tokens,
                                       uint32_t end) {
    const uint32_t start = unit->cache.slots[sequence].length;
    uint64_t hash = 0;
    for (uint32_t at = 0; at < end; at++) {
        hash = unit_hash_step(hash, tokens[at]);
        for (const Op *op = unit->ops; at >= start && op < unit->ops + unit->graph.op_count; op++) {
            if (op_attention(op) != NULL) {
                *unit_cache_cell(unit, op, sequence, at) = hash + op_state(op);
            } else {
                uint64_t *state = (uint64_t *)kv_cache_open_recurrent(&unit->cache, op_state(op),
                                                                      sequence, at, 1);
                *state = unit_hash_step(*state, tokens[at]);
            }
        }
    }
}

/* Asserts that a sequence has all that the token after the first `length` of `tokens` reads. */
static inline void unit_cache_check(UnitCache *unit, uint32_t sequence, const int32_t *tokens,
                                    uint32_t length) {
    assert_int_equal(unit->cache.slots[sequence].length, length);
    uint64_t hash = 0;
    for (uint32_t at = 0; at < length; at++) {
        hash = unit_hash_step(hash, tokens[at]);
        for (const Op *op = unit->ops; op < unit->ops + unit->graph.op_count; op++) {
            const AttentionOp *attention = op_attention(op);
            if (attention != NULL && (attention->window == 0 || at + WINDOW > length)) {
                assert_int_equal(*unit_cache_cell(unit, op, sequence, at), hash + op_state(op));
            } else if (attention == NULL && at + 1 == length) {
                const float *state =
                    kv_cache_open_recurrent(&unit->cache, op_state(op), sequence, length, 0);
                assert_int_equal(*(const uint64_t *)state, hash);
            }
        }
    }
}

/* Asserts that the pool's counts agree with the page tables. */
static inline void unit_cache_check_pool(const KvCache *cache) {
    uint32_t available = 0, cached = 0;
    for (uint32_t page = 0; page < cache->pool.count; page++) {
        uint32_t holders = 0;
        for (uint32_t sequence = 0; sequence < cache->sequences; sequence++) {
            for (uint32_t i = 0; i < cache_pages_for(cache->slots[sequence].length); i++) {
                holders += kv_cache_page_table(cache, sequence)[i] == page;
            }
        }
        const Page *entry = &cache->pool.pages[page];
        assert_int_equal(entry->holders, holders);
        assert_true(!entry->has_key || page_pool_find(&cache->pool, entry->key) == page);
        available += holders == 0;
        cached += holders == 0 && entry->has_key;
    }
    assert_int_equal(cache->pool.available, available);
    assert_int_equal(cache->pool.cached, cached);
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
