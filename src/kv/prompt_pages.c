#include "kv/prompt_pages.h"

#include "kv/page_names.h"

#include <string.h>

#define BATCH_PAGES 64
/* Each page of a prompt counts as used this much earlier than the one before, so that eviction
 * takes the end first. */
#define PAGE_AGE_NS 1000
/* During a long prefill, a recurrent state is saved whenever attention has saved as many bytes,
 * within these bounds. That serves prompts that branch off unexpectedly, and survives a crash. */
#define LEAST_STATE_INTERVAL 512
#define MOST_STATE_INTERVAL 8192

/* Pages whose files are read or written side by side. */
typedef struct PageBatch {
    uint32_t count;
    uint64_t bytes;
    PromptEntry entries[BATCH_PAGES];
    struct BatchPlace {
        PageKind kind;
        uint32_t index;
        PageKey key;
    } places[BATCH_PAGES]; /* only for loading */
} PageBatch;

static int64_t page_used_ns(int64_t prompt_used_ns, uint32_t index) {
    return prompt_used_ns - (int64_t)index * PAGE_AGE_NS;
}

static PromptEntry make_entry(const PromptCache *files, const KvCache *cache, PageKind kind,
                              PageKey key, int64_t used_ns) {
    return (PromptEntry){.name = prompt_cache_name(files, kind, key),
                         .bytes = cache->layout.page_bytes[kind],
                         .used_ns = used_ns};
}

static uint32_t *page_entry(const Sequence *sequence, PageKind kind, uint32_t index) {
    return kv_cache_entry(sequence->cache, kind, sequence->index, index);
}

static Page *page_of(const Sequence *sequence, PageKind kind, uint32_t index) {
    return &sequence->cache->store.pools[kind].pages[*page_entry(sequence, kind, index)];
}

/* ---- Loading ---- */

typedef struct Loader {
    const PromptCache *files;
    Sequence *sequence;
    const PrefixQuery *query;
    int64_t used_ns;
    uint32_t limit; /* the longest prefix that may still work; a failure lowers it */
    bool met_damage;
    PageBatch batch;
} Loader;

static bool find_file(const Loader *loader, PageKind kind, PageKey key, PromptEntry *entry) {
    *entry = make_entry(loader->files, loader->sequence->cache, kind, key, 0);
    return prompt_cache_find(loader->files, entry);
}

static bool has_file(const void *loader, PageKind kind, PageKey key) {
    PromptEntry entry;
    return find_file(loader, kind, key, &entry);
}

/* Makes the next search settle for less. If the page's file is gone, it may try the rest of that
 * page, for which an earlier prompt may have another file. */
static void give_up_page(Loader *loader, PageKind kind, uint32_t index, bool is_gone) {
    const uint32_t before = is_gone || kind == PAGES_RECURRENT ? loader->sequence->length - 1
                                                               : index * CACHE_PAGE_TOKENS;
    loader->limit = (uint32_t)size_min(loader->limit, before);
}

static void load_batch(Loader *loader) {
    PageBatch *batch = &loader->batch;
    Sequence *sequence = loader->sequence;
    PageStore *store = &sequence->cache->store;
    prompt_cache_load(loader->files, batch->entries, batch->count);
    for (uint32_t i = 0; i < batch->count; i++) {
        const PromptEntry *entry = &batch->entries[i];
        const struct BatchPlace place = batch->places[i];
        page_store_close(store, page_of(sequence, place.kind, place.index));
        loader->met_damage |= entry->failure != 0;
        if (entry->failure != 0) {
            give_up_page(loader, place.kind, place.index, !has_file(loader, place.kind, place.key));
            continue;
        }
        page_pool_name(&store->pools[place.kind], *page_entry(sequence, place.kind, place.index),
                       place.key);
        prompt_cache_touch(loader->files, entry);
    }
    batch->count = 0;
    batch->bytes = 0;
}

/* Adds a page to the batch. `key` goes as far as the sequence, and `whole` as far as the prompt. */
static void load_page(Loader *loader, PageKind kind, uint32_t index, PageKey key, PageKey whole) {
    PageBatch *batch = &loader->batch;
    KvCache *cache = loader->sequence->cache;
    /* A batch stays in memory until it is read. Earlier ones can make way, to the spill file. */
    if (batch->count == BATCH_PAGES ||
        batch->bytes + cache->layout.page_bytes[kind] > cache->store.room_bytes / 2) {
        load_batch(loader);
    }
    PromptEntry *entry = &batch->entries[batch->count];
    bool is_found = find_file(loader, kind, key, entry);
    if (!is_found && kind != PAGES_RECURRENT) {
        key = whole;
        is_found = find_file(loader, kind, key, entry);
    }
    Page *page = page_of(loader->sequence, kind, index);
    if (!is_found || page_store_open(&cache->store, page, false, NULL) != SNUG_OK) {
        give_up_page(loader, kind, index, !is_found);
        return;
    }
    entry->memory = page->memory;
    entry->used_ns = page_used_ns(loader->used_ns, index);
    batch->places[batch->count++] = (struct BatchPlace){kind, index, key};
    batch->bytes += entry->bytes;
}

/* Whether page_names_take found no page for this place, and put an empty one there. */
static bool is_to_load(const Sequence *sequence, uint32_t own_pages, PageKind kind,
                       uint32_t index) {
    return (kind != PAGES_CONTEXT || index >= own_pages) &&
           page_names_is_needed(sequence->cache, kind, index, sequence->length) &&
           !page_is_shared(page_of(sequence, kind, index));
}

/* Asks the engine for all of the room at once, so that it replans once. */
static void ask_for_room(const Sequence *sequence, uint32_t own_pages) {
    KvCache *cache = sequence->cache;
    uint64_t new_bytes = 0;
    for (uint32_t i = 0; i < cache_pages_for(sequence->length); i++) {
        for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
            new_bytes +=
                is_to_load(sequence, own_pages, kind, i) ? cache->layout.page_bytes[kind] : 0;
        }
    }
    (void)page_store_ask(&cache->store, cache->store.demand.wanted_bytes + new_bytes, new_bytes,
                         NULL);
}

/* Makes the sequence `length` tokens long. If that fails, it holds pages with undefined contents.
 */
static bool load_prefix(Loader *loader, uint32_t length) {
    Sequence *sequence = loader->sequence;
    const uint32_t own_pages = sequence->length / CACHE_PAGE_TOKENS;
    page_names_take(sequence, loader->query, length);
    ask_for_room(sequence, own_pages);
    PageKey parent = page_names_root_key(sequence);
    for (uint32_t i = 0; i < cache_pages_for(length) && loader->limit >= length; i++) {
        const PageKey key = page_names_child_key(parent, sequence, i, length);
        const PageKey whole = page_names_child_key(parent, sequence, i, loader->query->count);
        for (PageKind kind = 0; kind < PAGE_KINDS; kind++) {
            if (is_to_load(sequence, own_pages, kind, i)) {
                load_page(loader, kind, i, key, whole);
            }
        }
        parent = whole;
    }
    load_batch(loader);
    sequence->cache->store.trouble = TROUBLE_NONE;
    return loader->limit >= length;
}

/* Takes pages from idle sequences until the pool has those for `length` tokens, and returns the
 * length that it has them for. */
static uint32_t make_pages_available(PrefixCache *prefixes, const Sequence *sequence,
                                     uint32_t length) {
    const PagePool *pool = kv_cache_pool(sequence->cache);
    const uint32_t own_pages = sequence->length / CACHE_PAGE_TOKENS;
    while (own_pages + pool->available < cache_pages_for(length) &&
           prefix_cache_retire(prefixes, false)) {
    }
    return (uint32_t)size_min(length, ((uint64_t)own_pages + pool->available) * CACHE_PAGE_TOKENS);
}

PromptLoad prompt_pages_load(const PromptCache *files, PrefixCache *prefixes, Sequence *sequence,
                             const PrefixQuery *query) {
    Loader loader = {files, sequence, query, prompt_folder_now(), .limit = query->count - 1};
    for (;;) {
        const NamedPrefix found =
            page_names_search(sequence, query, loader.limit, (OtherPlace){has_file, &loader});
        if (found.length == sequence->length) {
            return (PromptLoad){found.attention_length, loader.met_damage};
        }
        loader.limit = make_pages_available(prefixes, sequence, found.length);
        if (loader.limit < found.length) {
            continue;
        }
        /* With names, what the sequence has now can be found again if a file is damaged. */
        page_names_give_ends(sequence);
        if (load_prefix(&loader, found.length)) {
            return (PromptLoad){found.attention_length, loader.met_damage};
        }
        sequence_trim(sequence, 0);
        page_names_extend(sequence, query);
    }
}

/* ---- Saving ---- */

typedef struct Update {
    PromptSaver *saver;
    const Sequence *sequence;
    PageBatch batch;
} Update;

static void store_batch(Update *update) {
    PromptSaver *saver = update->saver;
    PageBatch *batch = &update->batch;
    if (batch->count > 0 && !prompt_cache_store(saver->files, batch->entries, batch->count)) {
        saver->files = NULL;
    }
    batch->count = 0;
}

/* Saves page `index` under the key of the tokens up to `end`, unless a file has it already. */
static void save_page(Update *update, PageKind kind, uint32_t index, PageKey key, uint32_t end) {
    const Sequence *sequence = update->sequence;
    const PromptCache *files = update->saver->files;
    KvCache *cache = sequence->cache;
    if (files == NULL || (kind != PAGES_CONTEXT && cache->layout.page_bytes[kind] == 0)) {
        return;
    }
    PromptEntry entry =
        make_entry(files, cache, kind, key, page_used_ns(update->saver->used_ns, index) - kind);
    const bool is_doubted = update->saver->distrusts_files && end > update->saver->first_length;
    if (!is_doubted && prompt_cache_find(files, &entry)) {
        prompt_cache_touch(files, &entry);
        return;
    }
    if (kind == PAGES_WINDOW && !kv_cache_ring_has(cache, sequence->index, index)) {
        return;
    }
    Page *page = page_of(sequence, kind, index);
    /* Reading a page back may evict those that the batch points to. */
    if (update->batch.count == BATCH_PAGES || page_is_spilled(page)) {
        store_batch(update);
    }
    if (page_is_spilled(page) && !page->is_lost) {
        (void)page_store_try_load(&cache->store, page, NULL);
    }
    if (update->saver->files != NULL && (page->memory != NULL || entry.bytes == 0)) {
        entry.memory = page->memory;
        update->batch.entries[update->batch.count++] = entry;
    }
}

/* Saves the page that token `end - 1` is in, as far as that token, and returns its key. */
static PageKey save_attention(Update *update, uint32_t end) {
    const uint32_t index = (end - 1) / CACHE_PAGE_TOKENS;
    const PageKey key = page_names_child_key(update->saver->parent, update->sequence, index, end);
    save_page(update, PAGES_CONTEXT, index, key, end);
    save_page(update, PAGES_WINDOW, index, key, end);
    return key;
}

static uint32_t last_end(const PromptSaver *saver) {
    uint64_t last = 0;
    for (uint32_t i = 0; i < PROMPT_ENDS; i++) {
        last = size_max(last, saver->ends[i]);
    }
    return (uint32_t)last;
}

static bool is_state_overdue(const PromptSaver *saver, const KvCache *cache, uint32_t length) {
    const uint64_t *page_bytes = cache->layout.page_bytes;
    const uint64_t even =
        page_bytes[PAGES_RECURRENT] * CACHE_PAGE_TOKENS / size_max(page_bytes[PAGES_CONTEXT], 1);
    const uint64_t interval = size_min(size_max(even, LEAST_STATE_INTERVAL), MOST_STATE_INTERVAL);
    return length - saver->state_length >= interval &&
           length + LEAST_STATE_INTERVAL <= last_end(saver);
}

/* Whether to save all that a prompt needs to go on from `position`. */
static bool is_end(const PromptSaver *saver, const Sequence *sequence, uint32_t position) {
    const KvCache *cache = sequence->cache;
    bool is_listed = false;
    for (uint32_t i = 0; i < PROMPT_ENDS; i++) {
        is_listed |= saver->ends[i] == position;
    }
    return !cache->is_recurrent ? is_listed
                                : position == sequence->length &&
                                      (is_listed || is_state_overdue(saver, cache, position));
}

uint32_t prompt_saver_next_stop(const PromptSaver *saver, const Sequence *sequence) {
    uint32_t stop = UINT32_MAX;
    for (uint32_t i = 0; saver->files != NULL && sequence->cache->is_recurrent && i < PROMPT_ENDS;
         i++) {
        stop = saver->ends[i] > sequence->length && saver->ends[i] < stop ? saver->ends[i] : stop;
    }
    return stop;
}

void prompt_saver_update(PromptSaver *saver, const Sequence *sequence) {
    /* Past its last saved state, the pages of a recurrent model would be of no use. */
    if (saver->files == NULL ||
        (sequence->cache->is_recurrent && sequence->length > last_end(saver))) {
        return;
    }
    if (saver->used_ns == 0) {
        saver->used_ns = prompt_folder_now();
        saver->first_length = saver->state_length = sequence->length;
        saver->parent = page_names_root_key(sequence);
    }
    Update update = {.saver = saver, .sequence = sequence};
    while (saver->length < sequence->length && saver->files != NULL) {
        const uint32_t end = ++saver->length;
        const bool is_full = end % CACHE_PAGE_TOKENS == 0, is_last = is_end(saver, sequence, end);
        if (!is_full && !is_last) {
            continue;
        }
        const PageKey key = save_attention(&update, end);
        if (is_last) {
            save_page(&update, PAGES_RECURRENT, (end - 1) / CACHE_PAGE_TOKENS, key, end);
            saver->state_length = end;
        }
        saver->parent = is_full ? key : saver->parent;
    }
    store_batch(&update);
}
