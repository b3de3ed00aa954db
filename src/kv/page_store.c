#include "kv/page_store.h"

#include "os/pages.h"

#include <errno.h>
#include <string.h>

static PagePool *pool_of(PageStore *store, const Page *page) {
    return &store->pools[page->kind];
}

static uint32_t index_of(PageStore *store, const Page *page) {
    return (uint32_t)(page - pool_of(store, page)->pages);
}

/* ---- Memory and blocks ---- */

static void unlink_page(const Page *page) {
    page->colder->warmer = page->warmer;
    page->warmer->colder = page->colder;
}

static void link_after(Page *page, Page *colder) {
    page->colder = colder;
    page->warmer = colder->warmer;
    colder->warmer->colder = page;
    colder->warmer = page;
}

static void free_memory(PageStore *store, Page *page) {
    const uint64_t bytes = page_store_page_bytes(store, page);
    unlink_page(page);
    os_pages_free(page->memory, bytes);
    ledger_refund(store->ledger, bytes);
    page->memory = NULL;
    store->resident_bytes -= bytes;
    store->spilled_bytes += page_is_spilled(page) ? bytes : 0;
}

static void free_block(PageStore *store, Page *page) {
    if (page->block != NO_BLOCK) {
        store->spilled_bytes -= page_is_spilled(page) ? page_store_page_bytes(store, page) : 0;
        spill_file_free_block(&store->files[page->kind], page->block);
        page->block = NO_BLOCK;
    }
}

/* An emptied page keeps its memory, which spares its next user the page faults. */
static void discard_contents(void *user, Page *page) {
    PageStore *store = user;
    free_block(store, page);
    page->is_lost = page->is_written = false;
    if (page->memory != NULL) {
        page->used_at = store->clock - UINT32_MAX / 2;
        unlink_page(page);
        link_after(page, &store->resident);
    }
}

bool page_store_init(PageStore *store, Reader *reader, const uint32_t counts[PAGE_KINDS]) {
    store->resident.colder = store->resident.warmer = &store->resident;
    bool ready = true;
    for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
        SpillFile *file = &store->files[kind];
        file->folder = store->spill_folder;
        file->reader = reader;
        file->handle = OS_NO_FILE;
        file->extent_blocks = kind == PAGES_RECURRENT ? 1 : CACHE_SEGMENT_PAGES;
        file->most_blocks = counts[kind];
        file->is_used = ledger_alloc(store->ledger, counts[kind] * sizeof *file->is_used);
        ready &= page_pool_init(&store->pools[kind], store->ledger, kind, counts[kind]) &&
                 file->is_used != NULL;
        store->pools[kind].on_emptied = discard_contents;
        store->pools[kind].user = store;
    }
    return ready;
}

void page_store_release(PageStore *store) {
    if (store->resident.warmer == NULL) {
        return;
    }
    while (store->resident.warmer != &store->resident) {
        free_memory(store, store->resident.warmer);
    }
    row_buffer_shrink(&store->stream_buffer, 0);
    for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
        spill_file_close(&store->files[kind]);
        ledger_free(store->files[kind].is_used);
        page_pool_free(&store->pools[kind]);
    }
}

/* ---- Eviction ---- */

/* Empties the least recently used of the cached pages that have a block, if there is one. */
static bool forget_spilled_prefix(PagePool *pool) {
    uint32_t oldest = NO_PAGE;
    for (uint32_t i = 0, page = pool->count; i < pool->cached; i++) {
        page = pool->pages[page].previous;
        oldest = pool->pages[page].block != NO_BLOCK ? page : oldest;
    }
    if (oldest != NO_PAGE) {
        page_pool_forget(pool, oldest);
    }
    return oldest != NO_PAGE;
}

/* Frees what cached prefixes take of the disk in every file. Returns false if they take nothing. */
static bool forget_spilled_prefixes(PageStore *store) {
    bool any = false;
    for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
        while (forget_spilled_prefix(&store->pools[kind])) {
            any = true;
        }
        const uint32_t extents = store->files[kind].extents;
        spill_file_trim(&store->files[kind]);
        any |= store->files[kind].extents < extents;
    }
    return any;
}

static int take_block(PageStore *store, const Page *page, uint32_t *block) {
    SpillFile *file = &store->files[page->kind];
    while (!spill_file_take_block(file, block)) {
        if (spill_file_grow(file, true) == 0 || forget_spilled_prefix(pool_of(store, page))) {
            continue;
        }
        const int code = page->holders > 0 ? spill_file_grow(file, false) : ENOSPC;
        if (code != 0 && (page->holders == 0 || !forget_spilled_prefixes(store))) {
            return code;
        }
    }
    return 0;
}

static void write_out(PageStore *store, Page *page) {
    SpillFile *file = &store->files[page->kind];
    uint32_t block = NO_BLOCK;
    int code = take_block(store, page, &block);
    if (code == 0 && (code = spill_file_write(file, block, page->memory)) != 0) {
        spill_file_free_block(file, block);
    }
    if (code == 0) {
        page->block = block;
        store->written_bytes += file->page_bytes;
    } else if (page->holders > 0) {
        store->write_code = code;
    }
}

/* Frees a page's memory, unless it is held and cannot be written to the disk. */
static bool evict(PageStore *store, Page *page) {
    if (page->block == NO_BLOCK && !page_is_empty(page) && store->spill_folder != NULL &&
        store->write_code == 0) {
        write_out(store, page);
    }
    if (page->block == NO_BLOCK && page->holders > 0) {
        return false;
    }
    if (page->block == NO_BLOCK) {
        page_pool_forget(pool_of(store, page), index_of(store, page));
    }
    free_memory(store, page);
    return true;
}

/* Evicts from the coldest page on, until at most `bytes` are in memory or no page is left to try.
 */
static bool evict_down_to(PageStore *store, uint64_t bytes, bool spares_pages_in_use) {
    store->write_code = 0;
    /* Writing a page may empty and reorder cached ones, but never a page that had to stay. */
    Page *kept = &store->resident;
    while (store->resident_bytes > bytes && kept->warmer != &store->resident) {
        Page *page = kept->warmer;
        const bool is_in_use = page->used_at == store->clock;
        if (is_in_use && spares_pages_in_use) {
            break;
        }
        if ((is_in_use && page->is_written) || !evict(store, page)) {
            kept = page;
        }
    }
    return store->resident_bytes <= bytes;
}

void page_store_set_room(PageStore *store, uint64_t bytes) {
    if (store->resident_bytes > bytes && store->stream_buffer.bytes > bytes / 2) {
        (void)page_store_size_stream(store, 0, NULL);
    }
    (void)evict_down_to(store, bytes, false);
    store->room_bytes = size_max(bytes, store->resident_bytes);
}

static snug_status ask_engine(PageStore *store, CacheDemand demand, snug_error *error) {
    store->demand = demand;
    const snug_status status =
        store->ask_engine != NULL ? store->ask_engine(store->user, error) : SNUG_OK;
    store->demand.least_bytes = 0;
    return status;
}

snug_status page_store_ask(PageStore *store, uint64_t wanted_bytes, uint64_t new_bytes,
                           snug_error *error) {
    const uint64_t kept = size_max(store->resident_bytes + new_bytes, wanted_bytes);
    /* Cached pages that the pass brings back should displace no others while memory is free. */
    const uint64_t returning = size_min(store->spilled_bytes, wanted_bytes);
    return ask_engine(store, (CacheDemand){0, wanted_bytes, kept + returning}, error);
}

static snug_status fail_for_room(PageStore *store, snug_error *error) {
    const int code = store->write_code;
    store->trouble = code != 0 ? TROUBLE_WRITE : TROUBLE_MEMORY;
    if (code == ENOSPC || code == EDQUOT || code == EFBIG) {
        return FAIL(error, SNUG_FAILED,
                    "the KV cache has outgrown memory, and the disk of %s is full%s. Free some "
                    "space, name another disk with --spill, or raise --mem",
                    store->spill_folder,
                    code == EFBIG    ? " for files under this ulimit -f"
                    : code == EDQUOT ? " for this user's quota"
                                     : "");
    }
    if (code != 0) {
        return FAIL(error, SNUG_FAILED,
                    "the KV cache has outgrown memory, and cannot be written to %s: %s. Name "
                    "another disk with --spill, or raise --mem",
                    store->spill_folder, strerror(code));
    }
    return FAIL(error, SNUG_NO_FIT,
                "the KV cache cannot grow beyond %s, since the memory is in other use. Free some%s",
                size_format(store->resident_bytes).text,
                store->spill_folder == NULL ? ", or let the cache go to a disk with --spill" : "");
}

/* Makes room for `bytes` more. If no page can go, that must come from the engine. */
static snug_status make_room(PageStore *store, uint64_t bytes, snug_error *error) {
    if (store->room_bytes >= bytes && evict_down_to(store, store->room_bytes - bytes, false)) {
        return SNUG_OK;
    }
    const int write_code = store->write_code;
    CacheDemand demand = store->demand;
    demand.least_bytes = store->resident_bytes + bytes;
    TRY(ask_engine(store, demand, error));
    store->write_code = write_code;
    return store->resident_bytes + bytes <= store->room_bytes ? SNUG_OK
                                                              : fail_for_room(store, error);
}

/* ---- Pages for a pass ---- */

uint64_t page_store_touch(PageStore *store, Page *page) {
    const bool is_first = page->used_at != store->clock;
    page->is_written &= !is_first;
    page->used_at = store->clock;
    if (page->memory != NULL) {
        unlink_page(page);
        link_after(page, store->resident.colder);
    }
    return is_first ? page_store_page_bytes(store, page) : 0;
}

uint64_t page_store_recent_bytes(const PageStore *store, uint32_t ticks) {
    uint64_t bytes = 0;
    for (const Page *page = store->resident.colder;
         page != &store->resident && store->clock - page->used_at <= ticks; page = page->colder) {
        bytes += page->used_at != store->clock ? page_store_page_bytes(store, page) : 0;
    }
    return bytes;
}

static snug_status give_memory(PageStore *store, Page *page, snug_error *error) {
    const uint64_t bytes = page_store_page_bytes(store, page);
    TRY(make_room(store, bytes, error));
    if (!ledger_charge(store->ledger, bytes)) {
        return fail_for_room(store, error);
    }
    uint8_t *memory = os_pages_alloc(bytes);
    if (memory == NULL) {
        ledger_refund(store->ledger, bytes);
        return fail_for_room(store, error);
    }
    store->spilled_bytes -= page_is_spilled(page) ? bytes : 0;
    store->resident_bytes += bytes;
    page->memory = memory;
    link_after(page, store->resident.colder);
    return SNUG_OK;
}

snug_status page_store_lose(PageStore *store, Page *page, int code, snug_error *error) {
    page->is_lost = true;
    page_pool_forget(pool_of(store, page), index_of(store, page));
    store->trouble = TROUBLE_READ;
    return FAIL(error, SNUG_FAILED,
                "cannot read the KV cache back from %s: %s. Check that disk, or name another with "
                "--spill",
                store->spill_folder, strerror(code));
}

/* Fills the memory of `page` from the block of `original`. After a failure it has no memory, since
 * attention needs even a page's unused bytes to be finite numbers. */
static snug_status read_back(PageStore *store, Page *page, Page *original, snug_error *error) {
    SpillFile *file = &store->files[page->kind];
    const int code = spill_file_read(file, original->block, page->memory);
    if (code != 0) {
        free_memory(store, page);
        return page_store_lose(store, original, code, error);
    }
    store->read_bytes += file->page_bytes;
    return SNUG_OK;
}

static snug_status load(PageStore *store, Page *page, snug_error *error) {
    TRY(give_memory(store, page, error));
    return read_back(store, page, page, error);
}

snug_status page_store_open(PageStore *store, Page *page, bool keeps_contents, snug_error *error) {
    if (page_store_page_bytes(store, page) == 0) {
        return SNUG_OK; /* all layers of this kind are on devices or on other ranks */
    }
    if (page->memory == NULL) {
        TRY((keeps_contents && page_is_spilled(page) ? load : give_memory)(store, page, error));
    }
    free_block(store, page);
    (void)page_store_touch(store, page);
    page->is_written = true;
    page->is_lost = false;
    return SNUG_OK;
}

void page_store_close(PageStore *store, Page *page) {
    page->is_written = false;
    page->used_at = store->clock - 1;
}

snug_status page_store_copy(PageStore *store, Page *page, Page *original, snug_error *error) {
    TRY(page_store_open(store, page, false, error));
    if (original->memory != NULL) {
        memcpy(page->memory, original->memory, page_store_page_bytes(store, page));
    }
    return page_is_spilled(original) ? read_back(store, page, original, error) : SNUG_OK;
}

snug_status page_store_try_load(PageStore *store, Page *page, snug_error *error) {
    const uint64_t bytes = page_store_page_bytes(store, page);
    const bool fits =
        store->room_bytes >= bytes && evict_down_to(store, store->room_bytes - bytes, true);
    return fits ? load(store, page, error) : SNUG_OK;
}

snug_status page_store_size_stream(PageStore *store, uint64_t bytes, snug_error *error) {
    RowBuffer *buffer = &store->stream_buffer;
    if (buffer->bytes == bytes) {
        return SNUG_OK;
    }
    store->resident_bytes -= buffer->bytes;
    row_buffer_shrink(buffer, 0);
    TRY(bytes > 0 ? make_room(store, bytes, error) : SNUG_OK);
    if (row_buffer_grow(buffer, store->ledger, bytes, REGION_CACHE, NULL) != SNUG_OK) {
        return fail_for_room(store, error);
    }
    store->resident_bytes += bytes;
    return SNUG_OK;
}
