/* The pages of one kind in a KV cache: who holds each, what it contains, and which is reused next.
 * page_store.h decides where their bytes are.
 *
 * A page that no longer changes may have names that identify its contents. When the last holder
 * releases such a page it stays cached, until a page is needed and no empty one is left. */
#ifndef SNUG_KV_PAGE_POOL_H
#define SNUG_KV_PAGE_POOL_H

#include "base/ledger.h"
#include "plan/host/state.h"

#define NO_PAGE UINT32_MAX
#define NO_BLOCK UINT32_MAX
/* One name is for all that a page holds, and one for the part that a later prompt should repeat. */
#define PAGE_NAMES 2

/* A hash of some tokens of a page and of everything before them. See page_names.h. */
typedef struct PageKey {
    uint64_t words[2];
} PageKey;

typedef struct PageName {
    PageKey key;
    uint32_t next_in_bucket;
    bool is_set;
} PageName;

typedef struct Page {
    PageName names[PAGE_NAMES];
    uint32_t holders;        /* page tables that list it */
    uint32_t previous, next; /* in the queue of available pages, while it has no holder */

    /* The rest belongs to the page store. A page that was never written is in neither place. */
    uint32_t block;  /* its copy in the spill file, or NO_BLOCK */
    uint8_t *memory; /* or NULL */
    struct Page *colder, *warmer;
    uint32_t used_at; /* the store's clock */
    uint8_t kind;     /* a PageKind */
    bool is_written;  /* the pass at `used_at` writes it */
    bool is_lost;     /* the disk did not give it back */
} Page;

typedef struct PagePool {
    uint32_t count;
    uint32_t available; /* pages without a holder */
    uint32_t cached;    /* of the available pages, those that have a name */
    /* pages[count] heads the queue of available pages: empty ones first, then cached ones from the
     * least recently released on. */
    Page *pages;
    uint32_t *buckets; /* a chained hash table of names, numbered as [count][PAGE_NAMES] */
    void (*on_emptied)(void *user, Page *page); /* hears of contents that nobody will read again */
    void *user;
} PagePool;

/* Returns false past the ledger's limit. Free the pool in either case. */
bool page_pool_init(PagePool *pool, Ledger *ledger, PageKind kind, uint32_t count);
void page_pool_free(PagePool *pool);

static inline bool page_is_named(const Page *page) {
    return page->names[0].is_set || page->names[1].is_set;
}

static inline bool page_is_empty(const Page *page) {
    return page->holders == 0 && !page_is_named(page);
}

/* Whether writing to a held page would change what somebody else reads or finds. */
static inline bool page_is_shared(const Page *page) {
    return page->holders > 1 || page_is_named(page);
}

/* Returns a page to write into, emptying a cached one if need be. One must be available. */
uint32_t page_pool_allocate(PagePool *pool);
/* Adds a holder to a page that is held or cached. */
void page_pool_hold(PagePool *pool, uint32_t page);
void page_pool_release(PagePool *pool, uint32_t page);

/* Names a held page, taking the key from any page that has it. */
void page_pool_name(PagePool *pool, uint32_t page, PageKey key);
/* Removes all names of a page, which empties it unless it is held. */
void page_pool_forget(PagePool *pool, uint32_t page);
/* Returns NO_PAGE if no page has the key. */
uint32_t page_pool_find(const PagePool *pool, PageKey key);

#endif
