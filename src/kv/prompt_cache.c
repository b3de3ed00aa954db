#include "kv/prompt_cache.h"

#include "os/limits.h"
#include "os/output_file.h"

#include <errno.h>
#include <stddef.h>
#include <string.h>

#define MAGIC "SNUGKV\r\n"
/* A page is moved in chunks, so that it is hashed while it is in the CPU's cache. */
#define CHUNK_BYTES MIB
/* With less spare memory than this, files leave nothing in the page cache. */
#define ROOMY_BYTES GIB
/* Bounds the dirty pages, which a cgroup cannot reclaim. */
#define MOST_WRITERS 8
/* Stands among errno values for an entry that the size limit has no room for. */
#define OVER_LIMIT (-1)

/* The page follows this. */
typedef struct EntryHeader {
    char magic[8];
    uint32_t version, reserved;
    uint64_t page_bytes;
    EntryName name;
    HashDigest checksum; /* SHA-256 of the fields above and of the page */
} EntryHeader;

_Static_assert(sizeof(EntryHeader) == 72, "the header has no padding");

/* Entries that the pool's threads load or store. */
typedef struct Transfer {
    const PromptCache *cache;
    PromptEntry *entries;
    uint32_t count;
    bool is_tight; /* memory is too short to leave the files in the page cache */
} Transfer;

snug_status prompt_cache_open(PromptCache *cache, const char *path, uint64_t limit_bytes,
                              snug_notices notices, snug_error *error) {
    *cache = (PromptCache){.notices = notices};
    TRY(prompt_folder_open(&cache->folder, path,
                           limit_bytes != 0 ? limit_bytes : PROMPT_CACHE_DEFAULT_BYTES, error));
    if (cache->folder.is_in_memory) {
        notice_say(cache->notices,
                   "the prompt cache in %.600s is on tmpfs, so it takes memory beside the budget: "
                   "at most a quarter of what is free",
                   path);
    }
    return SNUG_OK;
}

EntryName prompt_cache_name(const PromptCache *cache, uint32_t pool, PageKey key) {
    Hasher hash = hash_sha256();
    hash_add(&hash, &cache->identity, sizeof cache->identity);
    hash_add(&hash, &pool, sizeof pool);
    hash_add(&hash, &key, sizeof key);
    const HashDigest digest = hash_finish(&hash);
    EntryName name;
    memcpy(name.bytes, digest.bytes, sizeof name.bytes);
    return name;
}

uint64_t prompt_cache_cost(uint64_t page_bytes) {
    return prompt_folder_cost(sizeof(EntryHeader) + page_bytes);
}

static EntryHeader make_header(const PromptEntry *entry) {
    EntryHeader header = {
        .version = PROMPT_CACHE_VERSION, .page_bytes = entry->bytes, .name = entry->name};
    memcpy(header.magic, MAGIC, sizeof header.magic);
    return header;
}

static Hasher begin_checksum(const EntryHeader *header) {
    Hasher hash = hash_sha256();
    hash_add(&hash, header, offsetof(EntryHeader, checksum));
    return hash;
}

static Transfer make_transfer(const PromptCache *cache, PromptEntry *entries, uint32_t count) {
    return (Transfer){cache, entries, count,
                      os_read_memory_limits("").tmpfs_room_bytes < ROOMY_BYTES};
}

/* ---- Reading. EBADMSG means that a file is not the entry that its name promises. ---- */

static int read_exactly(OsFile file, uint64_t offset, void *out, size_t bytes) {
    size_t got;
    const int code = os_file_read(file, offset, out, bytes, bytes, &got);
    return code == 0 && got != bytes ? EBADMSG : code;
}

/* Close `*file` whether or not this succeeds. */
static int open_entry(const char *path, PromptEntry *entry, OsFile *file, EntryHeader *header) {
    *file = OS_NO_FILE;
    OsFileInfo facts;
    int code = os_path_describe(path, false, &facts);
    if (code != 0 || !facts.is_regular || facts.size != sizeof *header + entry->bytes) {
        return code != 0 ? code : EBADMSG;
    }
    code = os_file_open(path, file);
    code = code != 0 ? code : read_exactly(*file, 0, header, sizeof *header);
    if (code != 0) {
        return code;
    }
    const EntryHeader expected = make_header(entry);
    return memcmp(header, &expected, offsetof(EntryHeader, checksum)) == 0 ? 0 : EBADMSG;
}

bool prompt_cache_find(const PromptCache *cache, PromptEntry *entry) {
    char path[OS_PATH_BYTES];
    prompt_folder_entry_path(&cache->folder, entry->name, path);
    OsFile file;
    EntryHeader header;
    const int code = open_entry(path, entry, &file, &header);
    (void)os_file_close(file);
    return code == 0;
}

void prompt_cache_touch(const PromptCache *cache, const PromptEntry *entry) {
    char path[OS_PATH_BYTES];
    prompt_folder_entry_path(&cache->folder, entry->name, path);
    OsFileInfo facts;
    if (os_path_describe(path, false, &facts) == 0 &&
        (facts.modified_ns < entry->used_ns || facts.modified_ns > prompt_folder_now())) {
        (void)os_path_set_modified(path, entry->used_ns);
    }
}

static int read_page(OsFile file, const EntryHeader *header, uint8_t *memory, bool is_tight) {
    Hasher hash = begin_checksum(header);
    for (uint64_t done = 0, count; done < header->page_bytes; done += count) {
        count = size_min(header->page_bytes - done, CHUNK_BYTES);
        const int code = read_exactly(file, sizeof *header + done, memory + done, count);
        if (code != 0) {
            return code;
        }
        hash_add(&hash, memory + done, count);
        if (is_tight) {
            os_file_advise(file, 0, sizeof *header + done + count, OS_ADVICE_DROP_CACHE);
        }
    }
    const HashDigest checksum = hash_finish(&hash);
    return memcmp(&checksum, &header->checksum, sizeof checksum) == 0 ? 0 : EBADMSG;
}

static void load_entry(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const Transfer *transfer = context;
    PromptEntry *entry = &transfer->entries[task];
    char path[OS_PATH_BYTES];
    prompt_folder_entry_path(&transfer->cache->folder, entry->name, path);
    OsFile file;
    EntryHeader header;
    const int code = open_entry(path, entry, &file, &header);
    entry->failure = code != 0 ? code : read_page(file, &header, entry->memory, transfer->is_tight);
    (void)os_file_close(file);
    if (entry->failure == EBADMSG || entry->failure == EIO) {
        (void)os_path_remove(path);
    }
}

void prompt_cache_load(const PromptCache *cache, PromptEntry *entries, uint32_t count) {
    Transfer transfer = make_transfer(cache, entries, count);
    pool_run(cache->pool, count, load_entry, &transfer);
}

/* ---- Writing ---- */

static int write_entry(OsFile file, const PromptEntry *entry, bool is_tight) {
    EntryHeader header = make_header(entry);
    Hasher hash = begin_checksum(&header);
    for (uint64_t done = 0, count; done < entry->bytes; done += count) {
        count = size_min(entry->bytes - done, CHUNK_BYTES);
        hash_add(&hash, entry->memory + done, count);
        int code = os_file_write(file, sizeof header + done, entry->memory + done, count);
        if (code == 0 && is_tight && done + count < entry->bytes) {
            code = os_file_sync(file);
            os_file_advise(file, 0, 0, OS_ADVICE_DROP_CACHE);
        }
        if (code != 0) {
            return code;
        }
    }
    header.checksum = hash_finish(&hash);
    return os_file_write(file, 0, &header, sizeof header);
}

static int store_entry(const Transfer *transfer, const PromptEntry *entry) {
    char path[OS_PATH_BYTES];
    prompt_folder_entry_path(&transfer->cache->folder, entry->name, path);
    OsOutputFile out;
    int code = os_output_create_replacement(path, 0600, &out);
    if (code != 0) {
        return code;
    }
    code = write_entry(out.handle, entry, transfer->is_tight);
    code = code != 0 ? code : os_output_publish(&out);
    if (transfer->is_tight) {
        os_file_advise(out.handle, 0, 0, OS_ADVICE_DROP_CACHE);
    }
    os_output_close(&out);
    (void)os_path_set_modified(path, entry->used_ns);
    return code;
}

static void store_share(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const Transfer *transfer = context;
    for (uint32_t i = task; i < transfer->count; i += MOST_WRITERS) {
        transfer->entries[i].failure = store_entry(transfer, &transfer->entries[i]);
    }
}

/* Returns how many of the first entries fit in `room` bytes, and sets `*cost` to their cost. */
static uint32_t count_fitting(const PromptEntry *entries, uint32_t count, uint64_t room,
                              uint64_t *cost) {
    uint32_t fitting = 0;
    for (*cost = 0; fitting < count && prompt_cache_cost(entries[fitting].bytes) <= room - *cost;) {
        *cost += prompt_cache_cost(entries[fitting++].bytes);
    }
    return fitting;
}

/* Returns 0, or why the first entry that was not written was not. */
static int store_locked(PromptCache *cache, PromptEntry *entries, uint32_t count) {
    PromptFolder *folder = &cache->folder;
    for (uint32_t i = 0; i < count; i++) {
        prompt_folder_remove(folder, entries[i].name, prompt_cache_cost(entries[i].bytes));
    }
    const uint64_t capacity = prompt_folder_capacity(folder);
    uint64_t cost;
    uint32_t fitting = count_fitting(entries, count, capacity, &cost);
    if (fitting > 0) {
        prompt_folder_evict(folder, capacity - cost, entries[fitting - 1].used_ns);
        fitting = count_fitting(entries, fitting, size_sub(capacity, folder->used_bytes), &cost);
    }
    Transfer transfer = make_transfer(cache, entries, fitting);
    pool_run(cache->pool, (uint32_t)size_min(fitting, MOST_WRITERS), store_share, &transfer);
    int first_failure = 0;
    for (uint32_t i = 0; i < count; i++) {
        PromptEntry *entry = &entries[i];
        if (i >= fitting) {
            entry->failure = capacity < folder->limit_bytes ? ENOSPC : OVER_LIMIT;
        }
        folder->used_bytes += entry->failure == 0 ? prompt_cache_cost(entry->bytes) : 0;
        first_failure = first_failure != 0 ? first_failure : entry->failure;
    }
    return first_failure;
}

static void warn_once(PromptCache *cache, int code) {
    if (cache->has_warned) {
        return;
    }
    cache->has_warned = true;
    const char *cause = code == EWOULDBLOCK  ? "another process keeps it locked"
                        : code == ENOSPC     ? "too little space is free there"
                        : code == OVER_LIMIT ? "they exceed its size limit"
                                             : strerror(code);
    notice_say(cache->notices, "some tokens were not saved to the prompt cache in %.600s: %s",
               cache->folder.path, cause);
}

bool prompt_cache_store(PromptCache *cache, PromptEntry *entries, uint32_t count) {
    int code = prompt_folder_lock(&cache->folder);
    if (code == 0) {
        code = store_locked(cache, entries, count);
        prompt_folder_unlock(&cache->folder);
    }
    if (code != 0) {
        warn_once(cache, code);
    }
    return code == 0;
}
