/* What each sequence remembers: pages of keys and values from a pool, which sequences with the same
 * start share, and a fixed part for sliding windows and recurrent ops. The fixed part cannot be cut
 * back at will, so a sequence may keep snapshots of it. Memory is touched only as it fills. */
#ifndef SNUG_KV_KV_CACHE_H
#define SNUG_KV_KV_CACHE_H

#include "plan/host/state.h"

typedef struct CacheLayer {
    OpMemory needs;
    uint32_t window;
    uint8_t *memory; /* the pool's pages, or a fixed part for each slot; NULL if it is elsewhere */
} CacheLayer;

/* Slot `sequence` is a sequence's own fixed part. Its snapshot i is (i + 1) × sequences later. */
typedef struct CacheSlot {
    uint32_t length;   /* the tokens that it has seen */
    uint32_t furthest; /* how far its rings have been written */
} CacheSlot;

/* Every change that is not a pass. Whoever holds layers elsewhere repeats it on them. */
typedef struct CacheEdit {
    enum {
        EDIT_CUT,   /* sequence `to` gives up its pages from `position` on */
        EDIT_SHARE, /* the empty sequence `to` takes the pages of `from` up to `position` */
        EDIT_COPY   /* slot `to` takes the fixed part of slot `from`, which is at `position` */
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

    uint32_t table_pages, pool_pages, free_count;
    uint32_t *tables;     /* for each sequence, its pages; then 0, 1, 2, … for the rings */
    uint32_t *page_users; /* for each page of the pool */
    uint32_t *free_pages;

    bool can_copy; /* all layers follow EDIT_SHARE and EDIT_COPY */
    void (*on_edit)(void *user, const CacheEdit *edit);
    void *user;
} KvCache;

/* Release `cache` whether or not this succeeds. */
snug_status kv_cache_init(KvCache *cache, Ledger *ledger, const Plan *plan, snug_error *error);
void kv_cache_release(KvCache *cache);

/* ---- During a pass. The pool must have the pages that kv_cache_pages_wanted names. ---- */

/* Where tokens [position, position + count) of a sequence go, for one attention op. */
AttentionSpan kv_cache_open(KvCache *cache, uint32_t state, uint32_t sequence, uint32_t position,
                            uint32_t count);

/* The op_recurrent_floats of a sequence that goes on from `position`: zeros, if that is 0. */
float *kv_cache_open_recurrent(KvCache *cache, uint32_t state, uint32_t sequence, uint32_t position,
                               uint32_t count);

/* Records how far a sequence has been written where its layers are elsewhere. */
void kv_cache_note(KvCache *cache, uint32_t sequence, uint32_t end);

/* ---- Between passes ---- */

/* The furthest position, up to `position`, from which `sequence` or a copy of it can go on. */
uint32_t kv_cache_reach(const KvCache *cache, uint32_t sequence, uint32_t position);

/* Takes a sequence back to its reach, and returns that. */
uint32_t kv_cache_rewind(KvCache *cache, uint32_t sequence, uint32_t position);

/* Makes `sequence` what another would be after kv_cache_rewind. Needs `can_copy`. */
uint32_t kv_cache_fork(KvCache *cache, uint32_t sequence, uint32_t source, uint32_t position);

/* Lets a sequence return to where it is now, until it is rewound further or this is done again. */
void kv_cache_save(KvCache *cache, uint32_t sequence, uint32_t snapshot);

void kv_cache_apply(KvCache *cache, const CacheEdit *edit);

/* Free pages that writing a sequence up to `end` takes, at most. */
uint32_t kv_cache_pages_wanted(const KvCache *cache, uint32_t sequence, uint32_t end);

/* Full pages at their start that two sequences hold in common. */
uint32_t kv_cache_common_pages(const KvCache *cache, uint32_t first, uint32_t second);

static inline uint32_t cache_pages_for(uint64_t tokens) {
    return (uint32_t)((tokens + CACHE_PAGE_TOKENS - 1) / CACHE_PAGE_TOKENS);
}

#endif
