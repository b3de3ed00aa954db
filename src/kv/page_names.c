#include "kv/page_names.h"

#include "base/hash.h"

#include <string.h>

static bool pages_outlive(const Sequence *sequence) {
    return sequence->cache->on_edit == NULL && sequence->owner.private_job == 0;
}

/* The key that the first page's key derives from. It separates owners and LongRoPE's angles. */
static PageKey root_key(const Sequence *sequence) {
    return (PageKey){{sequence->owner.scope, sequence->extended}};
}

static uint32_t page_end(uint32_t index, uint32_t length) {
    return (uint32_t)size_min(((uint64_t)index + 1) * CACHE_PAGE_TOKENS, length);
}

/* The key of page `index` as far as `length` tokens go. The hash is cryptographic, because a
 * collision would hand one user's context to another. */
static PageKey child_key(PageKey parent, const Sequence *sequence, uint32_t index,
                         uint32_t length) {
    const size_t first = (size_t)index * CACHE_PAGE_TOKENS;
    Hasher hasher = hash_sha256();
    hash_add(&hasher, &parent, sizeof parent);
    hash_add(&hasher, sequence->tokens + first,
             (page_end(index, length) - first) * sizeof *sequence->tokens);
    const HashDigest digest = hash_finish(&hasher);
    PageKey key;
    memcpy(&key, digest.bytes, sizeof key);
    return key;
}

static bool is_needed(const KvCache *cache, PageKind kind, uint32_t index, uint32_t length) {
    const PageRange range = kv_cache_range(cache, kind, length, length);
    return index >= range.first && index < range.end;
}

/* ---- Naming ---- */

/* Names what a slot needs to go on from `length`, in the first `kinds` kinds of page. */
static void give_names(const Sequence *sequence, uint32_t slot, uint32_t length, PageKind kinds) {
    KvCache *cache = sequence->cache;
    PageKey key = root_key(sequence);
    for (uint32_t i = 0; pages_outlive(sequence) && i < cache_pages_for(length); i++) {
        key = child_key(key, sequence, i, length);
        for (PageKind kind = 0; kind < kinds; kind++) {
            if (is_needed(cache, kind, i, length)) {
                page_pool_name(&cache->store.pools[kind], *kv_cache_entry(cache, kind, slot, i),
                               key, page_end(i, length) <= sequence->exact_length);
            }
        }
    }
}

void page_names_give_full(const Sequence *sequence) {
    give_names(sequence, sequence->index,
               (uint32_t)size_round_down(sequence->length, CACHE_PAGE_TOKENS), PAGES_CONTEXT + 1);
}

static void give_names_up_to(const Sequence *sequence, uint32_t position) {
    const uint32_t slot = kv_cache_find_slot(sequence->cache, sequence->index, &position);
    give_names(sequence, slot, position, PAGE_KINDS);
}

void page_names_give_ends(const Sequence *sequence) {
    const KvCache *cache = sequence->cache;
    give_names_up_to(sequence, sequence->length);
    for (uint32_t i = 1; cache->is_recurrent && i <= cache->snapshots; i++) {
        give_names_up_to(sequence, cache->slots[sequence->index + i * cache->sequences].length);
    }
    /* This comes last, so that it wins a page's second name. */
    give_names_up_to(sequence, sequence->stable_length);
}

/* ---- Finding ---- */

/* A walk along a prompt's pages. */
typedef struct Walk {
    const Sequence *sequence;
    bool needs_exact;
    uint32_t own_pages; /* of the whole context: the full pages that the sequence has already */
    uint32_t index;
    PageKey parent, whole; /* the keys of the page before, and of all of page `index` */
    uint32_t limit;        /* the longest prefix that is of use */
} Walk;

static Walk walk_start(const Sequence *sequence, const PrefixQuery *query) {
    Walk walk = {.sequence = sequence,
                 .needs_exact = query->reuse == REUSE_EXACT,
                 .own_pages = sequence->length / CACHE_PAGE_TOKENS,
                 .parent = root_key(sequence),
                 .limit = query->count - 1};
    walk.whole = child_key(walk.parent, sequence, 0, query->count);
    return walk;
}

static bool walk_has_page(const Walk *walk) {
    return walk->index < cache_pages_for(walk->limit);
}

static void walk_advance(Walk *walk) {
    walk->parent = walk->whole;
    walk->index++;
    if (walk_has_page(walk)) {
        walk->whole = child_key(walk->parent, walk->sequence, walk->index, walk->limit + 1);
    }
}

static uint32_t find_named(const Walk *walk, PageKind kind, PageKey key, bool *is_exact) {
    const PagePool *pool = &walk->sequence->cache->store.pools[kind];
    const uint32_t page = pool->count > 0 ? page_pool_find(pool, key, is_exact) : NO_PAGE;
    return page != NO_PAGE && walk->needs_exact && !*is_exact ? NO_PAGE : page;
}

/* Finds the walk's page as far as `key` goes. A page of attention may as well hold more tokens. */
static uint32_t find_page(const Walk *walk, PageKind kind, PageKey key, bool *is_exact) {
    const uint32_t page = find_named(walk, kind, key, is_exact);
    return page != NO_PAGE || kind == PAGES_RECURRENT
               ? page
               : find_named(walk, kind, walk->whole, is_exact);
}

static bool has_page(const Walk *walk, PageKind kind, PageKey key) {
    bool is_exact;
    return (kind == PAGES_CONTEXT && walk->index < walk->own_pages) ||
           find_page(walk, kind, key, &is_exact) != NO_PAGE;
}

/* Whether the sequence could go on from `length`, which lies in the walk's page. All window pages
 * from `ring_first` up to that page are known to be there. */
static bool can_resume(const Walk *walk, uint32_t ring_first, uint32_t length) {
    const KvCache *cache = walk->sequence->cache;
    if (kv_cache_range(cache, PAGES_WINDOW, length, length).first < ring_first &&
        cache->has_rings) {
        return false;
    }
    const PageKey key = child_key(walk->parent, walk->sequence, walk->index, length);
    for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
        if (is_needed(cache, kind, walk->index, length) && !has_page(walk, kind, key)) {
            return false;
        }
    }
    return true;
}

static uint32_t longest_named_prefix(Walk walk) {
    uint32_t best = walk.sequence->length;
    for (uint32_t ring_first = 0; walk_has_page(&walk); walk_advance(&walk)) {
        const uint64_t start = size_max(best, (uint64_t)walk.index * CACHE_PAGE_TOKENS);
        for (uint32_t length = page_end(walk.index, walk.limit); length > start; length--) {
            if (can_resume(&walk, ring_first, length)) {
                best = length;
                break;
            }
        }
        if (!has_page(&walk, PAGES_CONTEXT, walk.whole)) {
            break;
        }
        ring_first = has_page(&walk, PAGES_WINDOW, walk.whole) ? ring_first : walk.index + 1;
    }
    return best;
}

void page_names_extend(Sequence *sequence, const PrefixQuery *query) {
    if (!pages_outlive(sequence) || query->reuse == REUSE_NOTHING) {
        return;
    }
    KvCache *cache = sequence->cache;
    Walk walk = walk_start(sequence, query);
    const uint32_t length = longest_named_prefix(walk);
    if (length == sequence->length) {
        return;
    }
    kv_cache_restore(cache, sequence->index, walk.own_pages, length);
    uint32_t exact_length = sequence->exact_length < walk.own_pages * CACHE_PAGE_TOKENS
                                ? sequence->exact_length
                                : length;
    for (; walk.index < cache_pages_for(length); walk_advance(&walk)) {
        const PageKey key = child_key(walk.parent, sequence, walk.index, length);
        for (PageKind kind = walk.index < walk.own_pages ? PAGES_WINDOW : PAGES_CONTEXT;
             kind < PAGE_KINDS; kind++) {
            bool is_exact = true;
            if (is_needed(cache, kind, walk.index, length)) {
                const uint32_t page = find_page(&walk, kind, key, &is_exact);
                page_pool_hold(&cache->store.pools[kind], page);
                *kv_cache_entry(cache, kind, sequence->index, walk.index) = page;
            }
            if (!is_exact) {
                exact_length =
                    (uint32_t)size_min(exact_length, (uint64_t)walk.index * CACHE_PAGE_TOKENS);
            }
        }
    }
    sequence->length = length;
    sequence->exact_length = exact_length;
}
