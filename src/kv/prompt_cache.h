/* The prompt cache keeps pages of the KV cache in a folder, one file for each, for later processes.
 * A page that is absent or damaged is simply not found. docs/reference/prompt-cache.md describes
 * the files. */
#ifndef SNUG_KV_PROMPT_CACHE_H
#define SNUG_KV_PROMPT_CACHE_H

#include "base/hash.h"
#include "base/pool.h"
#include "base/size.h"
#include "kv/page_pool.h"
#include "kv/prompt_folder.h"

/* Raise it when the files change, or the way in which any kernel lays out or computes a page. */
#define PROMPT_CACHE_VERSION 2
#define PROMPT_CACHE_DEFAULT_BYTES (8 * GIB)

typedef struct PromptCache {
    PromptFolder folder;
    HashDigest identity; /* of all that decides a page's bits, other than its key */
    Pool *pool;          /* reads, writes and hashes files side by side */
    snug_notices notices;
    bool has_warned; /* of a failed write */
} PromptCache;

/* One page on its way to or from its file. */
typedef struct PromptEntry {
    EntryName name;
    uint64_t bytes;
    uint8_t *memory;
    int64_t used_ns; /* the entries with the lowest are evicted first */
    int failure;     /* 0 once it has been loaded */
} PromptEntry;

/* Opens the folder. `identity` and `pool` are for the caller to set. There is nothing to close. */
snug_status prompt_cache_open(PromptCache *cache, const char *path, uint64_t limit_bytes,
                              snug_notices notices, snug_error *error);

EntryName prompt_cache_name(const PromptCache *cache, uint32_t pool, PageKey key);
/* What a page of this size counts against the limit. */
uint64_t prompt_cache_cost(uint64_t page_bytes);

/* Whether a file seems to hold the entry, by its header. */
bool prompt_cache_find(const PromptCache *cache, PromptEntry *entry);
/* Records that the entry was used at `entry->used_ns`, unless it has been used since. */
void prompt_cache_touch(const PromptCache *cache, const PromptEntry *entry);

/* Reads entries into their memory. A damaged file is removed. */
void prompt_cache_load(const PromptCache *cache, PromptEntry *entries, uint32_t count);
/* Writes entries, which come by falling `used_ns`, in place of any files with their names. Only
 * entries that were used earlier make room for them. Returns whether all were written. */
bool prompt_cache_store(PromptCache *cache, PromptEntry *entries, uint32_t count);

#endif
