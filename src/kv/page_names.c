#include "kv/page_names.h"

#include "base/hash.h"

#include <string.h>

static bool pages_outlive(const Sequence *sequence) {
    return sequence->cache->on_edit == NULL && sequence->owner.private_job == 0;
}

PageKey page_names_root_key(const Sequence *sequence) {
    return (PageKey){{sequence->owner.scope, sequence->extended}};
}

static uint32_t page_end(uint32_t index, uint32_t length) {
    return (uint32_t)size_min(((uint64_t)index + 1) * CACHE_PAGE_TOKENS, length);
}

/* The hash is cryptographic, because a collision would hand one user's context to another. */
PageKey page_names_child_key(PageKey parent, const Sequence *sequence, uint32_t index,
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

bool page_names_is_needed(const KvCache *cache, PageKind kind, uint32_t index, uint32_t length) {
    const PageRange range = kv_cache_range(cache, kind, length, length);
    return index >= range.first && index < range.end;
}

/* ---- Naming ---- */

/* Names what a slot needs to go on from `length`, in the first `kinds` kinds of page. */
static void give_names(const Sequence *sequence, uint32_t slot, uint32_t length, PageKind kinds) {
    KvCache *cache = sequence->cache;
    PageKey key = page_names_root_key(sequence);
    for (uint32_t i = 0; pages_outlive(sequence) && i < cache_pages_for(length); i++) {
        key = page_names_child_key(key, sequence, i, length);
        for (PageKind kind = 0; kind < kinds; kind++) {
            if (page_names_is_needed(cache, kind, i, length)) {
                page_pool_name(&cache->store.pools[kind], *kv_cache_entry(cache, kind, slot, i),
                               key);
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
    const PrefixQuery *query;
    OtherPlace elsewhere;
    uint32_t own_pages; /* of the whole context: the full pages that the sequence has already */
    uint32_t index;
    PageKey parent, whole; /* the keys of the page before, and of all of page `index` */
    uint32_t limit;        /* the longest prefix that is of use */
} Walk;

static Walk walk_start(const Sequence *sequence, const PrefixQuery *query, uint32_t limit,
                       OtherPlace elsewhere) {
    Walk walk = {.sequence = sequence,
                 .query = query,
                 .elsewhere = elsewhere,
                 .own_pages = sequence->length / CACHE_PAGE_TOKENS,
                 .parent = page_names_root_key(sequence),
                 .limit = limit};
    walk.whole = page_names_child_key(walk.parent, sequence, 0, query->count);
    return walk;
}

static bool walk_has_page(const Walk *walk) {
    return walk->index < cache_pages_for(walk->limit);
}

static void walk_advance(Walk *walk) {
    walk->parent = walk->whole;
    walk->index++;
    if (walk_has_page(walk)) {
        walk->whole =
            page_names_child_key(walk->parent, walk->sequence, walk->index, walk->query->count);
    }
}

static uint32_t find_named(const Walk *walk, PageKind kind, PageKey key) {
    const PagePool *pool = &walk->sequence->cache->store.pools[kind];
    return pool->count > 0 ? page_pool_find(pool, key) : NO_PAGE;
}

/* Finds the walk's page as far as `key` goes. A page of attention may as well hold more tokens. */
static uint32_t find_page(const Walk *walk, PageKind kind, PageKey key) {
    const uint32_t page = find_named(walk, kind, key);
    return page != NO_PAGE || kind == PAGES_RECURRENT ? page : find_named(walk, kind, walk->whole);
}

static bool is_elsewhere(const Walk *walk, PageKind kind, PageKey key) {
    const OtherPlace place = walk->elsewhere;
    const bool may_be_whole =
        kind != PAGES_RECURRENT && memcmp(&key, &walk->whole, sizeof key) != 0;
    return place.has != NULL && (place.has(place.user, kind, key) ||
                                 (may_be_whole && place.has(place.user, kind, walk->whole)));
}

static bool has_page(const Walk *walk, PageKind kind, PageKey key) {
    return (kind == PAGES_CONTEXT && walk->index < walk->own_pages) ||
           find_page(walk, kind, key) != NO_PAGE || is_elsewhere(walk, kind, key);
}

/* Whether the sequence could go on from `length`, which lies in the walk's page. All window pages
 * from `ring_first` up to that page are known to be there. */
static bool can_resume(const Walk *walk, uint32_t ring_first, uint32_t length) {
    const KvCache *cache = walk->sequence->cache;
    if (kv_cache_range(cache, PAGES_WINDOW, length, length).first < ring_first &&
        cache->has_rings) {
        return false;
    }
    const PageKey key = page_names_child_key(walk->parent, walk->sequence, walk->index, length);
    /* The recurrent state comes first, since it is the likeliest to be missing. */
    for (PageKind kind = PAGE_KINDS; kind-- > 0;) {
        if (page_names_is_needed(cache, kind, walk->index, length) && !has_page(walk, kind, key)) {
            return false;
        }
    }
    return true;
}

/* Looks for a prefix longer than `best`, and tries `tries` lengths from the end of each page. */
static NamedPrefix longest_prefix(Walk walk, uint32_t best, uint32_t tries) {
    for (uint32_t ring_first = 0; walk_has_page(&walk); walk_advance(&walk)) {
        const uint32_t end = page_end(walk.index, walk.limit);
        const uint64_t start = size_max(size_max(best, size_sub(end, tries)),
                                        (uint64_t)walk.index * CACHE_PAGE_TOKENS);
        for (uint32_t length = end; length > start; length--) {
            if (can_resume(&walk, ring_first, length)) {
                best = length;
                break;
            }
        }
        if (!has_page(&walk, PAGES_CONTEXT, walk.whole)) {
            break;
        }
        if (walk.sequence->cache->has_rings && !has_page(&walk, PAGES_WINDOW, walk.whole)) {
            ring_first = walk.index + 1;
        }
    }
    return (NamedPrefix){best, (uint32_t)size_min((uint64_t)walk.index * CACHE_PAGE_TOKENS,
                                                  size_round_down(walk.limit, CACHE_PAGE_TOKENS))};
}

NamedPrefix page_names_search(const Sequence *sequence, const PrefixQuery *query, uint32_t limit,
                              OtherPlace elsewhere) {
    if (!pages_outlive(sequence)) {
        return (NamedPrefix){sequence->length, 0};
    }
    /* The ends of pages come first, so that only the lengths after the best of them are tried. */
    const Walk walk = walk_start(sequence, query, limit, elsewhere);
    return longest_prefix(walk, longest_prefix(walk, sequence->length, 1).length,
                          CACHE_PAGE_TOKENS);
}

/* An empty page may be a cached one that was emptied, so call this once the others are held. */
static void fill_gaps(const Sequence *sequence) {
    KvCache *cache = sequence->cache;
    for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
        const PageRange range = kv_cache_range(cache, kind, sequence->length, sequence->length);
        for (uint32_t i = range.first; i < range.end; i++) {
            uint32_t *entry = kv_cache_entry(cache, kind, sequence->index, i);
            *entry = *entry != NO_PAGE ? *entry : page_pool_allocate(&cache->store.pools[kind]);
        }
    }
}

void page_names_take(Sequence *sequence, const PrefixQuery *query, uint32_t length) {
    KvCache *cache = sequence->cache;
    Walk walk = walk_start(sequence, query, length, (OtherPlace){0});
    kv_cache_restore(cache, sequence->index, walk.own_pages, length);
    for (; walk_has_page(&walk); walk_advance(&walk)) {
        const PageKey key = page_names_child_key(walk.parent, sequence, walk.index, length);
        for (PageKind kind = walk.index < walk.own_pages ? PAGES_WINDOW : PAGES_CONTEXT;
             kind < PAGE_KINDS; kind++) {
            if (!page_names_is_needed(cache, kind, walk.index, length)) {
                continue;
            }
            const uint32_t page = find_page(&walk, kind, key);
            *kv_cache_entry(cache, kind, sequence->index, walk.index) = page;
            if (page != NO_PAGE) {
                page_pool_hold(&cache->store.pools[kind], page);
            }
        }
    }
    sequence->length = length;
    fill_gaps(sequence);
}

void page_names_extend(Sequence *sequence, const PrefixQuery *query) {
    const NamedPrefix found = page_names_search(sequence, query, query->count - 1, (OtherPlace){0});
    if (found.length > sequence->length) {
        page_names_take(sequence, query, found.length);
    }
}
