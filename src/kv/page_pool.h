/* The pages of a KV cache: who holds each, what it contains, and which is evicted next. Only the
 * bookkeeping is here; a page's number indexes the keys and values of every layer.
 *
 * A full page may have a key that identifies its contents. When the last sequence releases such a
 * page it stays findable, until a sequence needs a page and no empty one is left. */
#ifndef SNUG_KV_PAGE_POOL_H
#define SNUG_KV_PAGE_POOL_H

#include "base/ledger.h"

#define NO_PAGE UINT32_MAX

/* A hash of a page's tokens and of everything before them. See prefix_cache.c. */
typedef struct PageKey {
    uint64_t words[2];
} PageKey;

typedef struct Page {
    PageKey key;
    uint32_t holders;        /* sequences whose page tables list it */
    uint32_t previous, next; /* in the queue of available pages, while it has no holder */
    uint32_t next_in_bucket;
    bool has_key;
    bool is_exact; /* it has the bits that a prefill from an empty cache gives */
} Page;

typedef struct PagePool {
    uint32_t count;
    uint32_t available; /* pages without a holder */
    uint32_t cached;    /* of the available pages, those that have a key */
    /* pages[count] heads the queue of available pages: empty ones first, then cached ones from the
     * least recently released on. */
    Page *pages;
    uint32_t *buckets; /* a chained hash table of the pages that have keys */
} PagePool;

/* Returns false past the ledger's limit. Free the pool in either case. */
bool page_pool_init(PagePool *pool, Ledger *ledger, uint32_t count);
void page_pool_free(PagePool *pool);

/* Returns a page to write into, evicting a cached one if need be. One must be available. */
uint32_t page_pool_allocate(PagePool *pool);
/* Adds a holder to a page that is held or cached. */
void page_pool_hold(PagePool *pool, uint32_t page);
void page_pool_release(PagePool *pool, uint32_t page);

/* Gives a full, held page a key, taking it from any page that has it. Does nothing if that other
 * page is exact (see Page.is_exact) and `is_exact` is false. */
void page_pool_set_key(PagePool *pool, uint32_t page, PageKey key, bool is_exact);
/* Returns NO_PAGE if no page has the key. */
uint32_t page_pool_find(const PagePool *pool, PageKey key);

#endif
