/* The KV cache: what the layers of a model remember of each sequence.
 *
 * Attention over the whole context keeps its keys and values in pages from one pool, which
 * sequences with a common prefix share. A sliding window (a ring of pages) and a recurrent layer
 * have a fixed size instead, and make up a sequence's "fixed state". Fixed state cannot be trimmed
 * to any position, so a sequence may keep snapshots of it. Memory is touched only as it fills. */
#ifndef SNUG_KV_KV_CACHE_H
#define SNUG_KV_KV_CACHE_H

#include "kv/page_pool.h"
#include "plan/host/state.h"

typedef struct CacheLayer {
    OpMemory sizes;
    uint32_t window; /* in tokens, if the layer is a ring; otherwise 0 */
    /* The layer's part of every page, or its fixed state for every slot. NULL if the layer is on a
     * device or on another rank. */
    uint8_t *memory;
} CacheLayer;

/* One copy of the fixed state. Slot `s` is the live state of sequence `s`, and that sequence's
 * snapshot `i` is in slot `s + (i + 1) × sequences`. */
typedef struct CacheSlot {
    uint32_t length;   /* the number of tokens that the state stands for */
    uint32_t furthest; /* the most tokens ever written to its rings, which overwrite older ones */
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

typedef struct KvCache {
    uint8_t *memory;
    CacheLayer *layers;
    uint32_t layer_count;
    CacheTypes types;
    bool has_rings, is_recurrent;
    uint32_t sequences, snapshots;
    CacheSlot *slots;

    PagePool pool;
    uint32_t table_pages; /* the length of a page table: the context, in pages */
    uint32_t *tables;     /* a page table for each sequence, then 0, 1, 2, … for the rings */

    bool can_copy; /* every layer, wherever it is, can carry out EDIT_SHARE and EDIT_COPY */
    void (*on_edit)(void *user, const CacheEdit *edit); /* tells devices or ranks; or NULL */
    void *user;
} KvCache;

/* Release `cache` whether or not this succeeds. */
snug_status kv_cache_init(KvCache *cache, Ledger *ledger, const Plan *plan, snug_error *error);
void kv_cache_release(KvCache *cache);

static inline uint32_t cache_pages_for(uint64_t tokens) {
    return (uint32_t)size_div_up(tokens, CACHE_PAGE_TOKENS);
}

static inline uint32_t *kv_cache_page_table(const KvCache *cache, uint32_t sequence) {
    return cache->tables + (size_t)sequence * cache->table_pages;
}

/* ---- During a pass. The pool must have kv_cache_pages_wanted pages available. ---- */

/* Returns where one attention op stores tokens [position, position + count) of a sequence. */
AttentionSpan kv_cache_open(KvCache *cache, uint32_t state, uint32_t sequence, uint32_t position,
                            uint32_t count);
/* Returns one recurrent op's state for a sequence, which is zeroed if `position` is 0. */
float *kv_cache_open_recurrent(KvCache *cache, uint32_t state, uint32_t sequence, uint32_t position,
                               uint32_t count);
/* Lengthens a sequence to `end` tokens and gives it the pages for them, without writing any. */
void kv_cache_note(KvCache *cache, uint32_t sequence, uint32_t end);

/* ---- Between passes ---- */

/* The last position, at most `position`, from which a sequence can be continued. Windows and
 * recurrent state make that earlier than asked, unless a snapshot is there. */
uint32_t kv_cache_reach(const KvCache *cache, uint32_t sequence, uint32_t position);
/* Trims a sequence to kv_cache_reach, and returns that position. */
uint32_t kv_cache_trim(KvCache *cache, uint32_t sequence, uint32_t position);
/* Makes `sequence` a copy of `source` as kv_cache_trim would leave it. Needs `cache->can_copy`. */
uint32_t kv_cache_fork(KvCache *cache, uint32_t sequence, uint32_t source, uint32_t position);
/* Snapshots a sequence's fixed state, so that it can later be trimmed back to its present end. */
void kv_cache_save(KvCache *cache, uint32_t sequence, uint32_t snapshot);
/* Appends a cached page to a sequence that ends at a page boundary and has no fixed state. */
void kv_cache_append_page(KvCache *cache, uint32_t sequence, uint32_t page);
void kv_cache_apply(KvCache *cache, const CacheEdit *edit);

/* An upper bound on the pages that lengthening a sequence to `end` tokens takes from the pool. */
uint32_t kv_cache_pages_wanted(const KvCache *cache, uint32_t sequence, uint32_t end);
/* The number of full pages at their start that two sequences share. */
uint32_t kv_cache_common_pages(const KvCache *cache, uint32_t first, uint32_t second);

/* ---- Export and import of the layers in this process's memory, between caches with the same
 * model, context, batch and types. A sequence is its pages and its fixed state. ---- */

uint64_t kv_cache_page_bytes(const KvCache *cache);
void kv_cache_export_page(const KvCache *cache, uint32_t page, uint8_t *out);
void kv_cache_import_page(KvCache *cache, uint32_t page, const uint8_t *in);

uint64_t kv_cache_fixed_state_bytes(const KvCache *cache);
void kv_cache_export_fixed_state(const KvCache *cache, uint32_t sequence, uint8_t *out);
/* First give the sequence its exported length, with kv_cache_note. */
void kv_cache_import_fixed_state(KvCache *cache, uint32_t sequence, const uint8_t *in);

#endif
