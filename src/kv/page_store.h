/* Where the bytes of a KV cache's pages are: in memory, in a spill file, or in both.
 *
 * A page in memory is one allocation, and the engine decides how much room all of them have. When
 * that is short, the page that was used longest ago goes to the disk. It keeps its block when it is
 * read back, so a page is written once. Without a disk, only pages that nobody holds can go. */
#ifndef SNUG_KV_PAGE_STORE_H
#define SNUG_KV_PAGE_STORE_H

#include "kv/page_pool.h"
#include "kv/spill_file.h"
#include "plan/lease.h"

/* Why a call on a KV cache failed. None of these harms the cache or the runtime. */
typedef enum CacheTrouble {
    TROUBLE_NONE,
    TROUBLE_MEMORY, /* the engine has no room now */
    TROUBLE_WRITE,  /* memory is short, and the disk is full or refuses pages */
    TROUBLE_READ    /* the disk did not give back the pages that are now marked as lost */
} CacheTrouble;

typedef struct PageStore {
    Ledger *ledger;
    const char *spill_folder; /* NULL if there is no disk */
    PagePool pools[PAGE_KINDS];
    SpillFile files[PAGE_KINDS];
    Page resident;  /* heads the ring of pages in memory; its `warmer` is the coldest of them */
    uint32_t clock; /* ticks before and after each pass */

    uint64_t room_bytes, resident_bytes;
    RowBuffer stream_buffer; /* what attention reads spilled pages into; part of `resident_bytes` */
    CacheDemand demand;      /* as last asked for */
    /* Makes the engine answer `demand` with page_store_set_room. NULL if the room is fixed. */
    snug_status (*ask_engine)(void *user, snug_error *error);
    void *user;

    CacheTrouble trouble;
    int write_code; /* the errno value of a write that failed during the last eviction, or 0 */
    uint64_t spilled_bytes; /* pages that are on the disk alone */
    uint64_t written_bytes, read_bytes;
} PageStore;

/* Sets up the pools, with `counts` pages of each kind, after the caller has filled in `ledger`,
 * `spill_folder`, `room_bytes` and the files' layouts. Release the store also after a failure. */
bool page_store_init(PageStore *store, Reader *reader, const uint32_t counts[PAGE_KINDS]);
void page_store_release(PageStore *store);

static inline uint64_t page_store_page_bytes(const PageStore *store, const Page *page) {
    return store->files[page->kind].page_bytes;
}

static inline bool page_is_spilled(const Page *page) {
    return page->memory == NULL && page->block != NO_BLOCK;
}

/* Evicts pages until they fit `bytes`. The room becomes what they take, if that stays more. */
void page_store_set_room(PageStore *store, uint64_t bytes);
/* Tells the engine that the pages in use take `wanted_bytes`, once `new_bytes` more are added. */
snug_status page_store_ask(PageStore *store, uint64_t wanted_bytes, uint64_t new_bytes,
                           snug_error *error);

/* Makes a page the last to be evicted. Returns its size, or 0 if this clock has counted it. */
uint64_t page_store_touch(PageStore *store, Page *page);
/* The bytes of pages in memory that were last used in the `ticks` before the present clock. */
uint64_t page_store_recent_bytes(const PageStore *store, uint32_t ticks);

/* Brings a page into memory to be written, and keeps it there until the clock ticks. Unless
 * `keeps_contents`, it then holds stale keys and values of some page, or zeros. */
snug_status page_store_open(PageStore *store, Page *page, bool keeps_contents, snug_error *error);
/* Lets a page that was opened between passes be evicted again. */
void page_store_close(PageStore *store, Page *page);
/* Opens `page` as a copy of `original`. */
snug_status page_store_copy(PageStore *store, Page *page, Page *original, snug_error *error);
/* Reads a spilled page back, if that evicts none that this clock has touched. */
snug_status page_store_try_load(PageStore *store, Page *page, snug_error *error);
/* Gives the stream buffer this size. With 0 it cannot fail. */
snug_status page_store_size_stream(PageStore *store, uint64_t bytes, snug_error *error);

/* Marks a page that could not be read, removes its names, and fails with TROUBLE_READ. */
snug_status page_store_lose(PageStore *store, Page *page, int code, snug_error *error);

#endif
