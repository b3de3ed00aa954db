#include "kv/page_pool.h"

#include <string.h>

#define NO_NAME UINT32_MAX

_Static_assert(sizeof(Page) + sizeof(uint32_t) + sizeof(bool) <= STATE_PAGE_ENTRY_BYTES,
               "the plan counts a page's record, its bucket and its block's flag");

/* An empty page goes to the front, so that memory already touched is used before new memory. */
static void enqueue(PagePool *pool, uint32_t page) {
    Page *pages = pool->pages;
    const bool is_cached = page_is_named(&pages[page]);
    const uint32_t previous = is_cached ? pages[pool->count].previous : pool->count;
    pages[page].previous = previous;
    pages[page].next = pages[previous].next;
    pages[pages[previous].next].previous = page;
    pages[previous].next = page;
    pool->available++;
    pool->cached += is_cached;
}

static void dequeue(PagePool *pool, uint32_t page) {
    const Page *entry = &pool->pages[page];
    pool->pages[entry->previous].next = entry->next;
    pool->pages[entry->next].previous = entry->previous;
    pool->available--;
    pool->cached -= page_is_named(entry);
}

bool page_pool_init(PagePool *pool, Ledger *ledger, PageKind kind, uint32_t count) {
    *pool = (PagePool){.count = count};
    pool->pages = ledger_alloc(ledger, ((uint64_t)count + 1) * (sizeof(Page) + sizeof(uint32_t)));
    if (pool->pages == NULL) {
        return false;
    }
    pool->buckets = (uint32_t *)(pool->pages + count + 1);
    pool->pages[count].previous = pool->pages[count].next = count;
    for (uint32_t page = count; page-- > 0;) {
        pool->pages[page] = (Page){.block = NO_BLOCK, .kind = (uint8_t)kind};
        pool->buckets[page] = NO_NAME;
        enqueue(pool, page);
    }
    return true;
}

void page_pool_free(PagePool *pool) {
    ledger_free(pool->pages);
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
    if (page_is_empty(&pool->pages[page])) {
        pool->on_emptied(pool->user, &pool->pages[page]);
    }
}

uint32_t page_pool_allocate(PagePool *pool) {
    const uint32_t page = pool->pages[pool->count].next;
    page_pool_forget(pool, page);
    page_pool_hold(pool, page);
    return page;
}

/* ---- Names ---- */

static PageName *name_at(const PagePool *pool, uint32_t name) {
    return &pool->pages[name / PAGE_NAMES].names[name % PAGE_NAMES];
}

/* Returns the link that holds the name with this key, or else the NO_NAME that ends its bucket. */
static uint32_t *find_link(const PagePool *pool, PageKey key) {
    uint32_t *link = &pool->buckets[key.words[0] % pool->count];
    while (*link != NO_NAME && memcmp(&name_at(pool, *link)->key, &key, sizeof key) != 0) {
        link = &name_at(pool, *link)->next_in_bucket;
    }
    return link;
}

uint32_t page_pool_find(const PagePool *pool, PageKey key) {
    const uint32_t name = *find_link(pool, key);
    return name != NO_NAME ? name / PAGE_NAMES : NO_PAGE;
}

static void remove_name(PagePool *pool, uint32_t name) {
    PageName *entry = name_at(pool, name);
    if (entry->is_set) {
        /* The page is held meanwhile, since its place in the queue depends on its names. */
        page_pool_hold(pool, name / PAGE_NAMES);
        *find_link(pool, entry->key) = entry->next_in_bucket;
        entry->is_set = false;
        page_pool_release(pool, name / PAGE_NAMES);
    }
}

void page_pool_forget(PagePool *pool, uint32_t page) {
    for (uint32_t i = 0; i < PAGE_NAMES; i++) {
        remove_name(pool, page * PAGE_NAMES + i);
    }
}

void page_pool_name(PagePool *pool, uint32_t page, PageKey key) {
    const uint32_t twin = *find_link(pool, key);
    if (twin != NO_NAME) {
        if (twin / PAGE_NAMES == page) {
            return;
        }
        remove_name(pool, twin);
    }
    /* The first name stays, since a full page gets the name of all its tokens first. */
    const uint32_t name = page * PAGE_NAMES + pool->pages[page].names[0].is_set;
    remove_name(pool, name);
    *name_at(pool, name) = (PageName){key, NO_NAME, true};
    *find_link(pool, key) = name;
}
