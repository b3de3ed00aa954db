/* The KV cache: what the layers of a model remember of each sequence.
 *
 * All of it lies in pages, which sequences share until one of them writes. Attention over the whole
 * context has a page for every 64 tokens. A sliding window (a ring of pages) and the recurrent
 * layers (one page) have a fixed size instead, and make up a sequence's "fixed state". Fixed state
 * cannot be trimmed to any position, so a sequence may keep snapshots of it.
 *
 * This file has the page tables, and moves no bytes. kv_pass.h readies the pages for a pass. */
#ifndef SNUG_KV_KV_CACHE_H
#define SNUG_KV_KV_CACHE_H

#include "kv/page_store.h"

#define NO_CACHE_SLOT UINT32_MAX

typedef struct CacheLayer {
    PageKind kind;
    uint32_t window, ring_pages; /* 0 unless the layer is a ring */
    PagePart part;               /* has no bytes if the layer is on a device or on another rank */
} CacheLayer;

/* One copy of the fixed state. Slot `s` is the live state of sequence `s`, and that sequence's
 * snapshot `i` is in slot `s + (i + 1) × sequences`. */
typedef struct CacheSlot {
    uint32_t length;     /* the number of tokens that the state stands for */
    uint32_t furthest;   /* the most tokens ever written to its rings, which overwrite older ones */
    uint32_t first_page; /* its rings never had the pages before this one */
} CacheSlot;

/* A change to the cache other than a forward pass. Devices and ranks repeat it on their layers. */
typedef struct CacheEdit {
    enum {
        EDIT_CUT,   /* sequence `to` gives up its pages from `position` on */
        EDIT_SHARE, /* the empty sequence `to` shares the pages of `from` up to `position` */
        EDIT_COPY   /* slot `to` takes the fixed state of slot `from`, as of `position` */
    } kind;
    uint32_t to, from, position;
} CacheEdit;

/* A sequence's last pass. */
typedef struct SequenceUse {
    uint32_t clock;    /* the page store's; 0 if the sequence is at rest */
    uint32_t position; /* where the pass starts, and afterwards where it ended */
} SequenceUse;

/* A cache points into itself, so it must not be moved. */
typedef struct KvCache {
    PageStore store;
    StateLayout layout; /* of the layers in this process's memory */
    CacheLayer *layers;
    PagePart *parts; /* those of the local layers, sorted by kind */
    uint32_t layer_count;
    CacheTypes types;
    bool has_rings, is_recurrent; /* in any layer, wherever it is */
    uint32_t sequences, snapshots;
    CacheSlot *slots;
    SequenceUse *uses;
    /* Set when a sequence takes over pages that it did not compute. runtime/trail.c clears it. */
    bool is_replaced[PLAN_MAX_SEQUENCES];

    uint32_t table_pages;   /* the length of a page table: the context, in pages */
    uint32_t *tables;       /* a page table for each sequence */
    uint32_t *fixed_tables; /* for each slot: its ring's pages, then its recurrent page */
    uint8_t **addresses;    /* for each sequence, where the present layer's pages are */

    bool can_copy; /* every layer, wherever it is, can carry out EDIT_SHARE and EDIT_COPY */
    void (*on_edit)(void *user, const CacheEdit *edit); /* tells devices or ranks; or NULL */
    void *user;
} KvCache;

/* The cache starts with all the room that it can use. Release it whether or not this succeeds. */
snug_status kv_cache_init(KvCache *cache, Ledger *ledger, const Plan *plan, Reader *reader,
                          snug_error *error);
void kv_cache_release(KvCache *cache);

static inline uint32_t cache_pages_for(uint64_t tokens) {
    return (uint32_t)size_div_up(tokens, CACHE_PAGE_TOKENS);
}

static inline uint32_t *kv_cache_page_table(const KvCache *cache, uint32_t sequence) {
    return cache->tables + (size_t)sequence * cache->table_pages;
}

/* The pool of attention over the whole context. It alone can run out of pages. */
static inline const PagePool *kv_cache_pool(const KvCache *cache) {
    return &cache->store.pools[PAGES_CONTEXT];
}

/* Whether the pool has pages for every sequence's whole context. */
static inline bool kv_cache_is_ample(const KvCache *cache) {
    return kv_cache_pool(cache)->count / cache->sequences >= cache->table_pages;
}

typedef struct PageRange {
    uint32_t first, end;
} PageRange;

/* The pages of one kind that evaluating tokens [position, end) reads or writes. Pages are numbered
 * by the tokens that they hold, and a recurrent state has the number of its last token's page. */
PageRange kv_cache_range(const KvCache *cache, PageKind kind, uint32_t position, uint32_t end);
/* Where a slot's table lists page number `index`. A ring's entry may be NO_PAGE or an older page.
 */
uint32_t *kv_cache_entry(const KvCache *cache, PageKind kind, uint32_t slot, uint32_t index);

/* Whether a slot's ring still has page `index`, which lies within the slot's length. */
bool kv_cache_ring_has(const KvCache *cache, uint32_t slot, uint32_t index);

/* Lowers `*position` to the last one from which a sequence can be continued. Windows and recurrent
 * state make that earlier than asked, unless a snapshot is there. Returns the slot with that state,
 * or NO_CACHE_SLOT. */
uint32_t kv_cache_find_slot(const KvCache *cache, uint32_t sequence, uint32_t *position);
/* Returns that position. */
uint32_t kv_cache_reach(const KvCache *cache, uint32_t sequence, uint32_t position);
/* Trims a sequence to kv_cache_reach, and returns that position. */
uint32_t kv_cache_trim(KvCache *cache, uint32_t sequence, uint32_t position);
/* Makes `sequence` a copy of `source` as kv_cache_trim would leave it. Needs `cache->can_copy`. */
uint32_t kv_cache_fork(KvCache *cache, uint32_t sequence, uint32_t source, uint32_t position);
/* Snapshots a sequence's fixed state, so that it can later be trimmed back to its present end. */
void kv_cache_save(KvCache *cache, uint32_t sequence, uint32_t snapshot);
/* Cuts a sequence to `length` tokens, but gives it the recurrent state of its last snapshot,
 * which must be at `position`,
 * in memory. The caller must advance that state to `length` before anything else uses the cache.
 * Takes no memory. If it returns false, the sequence must be trimmed instead. */
bool kv_cache_rewind(KvCache *cache, uint32_t sequence, uint32_t position, uint32_t length);
void kv_cache_apply(KvCache *cache, const CacheEdit *edit);
/* Does what EDIT_CUT does, and tells nobody. */
void kv_cache_cut(KvCache *cache, uint32_t sequence, uint32_t position);

/* Starts to build a sequence of `length` tokens from cached pages, in a cache without `on_edit`. It
 * keeps its first `kept_pages` of the whole context and no fixed state. The caller then holds a
 * page for every other entry in the kv_cache_range of [length, length), and puts it there. */
void kv_cache_restore(KvCache *cache, uint32_t sequence, uint32_t kept_pages, uint32_t length);

/* An upper bound on the pages that lengthening a sequence to `end` tokens takes from the pool. */
uint32_t kv_cache_pages_wanted(const KvCache *cache, uint32_t sequence, uint32_t end);
/* The number of full pages at their start that two sequences share. */
uint32_t kv_cache_common_pages(const KvCache *cache, uint32_t first, uint32_t second);
/* Whether a sequence or one of its snapshots holds a page that the disk did not give back. */
bool kv_cache_has_lost_page(const KvCache *cache, uint32_t sequence);

#endif
