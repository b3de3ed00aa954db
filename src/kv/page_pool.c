#include "kv/page_pool.h"

#include <string.h>

static void enqueue_after(PagePool *pool, uint32_t page, uint32_t previous) {
    Page *pages = pool->pages;
    pages[page].previous = previous;
    pages[page].next = pages[previous].next;
    pages[pages[previous].next].previous = page;
    pages[previous].next = page;
    pool->available++;
    pool->cached += pages[page].has_key;
}

static void dequeue(PagePool *pool, uint32_t page) {
    const Page *entry = &pool->pages[page];
    pool->pages[entry->previous].next = entry->next;
    pool->pages[entry->next].previous = entry->previous;
    pool->available--;
    pool->cached -= entry->has_key;
}

/* An empty page goes to the front, so that memory already touched is used before new memory. */
static void enqueue(PagePool *pool, uint32_t page) {
    const uint32_t head = pool->count;
    enqueue_after(pool, page, pool->pages[page].has_key ? pool->pages[head].previous : head);
}

bool page_pool_init(PagePool *pool, Ledger *ledger, uint32_t count) {
    *pool = (PagePool){.count = count};
    pool->pages = ledger_alloc(ledger, ((uint64_t)count + 1) * (sizeof(Page) + sizeof(uint32_t)));
    if (pool->pages == NULL) {
        return false;
    }
    pool->buckets = (uint32_t *)(pool->pages + count + 1);
    pool->pages[count].previous = pool->pages[count].next = count;
    for (uint32_t page = count; page-- > 0;) {
        pool->buckets[page] = NO_PAGE;
        enqueue(pool, page);
    }
    return true;
}

void page_pool_free(PagePool *pool) {
    ledger_free(pool->pages);
}

/* Returns the link that holds the page with this key, or else the NO_PAGE that ends its bucket. */
static uint32_t *find_link(const PagePool *pool, PageKey key) {
    uint32_t *link = &pool->buckets[key.words[0] % pool->count];
    while (*link != NO_PAGE && memcmp(&pool->pages[*link].key, &key, sizeof key) != 0) {
        link = &pool->pages[*link].next_in_bucket;
    }
    return link;
}

uint32_t page_pool_find(const PagePool *pool, PageKey key) {
    return *find_link(pool, key);
}

/* Removes a page's key. The page must be held, since the queue's order depends on the keys. */
static void clear_key(PagePool *pool, uint32_t page) {
    Page *entry = &pool->pages[page];
    if (entry->has_key) {
        *find_link(pool, entry->key) = entry->next_in_bucket;
        entry->has_key = false;
    }
}

void page_pool_hold(PagePool *pool, uint32_t page) {
    if (pool->pages[page].holders++ == 0) {
        dequeue(pool, page);
    }
}

void page_pool_release(PagePool *pool, uint32_t page) {
    if (--pool->pages[page].holders == 0) {
        enqueue(pool, page);
    }
}

uint32_t page_pool_allocate(PagePool *pool) {
    const uint32_t page = pool->pages[pool->count].next;
    page_pool_hold(pool, page);
    clear_key(pool, page);
    return page;
}

void page_pool_set_key(PagePool *pool, uint32_t page, PageKey key, bool is_exact) {
    const uint32_t twin = page_pool_find(pool, key);
    if (twin == page || (twin != NO_PAGE && pool->pages[twin].is_exact && !is_exact)) {
        return;
    }
    if (twin != NO_PAGE) {
        page_pool_hold(pool, twin);
        clear_key(pool, twin);
        page_pool_release(pool, twin);
    }
    clear_key(pool, page);
    Page *entry = &pool->pages[page];
    entry->key = key;
    entry->has_key = true;
    entry->is_exact = is_exact;
    entry->next_in_bucket = NO_PAGE;
    *find_link(pool, key) = page;
}
